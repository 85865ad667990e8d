"""Which tensors compute a network's output."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from cbopt._core.paths import PyTree, folder, leaves_by_path
from cbopt._core.tree_reading import read_tree
from cbopt.units.binding import Networks, matched
from cbopt.units.declare import Units
from cbopt.units.finding import reasons
from cbopt.units.finding.result import FoundUnits

Fans = Mapping[str, tuple[int, int]]


def output_paths(params: PyTree, networks: Sequence[Mapping[str, Units] | None]) -> set[str]:
    """The output layers' weights and biases. It is empty if neither `networks` nor the tree tell.

    Args:
        params: the parameters, whole and not in blocks.
        networks: the units of the networks that these parameters may be.
    """
    shapes = {path: np.shape(x) for path, x in leaves_by_path(params).items()}
    shown = read_tree(params)
    matrices = {path: own.matrix for path, own in shown.items() if own.matrix}
    tables = [path for path, matrix in matrices.items() if matrix.role == "embedding"]
    layers = {p: m.fans(shapes[p]) for p, m in matrices.items() if p not in tables}
    units = matched(networks, params)[0] if networks else {}
    found = (
        _traced(units) & shapes.keys()
        or {path for path, matrix in matrices.items() if matrix.role == "head"}
        or (set() if tables else _last_readers(units, layers))
        or _unread({p: fans for p, fans in layers.items() if len(matrices[p].inputs) == 1}, layers)
        # A model with a table and no other output layer has tied them.
        or set(sorted(tables, key=lambda path: shapes[path])[-1:])
    )
    folders = collections.Counter(folder(path) for path in matrices)
    own_folders = {folder(path) for path in found if folders[folder(path)] == 1} - {""}
    return found | {path for path in shown if folder(path) in own_folders}


def listed(units: Networks | None) -> Sequence[Mapping[str, Units] | None]:
    """Each network's units as they were given, since `find_units`' own type knows the output."""
    if isinstance(units, Mapping):
        return [units]
    return units or []


def _roles(units: Mapping[str, Units]) -> tuple[set[str], set[str]]:
    """The tensors that compute units, and those that read them."""
    incoming = {axis.path for group in units.values() for axis in group.incoming}
    return incoming, {axis.path for group in units.values() for axis in group.outgoing}


def _traced(units: Mapping[str, Units]) -> set[str]:
    left_out = units.left_out if isinstance(units, FoundUnits) else {}
    return {path for path, reason in left_out.items() if reason == reasons.OUTPUT}


def _last_readers(units: Mapping[str, Units], layers: Fans) -> set[str]:
    """Where the units account for every layer, those that compute none give the output."""
    incoming, outgoing = _roles(units)
    return outgoing - incoming if layers.keys() <= incoming | outgoing else set()


def _unread(dense: Fans, layers: Fans) -> set[str]:
    """The layers whose width no other reads. Attention's and gates' are repeated, or multiples."""
    read, counts = {inputs for inputs, _ in layers.values()}, collections.Counter(layers.values())
    return {
        path
        for path, (inputs, outputs) in dense.items()
        if outputs not in read
        and counts[inputs, outputs] == 1
        and not any(
            outputs == parts * width for parts in (2, 3, 4) for width in read if width >= 16
        )
    }
