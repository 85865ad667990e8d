"""`Matrix`: how a weight tensor is read as the matrix of a layer."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Literal

from cbopt._core.paths import nearest
from cbopt._core.validation import check_choice

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, init=False)
class Matrix:
    """Which axes of a weight tensor are a layer's inputs and outputs.

    Each of the three is an axis or several, which may be negative. Together they name every axis
    of the tensor that is longer than 1.

    Attributes:
        inputs: the axes that the layer sums over, a convolution's window among them. For an
            embedding, the axis that is looked up.
        outputs: the axes of the features that it computes.
        stack: the axes of independent copies: scanned layers, experts, ensemble members.
        role: "embedding" for a table, "head" for a layer that computes the model's output.

    Examples:
        >>> import cbopt
        >>> query = cbopt.Matrix(inputs=0, outputs=(1, 2))  # features, heads, head width
        >>> query.fans((32, 4, 16))
        (32, 64)
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    stack: tuple[int, ...]
    role: Literal["hidden", "embedding", "head"]

    def __init__(
        self,
        inputs: int | Sequence[int],
        outputs: int | Sequence[int],
        *,
        stack: int | Sequence[int] = (),
        role: Literal["hidden", "embedding", "head"] = "hidden",
    ) -> None:
        check_choice(("hidden", "embedding", "head"), role=role)
        for name, given in {"inputs": inputs, "outputs": outputs, "stack": stack}.items():
            axes = tuple(given) if isinstance(given, Sequence) else (given,)
            if not all(isinstance(axis, numbers.Integral) for axis in axes):
                raise ValueError(f"{name} must be an axis or a tuple of axes; got {given!r}.")
            object.__setattr__(self, name, tuple(map(int, axes)))
        object.__setattr__(self, "role", role)

    def fans(self, shape: Shape) -> tuple[int, int]:
        """The numbers of inputs and of outputs of one copy, in a tensor of this shape."""
        return math.prod(shape[a] for a in self.inputs), math.prod(shape[a] for a in self.outputs)


def check_matrices(matrices: Mapping[str, Matrix]) -> None:
    """Checks all that can be checked without the parameters."""
    if not isinstance(matrices, Mapping) or not all(
        isinstance(path, str) and isinstance(matrix, Matrix) for path, matrix in matrices.items()
    ):
        raise ValueError(
            "matrices must be the result of cbopt.find_matrices, or a dict from paths to "
            f"cbopt.Matrix, such as {{'dense/kernel': cbopt.Matrix(0, 1)}}; got {matrices!r}."
        )


def resolve_matrices(
    matrices: Mapping[str, Matrix], shapes: Mapping[str, Shape]
) -> dict[str, Matrix]:
    """`matrices`, checked against the parameters' `shapes`, with every axis named as 0, 1, ..."""
    for path in matrices:
        if path not in shapes:
            raise ValueError(
                f"matrices names {path!r}, which is no parameter. The nearest paths are "
                f"{nearest(path, shapes)}. Find the matrices on the tree that the optimizer gets, "
                "or drop those that it does not train."
            )
    return {path: resolve_matrix(path, matrix, shapes[path]) for path, matrix in matrices.items()}


def resolve_matrix(path: str, matrix: Matrix, shape: Shape) -> Matrix:
    """One matrix of `resolve_matrices`. Axes of length 1 that it does not name become inputs."""
    rank, parts = len(shape), (matrix.inputs, matrix.outputs, matrix.stack)
    inputs, outputs, stack = ([a + rank if a < 0 else a for a in axes] for axes in parts)
    inputs += [a for a in range(rank) if shape[a] == 1 and a not in inputs + outputs + stack]
    if sorted(inputs + outputs + stack) != list(range(rank)):
        raise ValueError(
            f"{path!r} has shape {tuple(shape)}, which {matrix} does not describe. Name each of "
            "its axes once, among inputs, outputs and stack."
        )
    return Matrix(inputs, outputs, stack=stack, role=matrix.role)
