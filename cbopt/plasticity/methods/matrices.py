"""The matrices that a method acts on."""

import math
from collections.abc import Mapping

from cbopt._core.matrices import Matrix, Shape, resolve_matrices
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.tree_reading import Doubt, outputs_last, read_tree, refuse_unread
from cbopt._core.trees import Mask, selected


def matrices_among(
    caller: str, given: Mapping[str, Matrix] | None, params: PyTree, mask: Mask | None
) -> dict[str, Matrix]:
    """Those that `mask` marks, for a method that keeps state for each and ignores transposition.

    Without `given`, the state goes by shapes: each tensor of rank two or more is one matrix. The
    tree gives its role, and a tensor that may not be one matrix is refused.
    """
    weights = selected(mask, params)
    if given is not None:
        shapes = {path: getattr(x, "shape", ()) for path, x in leaves_by_path(params).items()}
        return {path: m for path, m in resolve_matrices(given, shapes).items() if path in weights}
    shown, matrices, problems = read_tree(params), {}, {}
    for path, shape in ((path, x.shape) for path, x in weights.items() if x.ndim > 1):
        usual, own = outputs_last(len(shape)), shown[path].matrix
        if doubts := [doubt for doubt in shown[path].doubts if doubt != Doubt.SIDES]:
            problems[path] = doubts[0].value
        elif own is None:
            problems[path] = "has several axes, but is no matrix"
        elif own.role != "embedding" and _sides(own, shape) != _sides(usual, shape):
            problems[path] = f"is no single matrix with its outputs last, but {own}"
        else:
            matrices[path] = Matrix(usual.inputs, usual.outputs, role=own.role)
    refuse_unread(caller, problems)
    return matrices


def _sides(matrix: Matrix, shape: Shape) -> set[frozenset[int]]:
    sides = (matrix.inputs, matrix.outputs)
    return {frozenset(axis for axis in side if shape[axis] > 1) for side in sides}


def stack_of(path: str, shape: Shape, stacks: Mapping[str, Mapping[int, int]]) -> tuple[int, ...]:
    """The axes along which a bias or a scale is stacked, as the matrices nearest to it are.

    `stacks` has, for each matrix, the length of each axis of its stack.
    """
    if not any(stacks.values()):
        return ()

    def closeness(other: str) -> int:
        pairs = zip(path.split("/")[:-1], other.split("/")[:-1], strict=False)
        return next((i for i, (a, b) in enumerate([*pairs, (0, 1)]) if a != b), 0)

    closest = max(map(closeness, stacks), default=0)
    fitting = (
        tuple(stack)
        for other, stack in stacks.items()
        if closeness(other) == closest
        and all(shape[axis : axis + 1] == (length,) for axis, length in stack.items())
        and math.prod(stack.values()) < math.prod(shape)
    )
    return max(fitting, key=len, default=())
