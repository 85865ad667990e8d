"""How wires and parameters pass through each primitive that has no body."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.finding import weights
from cbopt.units.finding.flow import Average, Flow, Route, View, downstream, union
from cbopt.units.finding.layers import opaque, product, ragged_product, scaled_product
from cbopt.units.finding.merging import elementwise, merge, unpooled
from cbopt.units.finding.wiring import Wiring
from cbopt.units.program import grids, jaxprs, lookups
from cbopt.units.program.jaxprs import shape

Rule = Callable[[Wiring, JaxprEqn, list[Flow]], list[Flow]]


def rearrangement(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    move = grids.rearranger(eqn)
    return [flows[0].map(functools.partial(move, i)) for i in range(len(eqn.outvars))]


def concatenation(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    parts, views = [], list[View]()
    is_data = any(flow.sources for flow in flows)
    for position, flow in enumerate(unpooled(wiring, flow) for flow in flows):
        place = functools.partial(grids.place, eqn, position)
        if flow.pooled:
            wiring.refuse(flow, "a sum over its units is used as a feature")
        elif flow.wires is not None:
            parts.append(place(flow.wires))
        if is_data:
            wiring.lose_views(flow, "is concatenated with data")
            continue
        for view in flow.views:
            moved = view.map(functools.partial(place, zero_elsewhere=False))
            views.append(dataclasses.replace(moved, present=place(view.present)))
    wires = grids.compact(functools.reduce(np.maximum, parts)) if parts else None
    is_padded = not all(flow.views or flow.is_zero for flow in flows)
    held = weights.altered(views) if is_padded else tuple(views)
    writers = union(flow.writers for flow in flows if flow.wires is not None)
    return [dataclasses.replace(downstream(flows), wires=wires, views=held, writers=writers)]


def _reduce(wiring: Wiring, flow: Flow, axes: Collection[int], size: int) -> Flow:
    wiring.lose_views(flow, "is summed over, as by a penalty or a weight normalisation")
    if flow.wires is None:
        return dataclasses.replace(downstream([flow]), sources=flow.sources or _made(wiring, flow))
    wires, pooled, pools = grids.collapse(flow.wires, axes), flow.pooled, flow.pools
    if wires is None:
        wires = flow.wires.max(tuple(axes), keepdims=True)
        pools |= {wiring.couple(flow.wires, wires)}
        pooled |= wiring.layers_in(flow.wires)
    kept = [axis for axis in range(wires.ndim) if axis not in axes]
    moves = {old: new for new, old in enumerate(kept)}
    return dataclasses.replace(
        flow.on(wires.squeeze(tuple(axes))),
        pooled=pooled,
        pools=pools,
        average=Average.MOMENT if wires.size == size and not pooled else Average.NONE,
        # A sum over devices has no axes, and mixes their choices.
        route=flow.route.map(lambda grid: grids.relocate(grid, moves, len(kept)))
        if flow.route and axes
        else None,
    )


def _made(wiring: Wiring, flow: Flow) -> int:
    """What is computed from lost parameters counts as data, not as a constant."""
    return wiring.new_source() if flow.views else 0


def reduction(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """Also serves the collectives, whose named axes are not axes of the array."""
    axes = [int(axis) for axis in eqn.params["axes"] if isinstance(axis, int | np.integer)]
    pairs = zip(flows, eqn.outvars, strict=True)
    return [_reduce(wiring, flow, axes, math.prod(shape(var))) for flow, var in pairs]


def _window_keeps(eqn: JaxprEqn) -> dict[int, int]:
    names = ("window_dimensions", "window_strides", "base_dilation", "padding")
    windows = enumerate(zip(*(eqn.params[name] for name in names), strict=True))
    return {axis: axis for axis, window in windows if window == (1, 1, 1, (0, 0))}


def _pad_keeps(eqn: JaxprEqn) -> dict[int, int]:
    return {a: a for a, padding in enumerate(eqn.params["padding_config"]) if not any(padding)}


def _cumulative_keeps(eqn: JaxprEqn) -> dict[int, int]:
    return {a: a for a in range(len(shape(eqn.invars[0]))) if a != eqn.params["axis"]}


# Primitives that mix their first operand along some axes: where each of the other axes goes.
_KEPT_AXES: dict[str, Callable[[JaxprEqn], dict[int, int]]] = {
    "dynamic_slice": lookups.kept_axes,
    "gather": lookups.kept_axes,
    "pad": _pad_keeps,
    **{f"cum{op}": _cumulative_keeps for op in ("logsumexp", "max", "min", "prod", "sum")},
    **{f"reduce_window{op}": _window_keeps for op in ("", "_max", "_min", "_sum")},
}


def along_other_axes(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """Pooling, padding and indexing are harmless along the axes that do not count units."""
    operand, *others = flows
    result = None
    if operand.wires is not None and not operand.views and len(eqn.outvars) == 1:
        kept = _KEPT_AXES[eqn.primitive.name](eqn)
        source = operand.wires
        is_choice = eqn.primitive.name in lookups.LOOKUPS and grids.varying(source) & set(kept)
        if is_choice and not operand.pooled:
            # Among experts' outputs, say: any of them may come to stand for a feature.
            source = wiring.join_along(source, grids.varying(source) - set(kept))
        wires = grids.relocate(source, kept, len(shape(eqn.outvars[0])))
        learners = downstream(flows).learners
        result = (
            None if wires is None else dataclasses.replace(operand.on(wires), learners=learners)
        )
    elif operand.wires is None and operand.views:
        result = _look_up(wiring, eqn, flows)
    if result is None:
        return opaque(wiring, eqn, flows)
    opaque(wiring, eqn, others)
    return [result]


def _look_up(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> Flow | None:
    """The rows of an embedding table, or the weights of the experts that a router chose."""
    lookup = lookups.lookup(eqn)
    if lookup is None:
        return None
    index = weights.choice(wiring, flows[lookup.operand], lookup.column, lookup.columns)
    route = Route((index, lookup.places.size, eqn.params.get("mode")), lookup.places)
    return weights.looked_up(wiring, flows, lookup.axis, lookups.kept_axes(eqn), route)


def scatter(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """As in `segment_sum`: whole rows of features are written to places that data chooses."""
    position, kept = lookups.written_axes(eqn)
    operand, update = flows[0], flows[position]
    ndim = len(shape(eqn.outvars[0]))
    wires = None if update.wires is None else grids.relocate(update.wires, kept, ndim)
    has_wires = wires is not None or (update.wires is None and operand.wires is not None)
    if not has_wires:
        return opaque(wiring, eqn, flows)
    opaque(wiring, eqn, [flow for i, flow in enumerate(flows) if i not in (0, position)])
    for flow in (operand, update):
        wiring.lose_views(flow, f"is written into an array (`{eqn.primitive.name}`)")
    return [merge(wiring, [operand.on(operand.wires), update.on(wires)])]


def _barrier(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    return flows


RULES: dict[str, Rule] = {
    **dict.fromkeys(jaxprs.ELEMENTWISE, elementwise),
    **dict.fromkeys(jaxprs.REDUCTIONS | jaxprs.COLLECTIVES, reduction),
    **dict.fromkeys(grids.REARRANGEMENTS, rearrangement),
    **dict.fromkeys(grids.CONCATENATIONS, concatenation),
    **dict.fromkeys(_KEPT_AXES, along_other_axes),
    **dict.fromkeys(lookups.SCATTERS, scatter),
    "conv_general_dilated": product,
    "dot_general": product,
    "dot_general_ext": scaled_product,
    "optimization_barrier": _barrier,
    "ragged_dot_general": ragged_product,
}
