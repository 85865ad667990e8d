"""How wires and parameters pass through each primitive that has no body."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.finding import averages
from cbopt.units.finding.flow import Average, Flow, View, downstream, union
from cbopt.units.finding.wiring import Wiring
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.contractions import Contraction, contraction
from cbopt.units.program.grids import Grid
from cbopt.units.program.jaxprs import shape

Rule = Callable[[Wiring, JaxprEqn, list[Flow]], list[Flow]]

RESIDUAL = "it is a residual stream or recurrent state: what it feeds is merged back into it"
_ALTERED = "is combined with data or another weight, as by a mask, noise or a merged adapter"
_FOREIGN_READER = "it is read by a matrix that is not among the parameters, or by an altered one"


def opaque(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """The rule for all that is not understood: nothing that enters is safe."""
    for flow in flows:
        wiring.escape(flow, f"passes through `{eqn.primitive.name}`")
    is_constant = not any(flow.sources or flow.views for flow in flows)
    sources = 0 if is_constant else wiring.new_source()
    return [Flow(sources=sources, learners=downstream(flows).learners)] * len(eqn.outvars)


def merge(wiring: Wiring, flows: Sequence[Flow], ndim: int) -> Flow:
    """An array of rank `ndim`, each of whose entries is computed from that entry of `flows`."""
    flows = [_with_rank(flow, ndim) for flow in flows]
    views = tuple({id(view): view for flow in flows for view in flow.views}.values())
    result = downstream(flows)
    direct = [flow.wires for flow in flows if flow.wires is not None and not flow.pooled]
    pooled = [(flow, flow.wires) for flow in flows if flow.wires is not None and flow.pooled]
    if not direct and not pooled:
        return dataclasses.replace(result, views=views)
    # Masks, rotary angles and the like are left behind, or their reuse would look like a skip.
    sources = union(flow.sources for flow in flows if flow.wires is not None)
    if not direct:
        first = pooled[0][1]
        for _, wires in pooled[1:]:
            wiring.couple(first, wires)
        layers = frozenset[int]().union(*(flow.pooled for flow, _ in pooled))
        return Flow(first, layers, views, sources, result.learners)
    joined = functools.reduce(wiring.join, direct)
    for flow, wires in pooled:
        if any(wiring.layers_in(grid) <= flow.pooled for grid in direct):
            wiring.couple(wires, joined)
        else:
            wiring.refuse(flow, "a sum over its units feeds another layer")
    for view in views:
        wiring.claim("attached", view, joined)
    return Flow(joined, sources=sources, learners=result.learners)


def _with_rank(flow: Flow, ndim: int) -> Flow:
    held = flow.wires if flow.wires is not None else flow.views[0].present if flow.views else None
    if held is None or held.ndim == ndim:
        return flow
    return flow.map(lambda grid: grids.with_rank(grid, ndim))


def elementwise(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    if len(eqn.outvars) > 1:  # Such as device_put, which takes any number of arrays.
        return flows
    name = jaxprs.name(eqn)
    result = merge(wiring, flows, len(shape(eqn.outvars[0])))
    if result.wires is not None and not result.pooled:
        if _has_skip(eqn, flows, grids.varying(result.wires), result.sources):
            wiring.refuse(result, RESIDUAL)
        if averages.normalises(flows):
            wiring.normalised.append(result.wires.ravel())
    if not result.pooled:
        result = dataclasses.replace(result, average=averages.step(eqn, flows))
    if not _is_linear(eqn, flows):
        views = tuple(dataclasses.replace(view, keeps_zero=False) for view in result.views)
        result = dataclasses.replace(result, views=views)
    if name == "stop_gradient":
        views = tuple(dataclasses.replace(view, frozen=True) for view in result.views)
        result = dataclasses.replace(result, views=views, learners=0)
    return [result]


def _is_linear(eqn: JaxprEqn, flows: list[Flow]) -> bool:
    """Whether a weight of zero gives zero, and has a gradient there. W * W has none."""
    name = jaxprs.name(eqn)
    if name in ("mul", "div"):
        return not flows[1].views or (name == "mul" and not flows[0].views)
    is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)  # type: ignore[attr-defined]
    return is_float and (name in jaxprs.COPIES or name == "neg")


def _has_skip(eqn: JaxprEqn, flows: list[Flow], unit_axes: set[int], upstream: int) -> bool:
    """Whether data that the wires were computed from meets them again, feature by feature."""
    return eqn.primitive.name != "div" and any(  # A masked mean divides by a count of the data.
        flow.wires is None
        and flow.sources & upstream
        and jnp.issubdtype(var.aval.dtype, jnp.floating)  # type: ignore[attr-defined]
        and unit_axes <= {axis for axis, length in enumerate(shape(var)) if length > 1}
        for flow, var in zip(flows, eqn.invars, strict=True)
    )


def rearrangement(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    moved: dict[int, list[Grid]] = {}

    def move(result: int, grid: Grid) -> Grid:
        if id(grid) not in moved:
            moved[id(grid)] = grids.rearrange(eqn, grid)
        return moved[id(grid)][result]

    return [flows[0].map(functools.partial(move, i)) for i in range(len(eqn.outvars))]


def concatenation(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    parts, views = [], list[View]()
    is_data = any(flow.sources for flow in flows)
    for position, flow in enumerate(flows):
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
    return [dataclasses.replace(downstream(flows), wires=wires, views=tuple(views))]


def _reduce(wiring: Wiring, flow: Flow, axes: Collection[int], size: int) -> Flow:
    wiring.lose_views(flow, "is summed over, as by a penalty or a weight normalisation")
    if flow.wires is None:
        return dataclasses.replace(downstream([flow]), sources=flow.sources or _made(wiring, flow))
    wires, pooled = grids.collapse(flow.wires, axes), flow.pooled
    if wires is None:
        wires = flow.wires.max(tuple(axes), keepdims=True)
        wiring.couple(flow.wires, wires)
        pooled |= wiring.layers_in(flow.wires)
    average = Average.MOMENT if wires.size == size and not pooled else Average.NONE
    return Flow(wires.squeeze(tuple(axes)), pooled, (), flow.sources, flow.learners, average)


def _made(wiring: Wiring, flow: Flow) -> int:
    """What is computed from lost parameters counts as data, not as a constant."""
    return wiring.new_source() if flow.views else 0


def reduction(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """Also serves the collectives, whose named axes are not axes of the array."""
    axes = [int(axis) for axis in eqn.params["axes"] if isinstance(axis, int | np.integer)]
    pairs = zip(flows, eqn.outvars, strict=True)
    return [_reduce(wiring, flow, axes, math.prod(shape(var))) for flow, var in pairs]


def _gather_keeps(eqn: JaxprEqn) -> dict[int, int]:
    numbers, lengths = eqn.params["dimension_numbers"], shape(eqn.invars[0])
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = [axis for axis in range(len(lengths)) if axis not in dropped]
    pairs = zip(sliced, numbers.offset_dims, strict=True)
    return {old: new for old, new in pairs if eqn.params["slice_sizes"][old] == lengths[old]}


def _window_keeps(eqn: JaxprEqn) -> dict[int, int]:
    names = ("window_dimensions", "window_strides", "base_dilation", "padding")
    windows = enumerate(zip(*(eqn.params[name] for name in names), strict=True))
    return {axis: axis for axis, window in windows if window == (1, 1, 1, (0, 0))}


def _pad_keeps(eqn: JaxprEqn) -> dict[int, int]:
    return {a: a for a, padding in enumerate(eqn.params["padding_config"]) if not any(padding)}


def _slice_keeps(eqn: JaxprEqn) -> dict[int, int]:
    lengths = enumerate(zip(shape(eqn.invars[0]), shape(eqn.outvars[0]), strict=True))
    return {axis: axis for axis, (old, new) in lengths if old == new}


def _cumulative_keeps(eqn: JaxprEqn) -> dict[int, int]:
    return {a: a for a in range(len(shape(eqn.invars[0]))) if a != eqn.params["axis"]}


# Primitives that mix their first operand along some axes: where each of the other axes goes.
_KEPT_AXES: dict[str, Callable[[JaxprEqn], dict[int, int]]] = {
    "dynamic_slice": _slice_keeps,
    "gather": _gather_keeps,
    "pad": _pad_keeps,
    **{f"cum{op}": _cumulative_keeps for op in ("logsumexp", "max", "min", "prod", "sum")},
    **{f"reduce_window{op}": _window_keeps for op in ("", "_max", "_min", "_sum")},
}


def along_other_axes(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """Pooling, padding and indexing are harmless along the axes that do not count units."""
    operand, *others = flows
    wires = None
    if operand.wires is not None and not operand.views and len(eqn.outvars) == 1:
        kept = _KEPT_AXES[eqn.primitive.name](eqn)
        wires = grids.relocate(operand.wires, kept, len(shape(eqn.outvars[0])))
    if wires is None:
        return opaque(wiring, eqn, flows)
    opaque(wiring, eqn, others)
    return [Flow(wires, operand.pooled, (), operand.sources, downstream(flows).learners)]


def product(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    weights = [position for position, flow in enumerate(flows) if flow.is_weight]
    if len(weights) == 1 and (axes := contraction(eqn, weights[0])):
        return [_layer(wiring, axes, weight=flows[weights[0]], data=flows[1 - weights[0]])]
    # Whatever parameters get here were probably meant as a layer, so the user is told of them.
    for flow in flows:
        if len(weights) != 1:
            wiring.lose_views(flow, _ALTERED)
        wiring.unread.update(view.path for view in flow.views)
    if weights or eqn.primitive.name != "dot_general":
        return opaque(wiring, eqn, flows)
    return [_data_product(wiring, eqn, flows)]


def _layer(wiring: Wiring, axes: Contraction, weight: Flow, data: Flow) -> Flow:
    """Ends the wires of `data` in `weight`, and starts new ones."""
    wiring.lose_views(data, "is an input of a layer")
    read = None if data.wires is None or data.pooled else axes.data_to_weight(data.wires)
    if data.pooled:
        wiring.refuse(data, "a sum over its units feeds another layer")
    elif read is None:
        wiring.refuse(data, f"{weight.views[0].path} mixes it along an axis other than its units'")
    elif axes.is_depthwise:  # Each filter stays within one channel, so it is part of that unit.
        for view in weight.views:
            wiring.claim("attached", view, read)
        return dataclasses.replace(downstream([data]), wires=axes.weight_to_result(read))
    if read is None:
        read = np.zeros((1,) * len(axes.weight_shape), int)

    distinct = set[int]().union(
        *(grids.varying(grid) for view in weight.views for grid in (view.present, *view.indices))
    )
    features = distinct & set(axes.result_axes)
    lengths = tuple(n if axis in features else 1 for axis, n in enumerate(axes.weight_shape))
    layer, wires = wiring.new_layer(lengths, weight, data)
    for view in weight.views:
        wiring.claim("incoming", view, wires)
        wiring.claim("outgoing", view, read, axes.data_axes, axes.summed)
        if not view.keeps_zero:
            wiring.refuse(data, f"{view.path} is transformed, so zero may not stay zero or learn")
    sources, learners = data.sources | layer.source, data.learners | layer.source
    return Flow(axes.weight_to_result(wires), sources=sources, learners=learners)


def _data_product(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> Flow:
    """As in attention: wires that are summed against wires become one unit, a head."""
    moved = []
    for position, flow in enumerate(flows):
        axes, other = contraction(eqn, position), flows[1 - position]
        assert axes is not None  # Either operand of a dot_general can be the weight.
        wires = None if flow.wires is None or flow.pooled else axes.weight_to_result(flow.wires)
        if wires is None and flow.wires is not None:
            if flow.pooled or other.wires is None:
                wiring.refuse(flow, _FOREIGN_READER)
            else:
                heads = flow.wires.max(axes.summed, keepdims=True)
                wiring.join(flow.wires, heads)
                wires = axes.weight_to_result(heads)
        moved.append(Flow(wires, sources=flow.sources, learners=flow.learners))
    return merge(wiring, moved, len(shape(eqn.outvars[0])))


RULES: dict[str, Rule] = {
    **dict.fromkeys(jaxprs.ELEMENTWISE, elementwise),
    **dict.fromkeys(jaxprs.REDUCTIONS | jaxprs.COLLECTIVES, reduction),
    **dict.fromkeys(grids.REARRANGEMENTS, rearrangement),
    **dict.fromkeys(grids.CONCATENATIONS, concatenation),
    **dict.fromkeys(_KEPT_AXES, along_other_axes),
    "conv_general_dilated": product,
    "dot_general": product,
}
