"""Grids: an integer for each entry of an array, and how they follow it when it is rearranged.

A grid has the rank of its array, and length 1 along each axis on which it is constant. So it is
about as large as a layer is wide, whatever the batch. Zero means "nothing here".
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.program.jaxprs import shape

Grid = np.ndarray


def varying(grid: Grid) -> set[int]:
    return {axis for axis, length in enumerate(grid.shape) if length > 1}


def distinct(numbers: np.ndarray) -> np.ndarray:
    """The nonzero numbers, once each. On numbers that are nearly in order, `np.unique` is slow."""
    ordered = np.sort(numbers, axis=None, kind="stable")
    return ordered[np.diff(ordered, prepend=0) != 0]


def along(values: np.ndarray, axis: int, ndim: int) -> Grid:
    """The grid that holds the vector `values` along `axis`."""
    return values.reshape([-1 if a == axis else 1 for a in range(ndim)])


def compact(grid: Grid) -> Grid:
    """`grid` with length 1 wherever it is constant."""
    for axis in varying(grid):
        first = grid.take([0], axis)
        if (grid == first).all():
            grid = first
    return grid


def expand(grid: Grid, axis: int, length: int) -> Grid:
    return np.broadcast_to(grid, (*grid.shape[:axis], length, *grid.shape[axis + 1 :]))


def with_rank(grid: Grid, ndim: int) -> Grid:
    """The grid of an operand, on the result of an elementwise operation, which admits scalars."""
    return grid if grid.ndim == ndim else grid.reshape((1,) * ndim)


def collapse(grid: Grid, axes: Collection[int]) -> Grid | None:
    """The one nonzero number along `axes`, or None if somewhere there are several."""
    largest = grid.max(tuple(axes), keepdims=True)
    return largest if ((grid == largest) | (grid == 0)).all() else None


def relocate(grid: Grid, axes: Mapping[int, int], ndim: int) -> Grid | None:
    """Moves each axis `a` to `axes[a]` and collapses the rest, or gives None if it cannot."""
    others = [axis for axis in range(grid.ndim) if axis not in axes]
    collapsed = collapse(grid, others) if varying(grid) - set(axes) else grid
    if collapsed is None:
        return None
    lengths = {target: collapsed.shape[source] for source, target in axes.items()}
    ordered = collapsed.transpose([*sorted(axes, key=axes.__getitem__), *others])
    return ordered.reshape([lengths.get(axis, 1) for axis in range(ndim)])


def _reshape(eqn: JaxprEqn, grid: Grid) -> list[Grid]:
    old, new = shape(eqn.invars[0]), shape(eqn.outvars[0])
    if (order := eqn.params["dimensions"]) is not None:
        grid, old = grid.transpose(order), tuple(old[axis] for axis in order)
    # A reshape regroups runs of axes independently. Only runs that vary need spelling out.
    old_ends, new_ends = (list(itertools.accumulate(s, operator.mul)) for s in (old, new))
    cuts = sorted(set(old_ends) & set(new_ends))
    runs = {bisect.bisect_left(cuts, old_ends[axis]) for axis in varying(grid)}

    def spelled(lengths: Sequence[int], ends: Sequence[int]) -> list[int]:
        pairs = zip(lengths, ends, strict=True)
        return [n if bisect.bisect_left(cuts, end) in runs else 1 for n, end in pairs]

    return [np.broadcast_to(grid, spelled(old, old_ends)).reshape(spelled(new, new_ends))]


def _broadcast(eqn: JaxprEqn, grid: Grid) -> list[Grid]:
    axes = dict(enumerate(eqn.params["broadcast_dimensions"]))
    moved = relocate(grid, axes, len(eqn.params["shape"]))
    assert moved is not None  # Every axis is kept.
    return [moved]


def _slice(eqn: JaxprEqn, grid: Grid) -> list[Grid]:
    p = eqn.params
    cuts = map(slice, p["start_indices"], p["limit_indices"], p["strides"] or (1,) * grid.ndim)
    return [grid[tuple(c if n > 1 else slice(None) for c, n in zip(cuts, grid.shape, strict=True))]]


def _split(eqn: JaxprEqn, grid: Grid) -> list[Grid]:
    axis, sizes = eqn.params["axis"], eqn.params["sizes"]
    return np.split(expand(grid, axis, sum(sizes)), np.cumsum(sizes)[:-1], axis)


def _unstack(eqn: JaxprEqn, grid: Grid) -> list[Grid]:
    axis = eqn.params["axis"]
    return list(np.moveaxis(expand(grid, axis, len(eqn.outvars)), axis, 0))


def _tile(eqn: JaxprEqn, grid: Grid) -> list[Grid]:
    pairs = zip(eqn.params["reps"], grid.shape, strict=True)
    return [np.tile(grid, [reps if length > 1 else 1 for reps, length in pairs])]


_REARRANGEMENTS: dict[str, Callable[[JaxprEqn, Grid], list[Grid]]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": lambda eqn, grid: [np.flip(grid, eqn.params["dimensions"])],
    "slice": _slice,
    "split": _split,
    "squeeze": lambda eqn, grid: [grid.squeeze(tuple(eqn.params["dimensions"]))],
    "tile": _tile,
    "transpose": lambda eqn, grid: [grid.transpose(eqn.params["permutation"])],
    "unstack": _unstack,
}
REARRANGEMENTS = frozenset(_REARRANGEMENTS)
CONCATENATIONS = frozenset({"concatenate", "stack"})


def rearranger(eqn: JaxprEqn) -> Callable[[int, Grid], Grid]:
    """For one of the `REARRANGEMENTS`: the grid of a given result, from that of its operand."""
    moved: dict[int, tuple[Grid, list[Grid]]] = {}  # Holds each grid, so that its id stays its own.

    def move(result: int, grid: Grid) -> Grid:
        if id(grid) not in moved:
            results = _REARRANGEMENTS[eqn.primitive.name](eqn, grid)
            moved[id(grid)] = grid, [compact(np.asarray(each)) for each in results]
        return moved[id(grid)][1][result]

    return move


def place(eqn: JaxprEqn, position: int, grid: Grid, *, zero_elsewhere: bool = True) -> Grid:
    """The grid of one operand of one of the `CONCATENATIONS`, on the result.

    Without `zero_elsewhere`, the entries of the other operands may hold anything.
    """
    if eqn.primitive.name == "stack":
        axis, lengths = eqn.params["axis"], [1] * len(eqn.invars)
        grid = np.expand_dims(grid, axis)
    else:
        axis = eqn.params["dimension"]
        lengths = [shape(var)[axis] for var in eqn.invars]
    if grid.shape[axis] == 1 and not zero_elsewhere:
        return grid
    widths = [(0, 0)] * grid.ndim
    widths[axis] = (sum(lengths[:position]), sum(lengths[position + 1 :]))
    return np.pad(expand(grid, axis, lengths[position]), widths)
