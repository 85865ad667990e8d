"""Reading and writing at places that are known only when the program runs."""

import math
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.program.grids import Grid
from cbopt.units.program.jaxprs import shape

LOOKUPS = frozenset({"dynamic_slice", "gather"})
SCATTERS = frozenset(
    {"dynamic_update_slice", "scatter"}
    | {f"scatter-{op}" for op in ("add", "max", "min", "mul", "sub")}
)


class Lookup(NamedTuple):
    """One of the `LOOKUPS` that picks single entries along one axis.

    Attributes:
        axis: that axis of the first operand.
        operand: the position of the operand that holds the indices.
        column, columns: where in that operand's last axis they are, and how long that is.
        places: for each entry of the result, which of the indices picked it, counted from 1.
    """

    axis: int
    operand: int
    column: int
    columns: int
    places: Grid


def kept_axes(eqn: JaxprEqn) -> dict[int, int]:
    """The axes that one of the `LOOKUPS` takes whole, and where they are in its result."""
    lengths, sizes = shape(eqn.invars[0]), eqn.params["slice_sizes"]
    pairs = [(axis, axis) for axis in range(len(lengths))]
    if eqn.primitive.name == "gather":
        numbers = eqn.params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sliced = [axis for axis in range(len(lengths)) if axis not in dropped]
        pairs = list(zip(sliced, numbers.offset_dims, strict=True))
    return {old: new for old, new in pairs if sizes[old] == lengths[old]}


def lookup(eqn: JaxprEqn) -> Lookup | None:
    if eqn.primitive.name not in LOOKUPS:
        return None
    lengths, sizes = shape(eqn.invars[0]), eqn.params["slice_sizes"]
    result = shape(eqn.outvars[0])
    cut = [axis for axis, length in enumerate(lengths) if sizes[axis] < length]
    if len(cut) != 1 or sizes[cut[0]] != 1:
        return None
    if eqn.primitive.name == "dynamic_slice":
        return Lookup(cut[0], 1 + cut[0], 0, 1, np.ones((1,) * len(result), int))
    numbers = eqn.params["dimension_numbers"]
    columns = tuple(numbers.start_index_map)
    if cut[0] not in columns:
        return None
    batch = [1 if axis in numbers.offset_dims else n for axis, n in enumerate(result)]
    places = np.arange(1, math.prod(batch) + 1).reshape(batch)
    return Lookup(cut[0], 1, columns.index(cut[0]), len(columns), places)


def written_axes(eqn: JaxprEqn) -> tuple[int, dict[int, int]]:
    """Which operand one of the `SCATTERS` writes, and where its axes go that are written whole."""
    lengths = shape(eqn.invars[0])
    position, pairs = 1, [(axis, axis) for axis in range(len(lengths))]
    if eqn.primitive.name != "dynamic_update_slice":
        numbers = eqn.params["dimension_numbers"]
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = [axis for axis in range(len(lengths)) if axis not in dropped]
        position, pairs = 2, list(zip(numbers.update_window_dims, windows, strict=True))
    update = shape(eqn.invars[position])
    return position, {old: new for old, new in pairs if update[old] == lengths[new]}
