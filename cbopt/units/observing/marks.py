"""Marks: which entries of an array are outgoing weights, and of which units."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from cbopt.units.layout import Span
from cbopt.units.program import grids
from cbopt.units.program.grids import Grid


class Picks(NamedTuple):
    """The experts that an array's weights were looked up from.

    Attributes:
        places: for each entry, its place in `chosen`, counted from 1.
        chosen: the expert at each place.
        offsets: how far each expert's units lie from the first's.
    """

    places: Grid
    chosen: jax.Array
    offsets: np.ndarray


class Factor(NamedTuple):
    """The first factor of a merged adapter, of shape (inputs, rank), and the unit of each rank."""

    matrix: jax.Array
    units: np.ndarray


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """For each entry of an array, its unit in `group`: the flat index plus 1, or 0 for none.

    Inside scans over a stack, `units` is that of their first steps, and with `picks`, that of the
    first expert. With a `factor`, it counts that matrix's rows instead. A mark of no group says
    that the array is a parameter, and so no activation.
    """

    group: str | None
    units: Grid
    picks: Picks | None = None
    factor: Factor | None = None

    @property
    def is_static(self) -> bool:
        """Whether it holds no array, and so can leave a transformation."""
        return self.picks is None and self.factor is None

    def map(self, move: Callable[[Grid], Grid]) -> "Mark":
        picks = self.picks and self.picks._replace(places=move(self.picks.places))
        return Mark(self.group, move(self.units), picks, self.factor)


Marks = dict[int, Mark]  # Keyed by the outgoing span that each one started from.


def moved(marks: Marks, move: Callable[[Grid], Grid]) -> Marks:
    after = {origin: mark.map(move) for origin, mark in marks.items()}
    return {origin: mark for origin, mark in after.items() if mark.units.any()}


def of_units(marks: Marks) -> Marks:
    return {origin: mark for origin, mark in marks.items() if mark.group is not None}


def is_parameter(marks: Marks) -> bool:
    return any(mark.group is None for mark in marks.values())


def span_units(span: Span) -> Grid:
    """The units of the entries of a parameter, as in `Mark`."""
    ndim = len(span.shape)
    offset = np.arange(span.shape[span.axis]) - span.start
    inside = grids.along((offset >= 0) & (offset < span.stop - span.start), span.axis, ndim)
    copy = np.zeros((), int)
    for axis in span.stack:
        copy = copy * span.shape[axis] + grids.along(np.arange(span.shape[axis]), axis, ndim)
    unit = grids.along(offset // span.block % span.size, span.axis, ndim)
    return np.where(inside, copy * span.size + unit + 1, 0)


def offsets_along(units: Grid, axis: int, length: int) -> np.ndarray | None:
    """How far the units at each index lie from the first's, if they are the same but for that."""
    if not length:
        return None
    rows = np.moveaxis(grids.expand(units, axis, length), axis, 0).reshape(length, -1)
    offsets = rows.max(1) - rows[0].max()
    is_shifted = (np.where(rows[0], rows[0] + offsets[:, None], 0) == rows).all()
    return offsets if is_shifted and rows.any() else None
