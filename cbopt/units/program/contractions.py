"""Matrix products and convolutions, seen as a weight that reads data."""

import dataclasses

import numpy as np
from jax.extend.core import JaxprEqn

from cbopt.units.program import grids
from cbopt.units.program.grids import Grid
from cbopt.units.program.jaxprs import shape

CONTRACTIONS = frozenset({"conv_general_dilated", "dot_general"})


@dataclasses.dataclass(frozen=True)
class Contraction:
    """How the axes of a weight line up with those of the data and of the result.

    Attributes:
        weight_shape, data_shape, result_ndim: of the three arrays.
        summed: the weight's axes that are summed against the data's features.
        data_axes: for each axis of the weight that indexes the data, the axis of the data.
        result_axes: likewise for the result.
        groups: a convolution's number of feature groups.
    """

    weight_shape: tuple[int, ...]
    data_shape: tuple[int, ...]
    result_ndim: int
    summed: tuple[int, ...]
    data_axes: dict[int, int]
    result_axes: dict[int, int]
    groups: int = 1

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


def contraction(eqn: JaxprEqn, position: int) -> Contraction | None:
    """One of the `CONTRACTIONS`, with the operand at `position` as the weight, if it can be."""
    weight, data = shape(eqn.invars[position]), shape(eqn.invars[1 - position])
    ndim = len(shape(eqn.outvars[0]))
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "conv_general_dilated":
        if position == 0 or eqn.params["batch_group_count"] != 1:
            return None
        outputs, inputs = numbers.rhs_spec[:2]
        features = {inputs: numbers.lhs_spec[1]}, {outputs: numbers.out_spec[1]}
        groups = eqn.params["feature_group_count"]
        return Contraction(weight, data, ndim, (inputs,), *features, groups)
    summed, batch = numbers
    shared = [(*summed[side], *batch[side]) for side in (position, 1 - position)]
    free = [axis for axis in range(len(weight)) if axis not in shared[0]]
    # The result has the batch axes, then the left operand's free axes, then the right's.
    first_free = ndim - len(free) if position else len(batch[0])
    result_axes = {axis: i for i, axis in enumerate(batch[position])}
    result_axes |= {axis: i for i, axis in enumerate(free, first_free)}
    data_axes = dict(zip(*shared, strict=True))
    return Contraction(weight, data, ndim, tuple(summed[position]), data_axes, result_axes)
