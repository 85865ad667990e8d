"""Weights on their way to a layer: masked, made noisy, merged with an adapter or looked up."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.finding.flow import Flow, Route, View, downstream
from cbopt.units.finding.wiring import Wiring
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.contractions import Contraction, contraction
from cbopt.units.program.grids import Grid


def combine(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> tuple[View, ...]:
    """The views of the result of an elementwise operation."""
    name = jaxprs.name(eqn)
    holders = [i for i, flow in enumerate(flows) if flow.views]
    if not jaxprs.is_float(eqn.outvars[0]):
        linear = []
    elif name in jaxprs.COPIES or name == "neg":
        linear = holders
    elif name in ("div", "dot_general", "mul"):
        linear = _linear_factor(wiring, name, flows, holders)
    elif name in ("add", "add_any", "select_n", "sub"):
        first = int(name == "select_n")
        vanishes = all(_keeps_zero(flow) or flow.is_zero for flow in flows[first:])
        linear = [i for i in holders if i >= first and vanishes]
    else:
        linear = []
    views: dict[int, View] = {}
    for i in sorted(holders, key=linear.__contains__):
        for view in flows[i].views:
            if name == "stop_gradient":
                changed = dataclasses.replace(view, frozen=True)
            elif i in linear:
                changed = view
            else:
                changed = dataclasses.replace(view, keeps_zero=False, scales=bool(linear))
            views[id(view)] = changed
    return tuple(views.values())


def _keeps_zero(flow: Flow) -> bool:
    return bool(flow.views) and all(view.keeps_zero or view.scales for view in flow.views)


def _linear_factor(wiring: Wiring, name: str, flows: list[Flow], holders: list[int]) -> list[int]:
    """The factor whose zero makes the product zero and leaves it a gradient. W * W has none."""
    if any(flow.is_zero for flow in flows):
        return []
    candidates = [i for i in holders if name != "div" or i == 0]
    if len(holders) == 1:
        return candidates
    paths = [{view.path for view in flow.views} for flow in flows]
    if paths[0] & paths[1]:
        return []

    def merit(i: int) -> tuple[bool, bool, int]:
        learns = not all(view.frozen or view.scales for view in flows[i].views)
        return _keeps_zero(flows[i]), learns, len(flows[i].varying)

    best = [i for i in candidates if merit(i) == max(map(merit, candidates))]
    return best if len(best) == 1 else []


def altered(views: Sequence[View]) -> tuple[View, ...]:
    """`views` in an array that need not be zero where they are."""
    return tuple(dataclasses.replace(view, keeps_zero=False, scales=False) for view in views)


def merit_as_matrix(flow: Flow, axes: Contraction | None) -> tuple[bool, ...] | None:
    """How much an operand looks like a layer's matrix rather than like its data, if at all."""
    if axes is None or flow.wires is not None or not flow.views:
        return None
    varying = set[int]().union(*(view.varying for view in flow.views if not view.scales))
    summed, free = (
        {a for a in each if axes.weight_shape[a] > 1} for each in (axes.summed, axes.free)
    )
    if any(part and not part & varying for part in (summed, free)):
        return None
    return bool(free), _keeps_zero(flow)


def adapter(wiring: Wiring, eqn: JaxprEqn, flows: list[Flow]) -> Flow | None:
    """The product of two weights. Which of them comes first shows only when data meets it."""
    views, product = [], wiring.value()
    for position, flow in enumerate(flows):
        axes = contraction(eqn, position)
        if axes is None or len(axes.data_axes) != 1 or len(flow.views) != 1:
            return None
        (view,) = flow.views
        opened = _opened(wiring, view, axes.summed[0], axes.result_axes, axes.result_ndim)
        if opened is None or not view.keeps_zero:
            return None
        views.append(dataclasses.replace(opened, product=product))
    return Flow(views=tuple(views))


def looked_up(
    wiring: Wiring, flows: list[Flow], axis: int, kept: Mapping[int, int], route: Route
) -> Flow | None:
    """The first of `flows`, weights, after `route` picked one entry along `axis`."""
    views = []
    for view in flows[0].views:
        opened = _opened(wiring, view, axis, kept, route.places.ndim)
        if opened is None:
            return None
        views.append(dataclasses.replace(opened, route=route))
    return dataclasses.replace(
        downstream(flows[:1]), views=tuple(views), sources=wiring.new_source()
    )


def _opened(
    wiring: Wiring, view: View, axis: int, kept: Mapping[int, int], ndim: int
) -> View | None:
    """`view` without `axis`, which must run through one whole axis of the parameter."""
    known = [index for index in view.indices if index is not None]
    along = [a for a, index in enumerate(known) if axis in grids.varying(index)]
    if len(known) < len(view.indices) or len(along) != 1:
        return None
    whole = grids.along(np.arange(wiring.shapes[view.path][along[0]]), axis, view.present.ndim)
    if not np.array_equal(known[along[0]], whole):
        return None
    indices = tuple(None if a == along[0] else index for a, index in enumerate(known))
    rest = dataclasses.replace(view, indices=indices)
    if not (rest.varying | grids.varying(view.present)) <= set(kept):
        return None

    def move(grid: Grid) -> Grid:
        moved = grids.relocate(grid, kept, ndim)
        assert moved is not None  # It varies only along axes that are kept.
        return moved

    return rest.map(move)


def choice(wiring: Wiring, index: Flow, column: int, columns: int) -> Hashable:
    """Stands for one column of a gather's indices, whatever was put beside it."""
    recipe = wiring.recipes.get(-1 if index.value is None else index.value, ())
    if recipe[:1] == ("concatenate",) and len(recipe[3:]) == columns > 1:
        _, params, shape, *parts = recipe
        if params == repr({"dimension": len(shape) - 1}):
            return parts[column], 0
    return wiring.value() if index.value is None else index.value, column
