"""Which parameters Muon takes, and as which matrices: as it is told, or by their shapes."""

import dataclasses
import re
import warnings
from collections.abc import Mapping

from cbopt._core import patterns
from cbopt._core.matrices import Matrix, Shape, resolve_matrices, resolve_matrix

_VECTOR = re.compile(r"bias|scale|gamma|beta|norm|(^|/)b$", re.IGNORECASE)
_HEAD = re.compile(r"(^|[/_])(head|logits|classifier|unembed\w*)(/|$)", re.IGNORECASE)
_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class Routing:
    """The arguments of `muon` that bear on it."""

    matrices: Mapping[str, Matrix] | None
    layout: str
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
        return (
            matrix if matrix and matrix.role == "hidden" and min(matrix.fans(shape)) > 1 else None
        )

    def _by_shape(self, shape: Shape) -> Matrix:
        axes = range(len(shape))
        stack, rest = axes[: self.stack_axes], axes[self.stack_axes :]
        if self.layout == "in_out":
            return Matrix(rest[:-1], rest[-1:], stack=stack)
        return Matrix(rest[1:], rest[:1], stack=stack)

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Refuses arguments that do not fit the parameters, and warns where shapes leave doubt."""
        patterns.check_used(self.adamw_paths or (), list(shapes))
        if self.matrices is not None:
            resolve_matrices(self.matrices, shapes)
            return
        doubts: dict[str, list[str]] = {}
        for path, shape in shapes.items():
            if doubt := self._doubt(path, shape):
                doubts.setdefault(doubt, []).append(f"{path} {shape}")
        if doubts:
            lines = [f"- {_listed(tensors)}: {doubt}" for doubt, tensors in doubts.items()]
            advice = (
                "Pass matrices=cbopt.find_matrices(model_fn, params, x), or write them by hand."
            )
            heading = "muon goes by shapes, and may misread these tensors."
            warnings.warn("\n".join([heading, *lines, advice]), stacklevel=5)

    def _doubt(self, path: str, shape: Shape) -> str | None:
        if patterns.matches(self.adamw_paths or (), path):
            return None
        is_embedding = "embed" in path.lower()
        if self.matrix(path, shape) is None:
            is_matrix = sum(n > 1 for n in shape) > 1 and len(shape) <= self.stack_axes + 1
            if is_matrix and not is_embedding and not _VECTOR.search(path):
                return "taken for a stack of vectors and given to AdamW, but may be one matrix"
            return None
        if _VECTOR.search(path.rpartition("/")[2]):
            return "orthogonalised, but named like a bias or a scale"
        if is_embedding and self.adamw_paths:
            return "orthogonalised, since adamw_paths replaces the default that takes embeddings"
        if _HEAD.search(path) and self.adamw_paths != ():
            return "orthogonalised, but named like an output layer, which is better left to AdamW"
        if len(shape) - self.stack_axes == 3:
            return "read as a convolution, but may hold attention heads, experts or stacked layers"
        if self.stack_axes and len(shape) - self.stack_axes > 2:
            return "read as a stack, but may be one convolution"
        return None


def _listed(tensors: list[str]) -> str:
    more = len(tensors) - _SHOWN
    return ", ".join(tensors[:_SHOWN]) + f" and {more} more" * (more > 0)
