"""Matrix products and convolutions, seen as a weight that reads data."""

import dataclasses

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.program import grids
from cbopt.units.program.grids import Grid
from cbopt.units.program.jaxprs import shape

CONTRACTIONS = frozenset({"conv_general_dilated", "dot_general", "dot_general_ext"})


@dataclasses.dataclass(frozen=True)
class Contraction:
    """How the axes of a weight line up with those of the data and of the result.

    Attributes:
        weight_shape, data_shape, result_ndim: of the three arrays.
        summed: the weight's axes that are summed against the data's features.
        data_axes: for each axis of the weight that indexes the data, the axis of the data.
        result_axes: likewise for the result.
        groups: a convolution's number of feature groups.
        windows: a convolution's spatial axes of the weight.
    """

    weight_shape: tuple[int, ...]
    data_shape: tuple[int, ...]
    result_ndim: int
    summed: tuple[int, ...]
    data_axes: dict[int, int]
    result_axes: dict[int, int]
    groups: int = 1
    windows: tuple[int, ...] | None = None

    @property
    def free(self) -> tuple[int, ...]:
        """The weight's axes that the result has and the data has not."""
        return tuple(axis for axis in self.result_axes if axis not in self.data_axes)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight_shape[self.summed[0]] == 1

    def data_to_weight(self, grid: Grid) -> Grid | None:
        """For each weight, the number of the data that it multiplies; None if there are several."""
        ndim = len(self.weight_shape)
        moved = grids.relocate(grid, {d: w for w, d in self.data_axes.items()}, ndim)
        if moved is None or self.groups == 1 or moved.size == 1:
            return moved
        (inputs,), (outputs,) = self.summed, self.result_axes
        by_group = moved.reshape(self.groups, -1)
        by_output = by_group.repeat(self.weight_shape[outputs] // self.groups, axis=0)
        return grids.relocate(by_output, {0: outputs, 1: inputs}, ndim)

    def weight_to_data(self, grid: Grid) -> Grid | None:
        """For the data, the number of the weights that multiply it; None if there are several."""
        ndim = len(self.data_shape)
        if self.groups == 1:
            return grids.relocate(grid, self.data_axes, ndim)
        (inputs,), (outputs,) = self.summed, self.result_axes
        by_output = grids.relocate(grid, {outputs: 0, inputs: 1}, 2)
        if by_output is None:
            return None
        width = self.weight_shape[inputs]
        by_output = np.broadcast_to(by_output, (self.weight_shape[outputs], width))
        by_group = grids.collapse(by_output.reshape(self.groups, -1, width), [1])
        return None if by_group is None else grids.along(by_group, self.data_axes[inputs], ndim)

    def weight_to_result(self, grid: Grid) -> Grid | None:
        return grids.relocate(grid, self.result_axes, self.result_ndim)

    def spread(self, grid: Grid) -> Grid:
        """`weight_to_result`, for a product that sums over nothing."""
        moved = self.weight_to_result(grid)
        assert moved is not None
        return moved


def contraction(eqn: JaxprEqn, position: int) -> Contraction | None:
    """One of the `CONTRACTIONS`, with the operand at `position` as the weight, if it can be."""
    if not is_dense(eqn):
        return None
    weight, data = shape(eqn.invars[position]), shape(eqn.invars[1 - position])
    ndim = len(shape(eqn.outvars[0]))
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "conv_general_dilated":
        if position == 0 or eqn.params["batch_group_count"] != 1:
            return None
        outputs, inputs = numbers.rhs_spec[:2]
        features = {inputs: numbers.lhs_spec[1]}, {outputs: numbers.out_spec[1]}
        groups = eqn.params["feature_group_count"]
        return Contraction(weight, data, ndim, (inputs,), *features, groups, numbers.rhs_spec[2:])
    summed, batch = numbers
    shared = [(*summed[side], *batch[side]) for side in (position, 1 - position)]
    free = [axis for axis in range(len(weight)) if axis not in shared[0]]
    # The result has the batch axes, then the left operand's free axes, then the right's.
    first_free = ndim - len(free) if position else len(batch[0])
    result_axes = {axis: i for i, axis in enumerate(batch[position])}
    result_axes |= {axis: i for i, axis in enumerate(free, first_free)}
    data_axes = dict(zip(*shared, strict=True))
    return Contraction(weight, data, ndim, tuple(summed[position]), data_axes, result_axes)


def is_dense(eqn: JaxprEqn) -> bool:
    """False for a quantised product whose weights are compressed, or whose zero is not zero."""
    scalings = [scaling for _, scaling in eqn.params.get("block_scaling_config", ())]
    return not eqn.params.get("sparsity_config") and all(x.zero_point is None for x in scalings)


def is_scaling(eqn: JaxprEqn, position: int) -> bool:
    """Whether a product only multiplies by that operand entry by entry, as `"btd,d->btd"` does."""
    axes = contraction(eqn, position)
    if axes is None or axes.summed or len(eqn.invars) > 2:
        return False
    return all(axes.weight_shape[axis] == 1 for axis in axes.free)


def ragged(eqn: JaxprEqn) -> Contraction | None:
    """A `ragged_dot`, as if its weight had one matrix for each row of the data, not each group."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    data, weight = shape(eqn.invars[0]), shape(eqn.invars[1])
    (data_summed, summed), (batch, _) = numbers.dot_dimension_numbers
    rows, experts = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    if (len(data), len(weight), len(summed), len(experts), len(batch)) != (2, 3, 1, 1, 0):
        return None
    if eqn.params["group_offset"] is not None or len(eqn.invars) != 3:
        return None
    (outputs,) = {0, 1, 2} - {*summed, *experts}
    lengths = tuple(data[rows[0]] if axis in experts else n for axis, n in enumerate(weight))
    data_axes = {summed[0]: data_summed[0], experts[0]: rows[0]}
    return Contraction(lengths, data, 2, tuple(summed), data_axes, {experts[0]: 0, outputs: 1})
