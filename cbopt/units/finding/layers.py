"""Products: of a weight with data, which is a layer, and of data with data, as in attention."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.finding import reasons, weights
from cbopt.units.finding.flow import Flow, Route, View, common_route, downstream
from cbopt.units.finding.merging import elementwise, merge, unpooled
from cbopt.units.finding.wiring import Reading, Use, Wiring
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.contractions import Contraction, contraction, is_dense, is_scaling, ragged
from cbopt.units.program.grids import Grid


def opaque(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """The rule for all that is not understood: nothing that enters is safe."""
    for flow in flows:
        wiring.escape(flow, reasons.passes_through(jaxprs.name(eqn)))
    is_constant = not any(flow.sources or flow.views for flow in flows)
    sources = 0 if is_constant else wiring.new_source()
    return [Flow(sources=sources, learners=downstream(flows).learners)] * len(eqn.outvars)


def product(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    sides = [contraction(eqn, position) for position in (0, 1)]
    pure = [position for position, flow in enumerate(flows) if flow.is_weight]
    if any(flows[i].views and is_scaling(eqn, i) for i in (0, 1)):
        pairs = zip(flows, sides, strict=True)
        return elementwise(wiring, eqn, [f.map(axes.spread) for f, axes in pairs if axes])
    chosen = pure
    if len(pure) != 1:
        merits = {i: weights.merit_as_matrix(flows[i], sides[i]) for i in (0, 1)}
        ranked = {i: merit for i, merit in merits.items() if merit is not None}
        chosen = [i for i, merit in ranked.items() if merit == max(ranked.values())]
        if len(pure) == len(chosen) == 2 and (merged := weights.adapter(wiring, eqn, flows)):
            return [merged]
    if len(chosen) == 1 and (axes := sides[chosen[0]]):
        return [_layer(wiring, axes, weight=flows[chosen[0]], data=flows[1 - chosen[0]])]
    # Whatever parameters get here were probably meant as a layer, so the user is told of them.
    for flow in flows:
        if len(pure) != 1:
            wiring.lose_views(flow, reasons.ALTERED)
        wiring.unread.update(view.path for view in flow.views)
    if pure or eqn.primitive.name != "dot_general":
        wiring.feeding |= downstream(flows).learners
        return opaque(wiring, eqn, flows)
    return [_data_product(wiring, eqn, flows)]


def scaled_product(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """A product of quantised blocks. Its further operands are their scales."""
    if not is_dense(eqn):
        return opaque(wiring, eqn, flows)
    opaque(wiring, eqn, flows[2:])
    return product(wiring, eqn, flows[:2])


def ragged_product(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> list[Flow]:
    """As if each row of the data had looked up its expert's matrix."""
    data, weight, sizes = flows[:3]
    axes = ragged(eqn)
    if axes is None or not weight.views or weight.wires is not None:
        return opaque(wiring, eqn, flows)
    (experts,) = set(axes.data_axes) - set(axes.summed)
    rows = grids.along(np.arange(axes.weight_shape[experts]) + 1, experts, 3)
    route = Route(("rows", weights.choice(wiring, sizes, 0, 1)), rows)
    kept = {axis: axis for axis in range(3) if axis != experts}
    picked = weights.looked_up(wiring, [weight], experts, kept, route)
    if picked is None:
        return opaque(wiring, eqn, flows)
    opaque(wiring, eqn, flows[2:])
    return [_layer(wiring, axes, picked, data)]


def _layer(wiring: Wiring, axes: Contraction, weight: Flow, data: Flow) -> Flow:
    """Ends the wires of `data` in `weight`, and starts new ones."""
    wiring.lose_views(data, "is an input of a layer")
    data = unpooled(wiring, data)
    views, adapters = _terms(wiring, axes, weight, data)
    read = _read(wiring, axes, weight, data)
    if read is not None and axes.is_depthwise:
        # Each filter stays within one channel, so it is part of that unit.
        for view in views:
            wiring.claim("attached", view, read)
            wiring.factors |= {view.path} if view.keeps_zero else set()
            _record_use(wiring, axes, view)
        return data.on(axes.weight_to_result(read))
    read, paths = _grouped(wiring, axes, views, read)
    if read is None:
        read = np.zeros((1,) * len(axes.weight_shape), int)

    writers = views + [second for _, second in adapters]
    distinct = Flow(views=tuple(writers)).varying & set(axes.result_axes)
    lengths = tuple(n if axis in distinct else 1 for axis, n in enumerate(axes.weight_shape))
    inner = functools.reduce(int.__or__, (_rank(wiring, axes, *p, data) for p in adapters), 0)
    wiring.feeding |= inner
    layer, wires = wiring.new_layer(lengths, writers, data)
    if axes.windows is not None:
        wiring.note("channel", wires)
    for view in writers:
        wiring.claim("incoming", view, wires, routed=view.route is not None)
        _record_use(wiring, axes, view, data.is_one_hot and axes.windows is None)
    if paths:
        wiring.join(read, wires)
    for view in [] if paths else views + [first for first, _ in adapters]:
        route = view.route and view.route.map(axes.weight_to_data)
        routed = common_route([route, data.route]) is not None
        wiring.claim("outgoing", view, read, axes.data_axes, axes.summed, routed=routed)
        if not view.keeps_zero:
            wiring.refuse(data, f"{view.path} is transformed, so zero may not stay zero or learn")
    if adapters and not views and not adapters[0][0].keeps_zero:
        wiring.refuse(Flow(wires), reasons.FROZEN_BASE)
    route = common_route([view.route for view in writers] or [None])
    return Flow(
        axes.weight_to_result(wires),
        sources=data.sources | layer.source,
        writers=layer.source | (data.writers if paths else 0),
        learners=data.learners | layer.source | inner,
        route=route and route.map(axes.weight_to_result),
    )


def _terms(
    wiring: Wiring, axes: Contraction, weight: Flow, data: Flow
) -> tuple[list[View], list[tuple[View, View]]]:
    """The plain views of a weight, and the first and second factor of each adapter in it."""
    views, factors = [], dict[object, list[View]]()
    for view in weight.views:
        if view.scales:
            wiring.lose(view, "scales or masks another weight")
        elif view.product is None:
            views.append(view)
        else:
            factors.setdefault(view.product, []).append(view)
    adapters = []
    for pair in factors.values():
        first = [view for view in pair if view.varying and view.varying <= set(axes.summed)]
        second = [view for view in pair if view.varying and view.varying <= set(axes.free)]
        if (len(pair), len(first), len(second)) == (2, 1, 1) and axes.windows is None:
            adapters.append((first[0], second[0]))
        else:
            wiring.lose_views(Flow(views=tuple(pair)), reasons.ALTERED)
            wiring.refuse(data, reasons.FOREIGN_READER)
    return views, adapters


def _rank(wiring: Wiring, axes: Contraction, first: View, second: View, data: Flow) -> int:
    """Records the units between an adapter's factors, on one more axis, and gives their source."""
    ndim = len(axes.weight_shape)
    rank = wiring.shapes[first.path][first.open_axis or 0]

    def widened(view: View) -> View:
        view = view.map(lambda grid: grid[..., None])
        along = grids.along(np.arange(rank), ndim, ndim + 1)
        return dataclasses.replace(
            view, indices=(*(along if i is None else i for i in view.indices),)
        )

    layer, wires = wiring.new_layer((1,) * ndim + (rank,), [first], data)
    wiring.claim("incoming", widened(first), wires)
    wiring.claim("outgoing", widened(second), wires, [ndim], [ndim])
    _record_use(wiring, axes, first)
    return layer.source


def _record_use(wiring: Wiring, axes: Contraction, view: View, picks_rows: bool = False) -> None:
    def along(array_axes: Sequence[int]) -> frozenset[int]:
        indices = ((a, index) for a, index in enumerate(view.indices) if index is not None)
        return frozenset(a for a, index in indices if grids.varying(index) & set(array_axes))

    inputs, outputs = along([*axes.summed, *(axes.windows or ())]), along(axes.free)
    # Depthwise filters are a stack. `vmap` makes groups too, but of whole layers.
    if axes.is_depthwise and (len(outputs) == 1 or axes.groups == axes.weight_shape[axes.free[0]]):
        outputs = frozenset()
    if view.product is not None:  # An adapter's factor has the rank on its other side.
        rank = frozenset({view.open_axis or 0})
        inputs, outputs = inputs or rank, outputs or rank
    wiring.uses.setdefault(view.path, []).append(Use(inputs, outputs, picks_rows))


def _read(wiring: Wiring, axes: Contraction, weight: Flow, data: Flow) -> Grid | None:
    """For each entry of the weight, the wire that it multiplies."""
    if data.wires is None:
        return None
    if data.pooled:
        wiring.refuse(data, reasons.POOLED)
        return None
    read = axes.data_to_weight(data.wires)
    features = set(axes.data_axes.values())
    if read is None and grids.varying(data.wires) & features:
        # One weight reads several wires in different places, as after a pixel shuffle.
        places = set(range(data.wires.ndim)) - features
        read = axes.data_to_weight(wiring.join_along(data.wires, places))
    if read is None:
        wiring.refuse(data, f"{weight.views[0].path} mixes it along an axis other than its units'")
    return read


def _grouped(
    wiring: Wiring, axes: Contraction, views: Sequence[View], read: Grid | None
) -> tuple[Grid | None, bool]:
    """What a grouped convolution reads, and whether its groups are the units.

    One channel's weights are a row of one group only, which no `Axis` describes. A row of all
    groups is one, and so is a whole group with what it computes: the smaller of the two is taken.
    """
    if axes.groups == 1 or read is None or not read.all():
        return read, False
    (inputs,), (outputs,) = axes.summed, axes.free
    indices = (index for view in views[:1] for index in view.indices if index is not None)
    is_ensemble = sum(outputs in grids.varying(index) for index in indices) > 1
    if is_ensemble:  # What `vmap` makes of convolutions. Its groups are a stack.
        return read, False
    if axes.groups > axes.weight_shape[inputs]:
        wiring.joins_parts = True
        return read, wiring.reading == Reading.WHOLE
    return wiring.join_along(read, [outputs]), False


def _data_product(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> Flow:
    """As in attention: wires that are summed against wires become one unit, a head."""
    moved = []
    for position, flow in enumerate(flows):
        axes, other = contraction(eqn, position), flows[1 - position]
        assert axes is not None  # Either operand of a dot_general can be the weight.
        wires = None if flow.wires is None or flow.pooled else axes.weight_to_result(flow.wires)
        if wires is None and flow.wires is not None:
            # A weighted sum of experts' outputs keeps their features apart.
            is_mixture = bool(grids.varying(flow.wires) & set(axes.free))
            if flow.pooled or (other.wires is None and not is_mixture):
                wiring.refuse(flow, reasons.FOREIGN_READER)
                wiring.feeding |= flow.learners
            else:
                heads = wiring.join_along(flow.wires, axes.summed)
                if not is_mixture or other.wires is not None:
                    wiring.note("head", heads)
                wires = axes.weight_to_result(heads)
        route = flow.route and flow.route.map(axes.weight_to_result)
        known = flow.on(wires)
        moved.append(dataclasses.replace(known, pooled=frozenset(), route=route))
    return merge(wiring, moved, is_product=True)
