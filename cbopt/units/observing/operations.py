"""How marks pass through each primitive that has no body, and where they become taps."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.observing.marks import (
    Factor,
    Mark,
    Marks,
    Picks,
    is_parameter,
    moved,
    of_units,
    offsets_along,
)
from cbopt.units.observing.taps import Mask, Tap, measure
from cbopt.units.program import grids, jaxprs, lookups
from cbopt.units.program.contractions import (
    CONTRACTIONS,
    Contraction,
    contraction,
    is_scaling,
    ragged,
)
from cbopt.units.program.grids import Grid


class Result(NamedTuple):
    """Of an equation or a body. A pytree, whose only leaves are the values and the taps' sums."""

    values: list[Any]
    marks: list[Marks]
    taps: list[Tap]


@dataclasses.dataclass
class Context:
    """Each group's mask, how to take a tap, and where each group first lost track of a weight."""

    masks: Mapping[str | None, Mask]
    measure: Callable[[jax.Array, Mark, int, set[int], Mask], Tap] = measure
    lost: dict[str | None, str] = dataclasses.field(default_factory=dict)

    def lose(self, eqn: JaxprEqn, marks: Marks) -> None:
        for mark in marks.values():
            self.lost.setdefault(mark.group, jaxprs.name(eqn))

    def keep(self, eqn: JaxprEqn, marks: Marks, wanted: Callable[[Mark], bool]) -> Marks:
        """The marks that are `wanted`. The others are lost."""
        kept = {origin: mark for origin, mark in marks.items() if wanted(mark)}
        self.lose(eqn, {origin: mark for origin, mark in marks.items() if origin not in kept})
        return kept


Rule = Callable[[Context, JaxprEqn, list[Any], list[Marks]], Result]


def bind(eqn: JaxprEqn, values: list[Any]) -> list[Any]:
    result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def plain(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    for operand in marks:
        context.lose(eqn, operand)
    return Result(bind(eqn, values), [{}] * len(eqn.outvars), [])


def _elementwise(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    """A weight that is cast, scaled, masked or normalised still reads the same units."""
    if len(eqn.outvars) == 1:
        merged = {origin: mark for operand in marks for origin, mark in operand.items()}
        if not all(is_parameter(m) or jnp.ndim(v) == 0 for v, m in zip(values, marks, strict=True)):
            merged = of_units(merged)
        ndim = len(jaxprs.shape(eqn.outvars[0]))
        marks = [moved(merged, lambda units: grids.with_rank(units, ndim))]
    return Result(bind(eqn, values), marks, [])


def _rearrange(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    move = grids.rearranger(eqn)
    results = [moved(marks[0], functools.partial(move, i)) for i in range(len(eqn.outvars))]
    return Result(bind(eqn, values), results, [])


def _concatenate(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    merged: Marks = {}
    for position, operand in enumerate(marks):
        placed = moved(of_units(operand), functools.partial(grids.place, eqn, position))
        for origin, mark in placed.items():
            if origin not in merged:
                merged[origin] = mark
            elif mark.is_static and merged[origin].is_static:
                merged[origin] = Mark(mark.group, grids.compact(mark.units + merged[origin].units))
            else:
                context.lose(eqn, {origin: mark})
    return Result(bind(eqn, values), [merged], [])


def _look_up(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    """The matrices of the experts that a router chose."""
    lookup, kept = lookups.lookup(eqn), lookups.kept_axes(eqn)
    if lookup is None or len(kept) < 2:  # A table's rows are data.
        return plain(context, eqn, values, marks)
    count = jaxprs.shape(eqn.invars[0])[lookup.axis]
    indices = jnp.reshape(values[lookup.operand], (-1, lookup.columns))[:, lookup.column]
    chosen = jnp.clip(indices, 0, count - 1)
    picked = _picked(context, eqn, marks[0], lookup.axis, kept, lookup.places, chosen)
    return Result(bind(eqn, values), [picked], [])


def _picked(
    context: Context,
    eqn: JaxprEqn,
    marks: Marks,
    axis: int,
    kept: Mapping[int, int],
    places: Grid,
    chosen: jax.Array,
) -> Marks:
    """The marks of a stack of experts' weights, once `chosen` has picked along `axis`."""
    count = jaxprs.shape(eqn.invars[eqn.primitive.name not in lookups.LOOKUPS])[axis]
    picked = {}
    for origin, mark in of_units(marks).items():
        offsets = offsets_along(mark.units, axis, count)
        units = grids.relocate(mark.units.take([0], axis), kept, places.ndim)
        if offsets is None or units is None or not mark.is_static:
            context.lose(eqn, {origin: mark})
        else:
            picked[origin] = Mark(mark.group, units, Picks(places, chosen, offsets))
    return picked


def _contract(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    sides = [contraction(eqn, position) for position in (0, 1)]
    if any(marks[i] and is_scaling(eqn, i) for i in (0, 1)):
        pairs = zip(marks, sides, strict=True)
        spread = [moved(of_units(operand), axes.spread) for operand, axes in pairs if axes]
        return Result(bind(eqn, values), [spread[0] | spread[1]], [])
    position = 0 if of_units(marks[0]) else 1
    axes, other = sides[position], marks[1 - position]
    if of_units(other) or (is_parameter(other) and is_parameter(marks[position])):
        return Result(bind(eqn, values), [_merged(context, eqn, values, marks)], [])
    if axes is None:
        return plain(context, eqn, values, marks)
    taps = _taps(context, eqn, axes, values[1 - position], marks[position])
    return Result(bind(eqn, values), [{}], taps)


def _merged(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Marks:
    """Weights times weights: an adapter that is merged, or a penalty. Neither has activations."""
    result = {}
    is_adapter = eqn.primitive.name == "dot_general" and all(map(is_parameter, marks))
    is_adapter = is_adapter and not of_units(marks[0]).keys() & marks[1].keys()
    for position in (0, 1):
        axes, other = contraction(eqn, position), contraction(eqn, 1 - position)
        for origin, mark in of_units(marks[position]).items():
            along = grids.varying(mark.units)
            if not is_adapter or axes is None or other is None or len(axes.data_axes) != 1:
                context.lose(eqn, {origin: mark})
            elif along <= set(axes.free):
                result[origin] = Mark(mark.group, axes.spread(mark.units))
            elif along == set(axes.summed):
                first = jnp.moveaxis(values[1 - position], other.summed[0], -1)
                lengths = [n if a in other.free else 1 for a, n in enumerate(other.weight_shape)]
                rows = np.arange(1, np.prod(lengths) + 1).reshape(lengths)
                factor = Factor(first.reshape(rows.size, -1), mark.units.ravel())
                result[origin] = Mark(mark.group, other.spread(rows), factor=factor)
            else:
                context.lose(eqn, {origin: mark})
    return result


def _ragged(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    axes = ragged(eqn)
    if axes is None or of_units(marks[0]):
        return plain(context, eqn, values, marks)
    (experts,) = set(axes.data_axes) - set(axes.summed)
    rows = np.arange(axes.weight_shape[experts])
    # Rows beyond the last group get an expert that does not exist, and so do not count.
    chosen = jnp.searchsorted(jnp.cumsum(values[2]), jnp.asarray(rows, values[2].dtype), "right")
    kept = {axis: axis for axis in range(3) if axis != experts}
    picked = _picked(
        context, eqn, marks[1], experts, kept, grids.along(rows + 1, experts, 3), chosen
    )
    return Result(bind(eqn, values), [{}], _taps(context, eqn, axes, values[0], picked))


def _taps(context: Context, eqn: JaxprEqn, axes: Contraction, data: Any, marks: Marks) -> list[Tap]:
    taps, features = [], {axes.data_axes[axis] for axis in axes.summed}
    for origin, mark in of_units(marks).items():
        held = [mark.units] + ([] if mark.picks is None else [mark.picks.places])
        on_data = {id(grid): axes.weight_to_data(grid) for grid in held}
        if any(grid is None for grid in on_data.values()):
            context.lose(eqn, {origin: mark})
            continue
        mask = context.masks[mark.group]
        if eqn.primitive.name not in CONTRACTIONS:  # Its rows are sorted by expert.
            mask = mask._replace(in_order=False)
        read = mark.map(lambda grid, known=on_data: known[id(grid)])  # type: ignore[misc]
        taps.append(context.measure(jnp.asarray(data), read, origin, features, mask))
    return taps


def _freeze(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    """Behind stop_gradient, the weights are a target network's, whose activations do not count."""
    kept = context.keep(eqn, marks[0], lambda mark: mark.group is None)
    return Result(bind(eqn, values), [kept], [])


# These keep a parameter a parameter.
MOVES: dict[str, Rule] = {
    **dict.fromkeys(jaxprs.ELEMENTWISE, _elementwise),
    **dict.fromkeys(grids.REARRANGEMENTS, _rearrange),
    "optimization_barrier": _elementwise,
    "stop_gradient": _freeze,
}
RULES: dict[str, Rule] = {
    **MOVES,
    **dict.fromkeys(grids.CONCATENATIONS, _concatenate),
    **dict.fromkeys(CONTRACTIONS, _contract),
    **dict.fromkeys(lookups.LOOKUPS, _look_up),
    "ragged_dot_general": _ragged,
}
