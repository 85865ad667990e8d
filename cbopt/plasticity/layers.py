"""The matrices that a method acts on."""

from collections.abc import Mapping

from cbopt._core.matrices import Matrix, resolve_matrices
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.trees import Mask, selected


def matrices_among(
    given: Mapping[str, Matrix] | None, params: PyTree, mask: Mask | None
) -> dict[str, Matrix]:
    """Those that `mask` marks. By default, every tensor of rank two or more, outputs last."""
    weights = selected(mask, params)
    if given is None:
        return {p: Matrix(range(x.ndim - 1), x.ndim - 1) for p, x in weights.items() if x.ndim > 1}
    shapes = {path: getattr(x, "shape", ()) for path, x in leaves_by_path(params).items()}
    return {path: m for path, m in resolve_matrices(given, shapes).items() if path in weights}
