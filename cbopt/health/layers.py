"""The layers of a model: each one's weights, and where its activations are read."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cbopt._core.matrices import Matrix
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt.units.finding.matrices import find_matrices
from cbopt.units.finding.report import in_reading_order
from cbopt.units.finding.survey import survey
from cbopt.units.finding.wiring import Wiring
from cbopt.units.layout import Group, Span, resolve


class Layer(NamedTuple):
    """One row of a probe.

    Attributes:
        weights: by path, the stack axes of each tensor that computes the layer.
        group: says which weights read its activations; `None` if none does, as for a head.
        resettable: whether `find_units` finds its units.
        fan_in: that of its widest weight. For an embedding, the length of a row.
    """

    weights: dict[str, tuple[int, ...]]
    group: Group | None
    resettable: bool
    fan_in: int


def find_layers(fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...]) -> dict[str, Layer]:
    found, wiring, _ = survey("probe", fn, params, args, {})
    if not wiring.uses and not wiring.tables:
        raise ValueError(
            "probe found no layer, because the function uses none of its first argument in a "
            "matrix product or a convolution. Call it as probe(model.apply, params, x)."
        )
    with warnings.catch_warnings(action="ignore"):  # They advise on matrices=, which is not here.
        matrices = find_matrices(fn, params, *args)
    groups = resolve(found, leaves_by_path(params)) if found else {}
    fans = {p: m.fans(wiring.shapes[p])[m.role == "embedding"] for p, m in matrices.items()}
    layers = {}
    for name, group in groups.items():
        weights = {span.path: span.stack for span in group.incoming}
        layers[name] = Layer(weights, group, True, max(fans.get(path, 1) for path in weights))
    covered = {path for layer in layers.values() for path in layer.weights}
    for path in matrices.keys() - covered:
        name = path.replace(".", "_")
        layers[name] = Layer(
            {path: matrices[path].stack}, _as_read(name, path, matrices, wiring), False, fans[path]
        )
    return in_reading_order(layers)


def _as_read(name: str, path: str, matrices: Mapping[str, Matrix], wiring: Wiring) -> Group | None:
    """The features of a layer that forms no group, as the next layer reads them."""
    own, shape = matrices[path], wiring.shapes[path]
    source = next((layer.source for layer in wiring.layers if path in layer.paths), 0)
    later = (layer for layer in wiring.layers if layer.upstream & source)
    for reader in (p for layer in later for p in sorted(layer.paths) if p in matrices):
        matrix, lengths = matrices[reader], wiring.shapes[reader]
        is_alike = [lengths[a] for a in matrix.stack] == [shape[a] for a in own.stack]
        if is_alike and matrix.role != "embedding" and matrix.inputs:
            # A convolution's inputs also hold its window.
            axis = max(matrix.inputs, key=lambda a: (lengths[a] == own.fans(shape)[1], lengths[a]))
            span = Span(reader, lengths, axis, 1, 0, lengths[axis], matrix.stack, lengths[axis])
            return Group(name, (span,), (span,), ())
    return None
