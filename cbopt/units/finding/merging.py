"""Arrays that meet entry by entry: their wires become one unit, and claim the parameters there."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.finding import averages, reasons, weights
from cbopt.units.finding.flow import Flow, common_route, downstream, union
from cbopt.units.finding.wiring import Reading, Wiring
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.grids import Grid
from cbopt.units.program.jaxprs import shape


def elementwise(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    if len(eqn.outvars) > 1:  # Such as device_put, which takes any number of arrays.
        return flows
    name = jaxprs.name(eqn)
    is_product = name in ("div", "dot_general", "mul")
    flows = [_with_rank(flow, len(shape(eqn.outvars[0]))) for flow in flows]
    result = merge(wiring, flows, is_product=is_product)
    changes: dict[str, object] = {}
    if result.wires is not None and not result.pooled:
        _check_data(wiring, eqn, flows, result, is_product)
        for flow in flows[: 1 if name == "div" else 2] if is_product else ():
            wiring.factors.update(view.path for view in flow.views if view.keeps_zero)
        if averages.normalises(flows):
            wiring.note("normalised", result.wires)
    if not result.pooled and any(flow.average for flow in flows):
        changes["average"] = averages.step(eqn, flows)
    if result.views:
        changes["views"] = weights.combine(wiring, eqn, flows)
    if name in jaxprs.COPIES and flows[0].is_zero:
        changes["is_zero"] = True
    if name == "stop_gradient":
        changes["learners"] = 0
    return [dataclasses.replace(result, **changes) if changes else result]  # type: ignore[arg-type]


def _with_rank(flow: Flow, ndim: int) -> Flow:
    held = flow.wires if flow.wires is not None else flow.views[0].present if flow.views else None
    if held is None or held.ndim == ndim:
        return flow
    return flow.map(lambda grid: grids.with_rank(grid, ndim))


def merge(wiring: Wiring, flows: Sequence[Flow], *, is_product: bool = False) -> Flow:
    """An array each of whose entries is computed from that entry of `flows`, which have its rank.

    Whether its views keep zero is for the caller to say.
    """
    views = tuple({id(view): view for flow in flows for view in flow.views}.values())
    result = downstream(flows)
    wired = [flow for flow in flows if flow.wires is not None]
    if not wired:
        return dataclasses.replace(result, views=views) if views else result
    if len(wired) > 1:
        wired = [f if _normalises(wiring, f, wired) else unpooled(wiring, f) for f in wired]
    direct = [flow for flow in wired if not flow.pooled]
    pooled = [flow for flow in wired if flow.pooled]
    if len(direct) == 2 and is_product:
        direct = _without_shared(wiring, *direct)
    # Masks, rotary angles and the like are left behind, or their reuse would look like a skip.
    result = Flow(
        sources=union(flow.sources for flow in wired),
        writers=union(flow.writers for flow in direct or pooled),
        learners=result.learners,
        route=common_route([flow.route for flow in direct + pooled]),
    )
    if not direct:
        first = functools.reduce(
            lambda a, b: a if a.all() else np.where(a, a, b), map(_wires, pooled)
        )
        pools = frozenset(wiring.couple(first, _wires(flow)) for flow in pooled)
        pools = pools.union(*(flow.pools for flow in pooled))
        layers = frozenset[int]().union(*(flow.pooled for flow in pooled))
        return dataclasses.replace(result, wires=first, pooled=layers, pools=pools, views=views)
    joined = functools.reduce(wiring.join, map(_wires, direct))
    if not is_product:
        _check_skips(wiring, direct)
    for flow in pooled:
        if _normalises(wiring, flow, direct):
            wiring.couple(_wires(flow), joined)
        else:
            wiring.refuse(flow, reasons.POOLED)
    for view in views:
        routed = common_route([view.route, result.route]) is not None
        if view.open_axis is None or routed:
            wiring.claim("attached", view, joined, routed=routed)
        else:
            wiring.lose(view, reasons.ALTERED)
    return dataclasses.replace(result, wires=joined)


def _wires(flow: Flow) -> Grid:
    assert flow.wires is not None
    return flow.wires


def _normalises(wiring: Wiring, flow: Flow, others: Sequence[Flow]) -> bool:
    """Whether `flow`, if it is a sum over units, meets those very units or only other sums."""
    direct = [_wires(other) for other in others if not other.pooled]
    if not flow.pooled or not direct:
        return True
    return any(wiring.layers_in(wires) <= flow.pooled for wires in direct)


def unpooled(wiring: Wiring, flow: Flow) -> Flow:
    """A sum over some units that is used as a feature, as in maxout, makes one unit of them."""
    if not flow.pooled or _wires(flow).size == 1:
        return flow
    for index in flow.pools:
        wiring.join(*wiring.couplings[index])
    return dataclasses.replace(flow, pooled=frozenset(), pools=frozenset())


def _without_shared(wiring: Wiring, *pair: Flow) -> list[Flow]:
    """The factors that stay, where each wire of one meets many wires of the other."""
    a, b = np.broadcast_arrays(*map(_wires, pair))
    meet = (a != b) & (a != 0) & (b != 0)
    if not meet.any():
        return list(pair)
    meetings = len(grids.distinct(a[meet] * wiring.wire_count + b[meet]))
    shared = [
        flow
        for flow, wires in zip(pair, (a, b), strict=True)
        if len(grids.distinct(wires[meet])) < meetings
    ]
    if not shared:
        return list(pair)
    latest = np.concatenate([[0], *wiring.traits.get("head", [])[-2:]])
    is_head = [np.isin(_wires(flow), latest).all() for flow in pair]
    wiring.joins_parts |= all(is_head)
    if len(shared) == 2:  # Grouped queries' weights meet values: the heads are what is sought.
        shared = [flow for flow, head in zip(pair, is_head, strict=True) if not head]
    if len(shared) != 1:
        return list(pair)
    if wiring.reading != Reading.PARTS:
        wiring.note("expert", _wires(shared[0]))
        return list(pair)
    wiring.refuse(shared[0], reasons.SHARED)
    return [flow for flow in pair if flow is not shared[0]]


def _check_skips(wiring: Wiring, direct: Sequence[Flow]) -> None:
    """Records the wires where a layer is added to features that it was computed from."""
    for branch, trunk in itertools.permutations(direct, 2):
        if layers := wiring.branches_off(branch, trunk):
            a, b = np.broadcast_arrays(_wires(branch), _wires(trunk))
            wiring.skips.append((a[b != 0], layers))


def _check_data(
    wiring: Wiring, eqn: JaxprEqn, flows: list[Flow], result: Flow, is_product: bool
) -> None:
    """Refuses wires that meet, feature by feature, data that they were computed from."""
    if jaxprs.name(eqn) == "div":  # A masked mean divides by a count of the data.
        return
    wires = _wires(result)
    for flow, var in zip(flows, eqn.invars, strict=True):
        met = flow.sources & result.sources if flow.wires is None and jaxprs.is_float(var) else 0
        if not met or not grids.varying(wires) <= _long_axes(eqn, var):
            continue
        may_be_state = is_product or met & wiring.initial
        unsafe = wiring.unsafe_unless_recurrent if may_be_state else wiring.unsafe
        unsafe.append((wires.ravel(), reasons.GATES_INPUT if is_product else reasons.BESIDE_DATA))


def _long_axes(eqn: JaxprEqn, var: object) -> set[int]:
    """The axes of the result along which an operand may vary."""
    if jaxprs.name(eqn) == "dot_general" and len(shape(var)) < len(shape(eqn.outvars[0])):
        return set()  # A factor of lower rank, in an einsum that sums nothing.
    return {axis for axis, length in enumerate(shape(var)) if length > 1}
