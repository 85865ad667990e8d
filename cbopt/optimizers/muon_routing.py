"""Which parameters Muon takes, and as which matrices: as it is told, or by their shapes."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from cbopt._core import patterns
from cbopt._core.matrices import Matrix, Shape, resolve_matrices, resolve_matrix
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.tree_reading import Doubt, Shown, read_tree, refuse_unread


@dataclasses.dataclass(frozen=True)
class Routing:
    """The arguments of `muon` that bear on it."""

    matrices: Mapping[str, Matrix] | None
    layout: str | None
    stack_axes: int
    adamw_paths: tuple[patterns.Pattern, ...] | None

    def matrix(self, path: str, shape: Shape) -> Matrix | None:
        """How Muon reads a parameter, or None if it is AdamW's."""
        if patterns.matches(self.adamw_paths or (), path):
            return None
        if self.matrices is None:
            is_embedding = self.adamw_paths is None and "embed" in path.lower()
            matrix = None if is_embedding else self._by_shape(shape)
        elif path in self.matrices:
            matrix = resolve_matrix(path, self.matrices[path], shape)
        else:
            matrix = None
        return _if_hidden(matrix, shape)

    def _by_shape(self, shape: Shape) -> Matrix:
        axes = range(len(shape))
        stack, rest = axes[: self.stack_axes], axes[self.stack_axes :]
        if self.layout != "out_in":
            return Matrix(rest[:-1], rest[-1:], stack=stack)
        return Matrix(rest[1:], rest[:1], stack=stack)

    def check(self, params: PyTree) -> None:
        """Refuses arguments that do not fit the parameters, and shapes that would mislead."""
        shapes = {path: np.shape(leaf) for path, leaf in leaves_by_path(params).items()}
        patterns.check_used(self.adamw_paths or (), list(shapes))
        if self.matrices is not None:
            resolve_matrices(self.matrices, shapes)
        elif self.layout is None or self.adamw_paths is None:
            problems = {
                path: problem
                for path, shown in read_tree(params).items()
                if not patterns.matches(self.adamw_paths or (), path)
                and (problem := self._problem(path, shapes[path], shown))
            }
            otherwise = "To go by shapes alone, as torch does, give both layout and adamw_paths."
            refuse_unread("muon", problems, otherwise)

    def _problem(self, path: str, shape: Shape, shown: Shown) -> str | None:
        used = self.matrix(path, shape)
        if used and shown.matrix and shown.matrix.role != "hidden":
            kind = "an embedding" if shown.matrix.role == "embedding" else "an output layer"
            return f"is {kind}, which is for AdamW"
        if used and shown.vector:
            return f"is a {shown.vector}, which is for AdamW"
        is_by_name = self.adamw_paths is None and "embed" in path.lower()
        if shown.is_certain and used != _if_hidden(shown.matrix, shape) and not is_by_name:
            return f"is a {shown.matrix}, and would be read otherwise"
        doubts = [doubt for doubt in shown.doubts if doubt != Doubt.TABLE]
        is_told = self.layout is not None or self.stack_axes
        return doubts[0].value if used and doubts and not is_told else None


def _if_hidden(matrix: Matrix | None, shape: Shape) -> Matrix | None:
    return matrix if matrix and matrix.role == "hidden" and min(matrix.fans(shape)) > 1 else None
