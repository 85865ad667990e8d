"""The pass over a jaxpr, and the rules for primitives that have a body."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from cbopt.units.finding import rules
from cbopt.units.finding.flow import Average, Flow, downstream
from cbopt.units.finding.wiring import Wiring
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.grids import Grid


def interpret(wiring: Wiring, body: jaxprs.Body, flows: Sequence[Flow]) -> list[Flow]:
    """Records `body` in `wiring`, and gives the flows of its outputs."""
    jaxpr = body.jaxpr
    # State in a closure may have been decayed by numpy, outside the trace.
    known = {v: Flow(sources=wiring.new_source(), average=Average.DECAYED) for v in jaxpr.constvars}
    known.update(zip(jaxpr.invars, flows, strict=True))

    def read(var: Any) -> Flow:
        return Flow() if isinstance(var, Literal) or 0 in jaxprs.shape(var) else known[var]

    for eqn in jaxpr.eqns:
        rule = _RULES.get(jaxprs.name(eqn), rules.opaque)
        known.update(zip(eqn.outvars, rule(wiring, eqn, [*map(read, eqn.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _call(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    return interpret(wiring, jaxprs.body(eqn), flows)


def _cond(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    index, *operands = flows
    wiring.escape(index, "chooses the branch of a `cond`")
    branches = [interpret(wiring, jaxprs.unpack(b), operands) for b in eqn.params["branches"]]
    results = []
    for var, *choices in zip(eqn.outvars, *branches, strict=True):
        if all(choice is choices[0] for choice in choices):
            results.append(choices[0])
            continue
        # As data, since another branch may put anything in the place of a weight.
        choice = Flow(sources=wiring.new_source())
        results.append(rules.merge(wiring, [choice, *choices], len(jaxprs.shape(var))))
    return results


def _scan(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    consts, carry, scanned = jaxprs.scan_operands(eqn, flows)
    if eqn.params["length"] == 0:
        return rules.opaque(wiring, eqn, flows)
    # Steps that differ in their weights are read one by one; otherwise one stands for all.
    differ = any(f.views or (f.wires is not None and len(f.wires) > 1) for f in scanned)
    steps, learners = [], downstream(flows).learners
    handed_back = {}  # NNX returns the stack of weights that it scans over.
    for step in range(eqn.params["length"] if differ else 1):
        state = [Flow(sources=wiring.new_source()) for _ in carry]
        inputs = [flow.map(functools.partial(_at, step)) for flow in scanned]
        steps.append(interpret(wiring, jaxprs.body(eqn), [*consts, *state, *inputs]))
        learners |= downstream(steps[-1]).learners
        handed_back = {id(part): whole for part, whole in zip(inputs, scanned, strict=True)}
    for outputs in (carry, *steps):
        for flow in outputs[: len(carry)]:
            wiring.escape(flow, "is carried from step to step of a `scan`, as recurrent state is")
    results = [Flow(sources=wiring.new_source(), learners=learners) for _ in carry]
    for ys in list(zip(*steps, strict=True))[len(carry) :]:
        results.append(handed_back.get(id(ys[-1])) or _stacked(wiring, ys, learners))
    return results


def _at(step: int, grid: Grid) -> Grid:
    return grids.compact(np.asarray(grid[step if len(grid) > 1 else 0]))


def _stacked(wiring: Wiring, steps: Sequence[Flow], learners: int) -> Flow:
    result = Flow(sources=downstream(steps).sources, learners=learners)
    wires = [f.wires for f in steps if f.wires is not None and not f.pooled]
    if len(wires) < len(steps):
        for flow in steps:
            wiring.escape(flow, "is an output of a `scan`")
        return dataclasses.replace(result, sources=result.sources | wiring.new_source())
    stacked = np.stack(np.broadcast_arrays(*wires))
    return dataclasses.replace(result, wires=stacked, average=min(f.average for f in steps))


def _shard_map(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    def cross(flow: Flow, spec: Any) -> Flow:
        # A grid does not depend on the length of an axis along which it is constant.
        held = [grid for view in flow.views for grid in (view.present, *view.indices)]
        held += [] if flow.wires is None else [flow.wires]
        if not any(grids.varying(grid) & jaxprs.sharded_axes(spec) for grid in held):
            return flow
        wiring.escape(flow, "is split between devices by `shard_map`")
        return Flow(sources=wiring.new_source(), learners=flow.learners)

    outputs = _call(wiring, eqn, [*map(cross, flows, eqn.params["in_specs"])])
    return [*map(cross, outputs, eqn.params["out_specs"])]


_RULES: dict[str, rules.Rule] = {
    **rules.RULES,
    **dict.fromkeys({*jaxprs.CALLS, *jaxprs.CUSTOM_DERIVATIVES, jaxprs.REMAT}, _call),
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
}
