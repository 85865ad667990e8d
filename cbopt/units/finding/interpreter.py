"""The pass over a jaxpr, and the rules for primitives that have a body."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from cbopt.units.finding import reasons, rules, weights
from cbopt.units.finding.flow import Average, Flow, downstream, union
from cbopt.units.finding.merging import merge
from cbopt.units.finding.wiring import Role, Wiring
from cbopt.units.program import grids, jaxprs, lookups
from cbopt.units.program.grids import Grid

# A carry that is a queue of states takes one step for each of them to fill.
_STEPS_TO_SETTLE = 8
_CARRIED = "is carried from step to step of a `scan`"
_REPEATABLE = jaxprs.ELEMENTWISE | grids.REARRANGEMENTS | grids.CONCATENATIONS
_KEEP_ONE_HOT = {*jaxprs.COPIES, *grids.REARRANGEMENTS, *lookups.LOOKUPS}


def interpret(wiring: Wiring, body: jaxprs.Body, flows: Sequence[Flow]) -> list[Flow]:
    """Records `body` in `wiring`, and gives the flows of its outputs."""
    jaxpr = body.jaxpr
    # State in a closure may have been decayed by numpy, outside the trace.
    consts = [Flow(sources=wiring.new_source(), average=Average.DECAYED) for _ in jaxpr.constvars]
    inputs = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *flows], strict=True)
    known = {var: _numbered(wiring, var, flow) for var, flow in inputs}

    def read(var: Any) -> Flow:
        if not isinstance(var, Literal):
            return Flow() if 0 in jaxprs.shape(var) else known[var]
        scalar = np.ndim(var.val) == 0
        value = wiring.value(repr(var.val)) if scalar and not jaxprs.is_float(var) else None
        return Flow(value=value, is_zero=scalar and bool(np.asarray(var.val) == 0))

    for eqn in jaxpr.eqns:
        name, operands = jaxprs.name(eqn), [*map(read, eqn.invars)]
        results = _RULES.get(name, rules.opaque)(wiring, eqn, operands)
        if _gives_one_hot(eqn, operands):
            results = [dataclasses.replace(flow, is_one_hot=True) for flow in results]
        values = [flow.value for flow in operands]
        is_repeatable = name in _REPEATABLE and len(results) == 1 and None not in values
        for var, flow in zip(eqn.outvars, results, strict=True):
            recipe = (name, repr(eqn.params), jaxprs.shape(var), *values) if is_repeatable else ()
            known[var] = _numbered(wiring, var, flow, *recipe)
    return [*map(read, jaxpr.outvars)]


def _gives_one_hot(eqn: JaxprEqn, flows: list[Flow]) -> bool:
    name = jaxprs.name(eqn)
    if name == "mul":  # By a factor for each row, such as a padding mask.
        is_wide = [jaxprs.shape(var)[-1:] > (1,) for var in eqn.invars]
        return sum(is_wide) == 1 and flows[is_wide.index(True)].is_one_hot
    if name == "select_n":
        return flows[0].is_one_hot and not any(flow.sources or flow.views for flow in flows[1:])
    if name == "scatter":
        return flows[0].is_zero and not (flows[2].sources or flows[2].views)
    return name == "eq" or (name in _KEEP_ONE_HOT and flows[0].is_one_hot)


def _numbered(wiring: Wiring, var: Any, flow: Flow, *recipe: Hashable) -> Flow:
    """Numbers integers by how they were computed, to tell when two lookups pick alike."""
    if flow.value is not None or jaxprs.is_float(var):
        return flow
    return dataclasses.replace(flow, value=wiring.value(*recipe))


def _call(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    return interpret(wiring, jaxprs.body(eqn), flows)


def _cond(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    index, *operands = flows
    wiring.escape(index, "chooses the branch of a `cond`")
    branches = [interpret(wiring, jaxprs.unpack(b), operands) for b in eqn.params["branches"]]
    return [_one_of(wiring, choices) for choices in zip(*branches, strict=True)]


def _one_of(wiring: Wiring, choices: Sequence[Flow]) -> Flow:
    if all(choice is choices[0] for choice in choices):
        return choices[0]
    # As data, since another branch may put anything in the place of a weight.
    result = merge(wiring, [Flow(sources=wiring.new_source()), *choices])
    return dataclasses.replace(result, views=weights.altered(result.views))


def _scan(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    consts, carry, scanned = jaxprs.scan_operands(eqn, flows)
    length, body = eqn.params["length"], jaxprs.body(eqn)
    if length == 0:
        return rules.opaque(wiring, eqn, flows)
    scanned = [_unrouted(wiring, flow) for flow in scanned]
    learners = downstream(flows).learners
    handed_back: list[
        tuple[Flow, Flow]
    ] = []  # NNX returns the stack of weights that it scans over.

    def run(step: int, state: list[Flow]) -> tuple[list[Flow], list[Flow]]:
        nonlocal learners, handed_back
        inputs = [flow.map(functools.partial(_at, step)) for flow in scanned]
        outputs = interpret(wiring, body, [*consts, *state, *inputs])
        learners |= downstream(outputs).learners
        handed_back = list(zip(inputs, scanned, strict=True))
        return [_carried(wiring, flow) for flow in outputs[: len(state)]], outputs[len(state) :]

    state = [_carried(wiring, flow) for flow in carry]
    wiring.initial |= union(flow.sources for flow in state if flow.wires is None)
    # Steps that differ in their weights are read one by one; otherwise one stands for all.
    if any(0 in flow.varying for flow in scanned):
        steps: list[list[Flow]] = [[]] * length
        for step in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            state, steps[step] = run(step, state)
    else:
        state, outputs = _recur(wiring, functools.partial(run, 0), state)
        steps = [outputs]
    results = [dataclasses.replace(flow, learners=learners) for flow in state]
    for ys in zip(*steps, strict=True):
        whole = next((whole for y in ys for part, whole in handed_back if y is part), None)
        results.append(whole or _stacked(wiring, ys, learners))
    return results


def _unrouted(wiring: Wiring, flow: Flow) -> Flow:
    """Without routes, which say nothing of an array that is cut into steps or shards."""
    if any(view.route for view in flow.views):
        wiring.lose_views(flow, reasons.ALTERED)
        return flow.on(flow.wires)
    return flow.on(flow.wires) if flow.route else flow


def _carried(wiring: Wiring, flow: Flow) -> Flow:
    """What a step of a scan, or the code after it, is told of a part of the carry."""
    if flow.wires is not None and not flow.pooled:
        return flow.on(flow.wires)
    wiring.escape(flow, _CARRIED)
    return Flow(sources=wiring.new_source(), learners=flow.learners)


def _recur(
    wiring: Wiring, run: Callable[[list[Flow]], tuple[list[Flow], list[Flow]]], state: list[Flow]
) -> tuple[list[Flow], list[Flow]]:
    """Runs a step until it puts wires only where the carry has some: then so do all later steps.

    Gives the carry and the outputs of any step.
    """
    runs = []
    for _ in range(_STEPS_TO_SETTLE):
        before = {key: len(claims) for key, claims in wiring.claims.items()}
        new, outputs = run(state)
        runs.append(outputs)
        pairs = list(zip(state, new, strict=True))
        state = [_either(wiring, old, new) for old, new in pairs]
        if all(_covers(old, new) for old, new in pairs):
            break
        _forget_initial_state(wiring, before)
    else:
        # Later steps may put wires anywhere, and were not read.
        everything = Flow(np.arange(1, wiring.wire_count))
        wiring.refuse(everything, "a `scan` moves features through a long queue in its carry")
    for flow in state:
        if flow.wires is not None:
            wiring.note("recurrent", flow.wires)
    outputs = [
        ys[-1] if ys[-1].is_weight else _one_of(wiring, ys) for ys in zip(*runs, strict=True)
    ]
    return state, outputs


def _covers(old: Flow, new: Flow) -> bool:
    if new.wires is None or old.wires is None:
        return new.wires is None
    return bool(((old.wires != 0) | (new.wires == 0)).all())


def _either(wiring: Wiring, old: Flow, new: Flow) -> Flow:
    if old.wires is None or new.wires is None:
        return new if old.wires is None else old
    both = dataclasses.replace(downstream([old, new]), writers=old.writers | new.writers)
    return both.on(wiring.join(old.wires, new.wires))


def _forget_initial_state(wiring: Wiring, before: Mapping[tuple[Role, str], int]) -> None:
    """Forgets that a step's weights read data. The next step tells if it was more than state."""
    for key, claims in wiring.claims.items():
        for i in range(before.get(key, 0), len(claims)) if key[0] == "outgoing" else ():
            claims[i] = claims[i].on_wires()


def _at(step: int, grid: Grid) -> Grid:
    return grids.compact(np.asarray(grid[step if len(grid) > 1 else 0]))


def _stacked(wiring: Wiring, steps: Sequence[Flow], learners: int) -> Flow:
    result = Flow(sources=downstream(steps).sources, learners=learners)
    wires = [f.wires for f in steps if f.wires is not None and not f.pooled]
    if len(wires) < len(steps):
        for flow in steps:
            wiring.escape(flow, "is an output of a `scan`")
        return dataclasses.replace(result, sources=result.sources | wiring.new_source())
    return dataclasses.replace(
        result,
        wires=np.stack(np.broadcast_arrays(*wires)),
        writers=union(flow.writers for flow in steps),
        average=min(flow.average for flow in steps),
    )


def _shard_map(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    def cross(flow: Flow, spec: Any) -> Flow:
        # A grid does not depend on the length of an axis along which it is constant.
        if not flow.varying & jaxprs.sharded_axes(spec):
            return dataclasses.replace(_unrouted(wiring, flow), value=None)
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
