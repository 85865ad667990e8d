"""From wires to units, and from units to the groups that are safe to reset."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from cbopt.units.finding.flow import union
from cbopt.units.finding.rules import RESIDUAL
from cbopt.units.finding.wiring import Claim, Pairs, Role, Wiring


@dataclasses.dataclass(frozen=True)
class Table:
    """The unit that each slice of a parameter serves in one role, or 0.

    `units` has one axis for each of `axes`, the parameter's. `summed` are those that a use sums.
    """

    role: Role
    path: str
    axes: tuple[int, ...]
    summed: frozenset[int]
    units: np.ndarray


@dataclasses.dataclass
class Candidate:
    """Units that have their weights in the same tensors. With a `reason`, they are unsafe."""

    paths: list[str] = dataclasses.field(default_factory=list)
    tables: list[Table] = dataclasses.field(default_factory=list)
    exact: bool = True
    reason: str | None = None


def candidates(wiring: Wiring, learners: int) -> list[Candidate]:
    """All the units of `wiring`. `learners` are the layers that the outputs' gradients reach."""
    unit = _components(wiring.wire_count, [*wiring.joins, *_same_weights(wiring)])
    kind = _kinds(wiring, unit)
    found = collections.defaultdict[int, Candidate](Candidate)

    def owners(wires: np.ndarray) -> list[int]:
        return [k for k in np.unique(kind[wires]).tolist() if k]

    unsafe = [(wires, RESIDUAL) for wires in _residual_wires(wiring)] + wiring.unsafe
    normalised = unit[np.concatenate([[0], *wiring.normalised])]
    for wires in wiring.running:
        unsafe.append((wires[~np.isin(unit[wires], normalised)], "it reaches an output"))
    trained = {path for layer in wiring.layers if layer.source & learners for path in layer.paths}
    for (role, path), claims in wiring.claims.items():
        wires = np.concatenate([claim.wires for claim in claims])
        if role == "incoming":
            for k in owners(wires):
                found[k].paths.append(path)
        if reason := _objection(wiring, role, path, trained):
            # An attached parameter is merely not reset: it does no harm as it is.
            unsafe += [] if role == "attached" else [(wires, reason)]
            continue
        table, contested = _table(wiring, role, path, unit)
        if role == "outgoing":
            unsafe.append((contested, f"its weights in {path} also read something else"))
        for k in owners(table.units):
            own = np.where(kind[table.units] == k, table.units, 0)
            found[k].tables.append(dataclasses.replace(table, units=own))

    for wires, reason in unsafe:
        for k in owners(wires):
            found[k].reason = found[k].reason or reason
    for a, b in wiring.couplings:
        apart = unit[a] != unit[b]
        for k in owners(np.concatenate([a[apart], b[apart]])):
            found[k].exact = False
    for candidate in found.values():
        candidate.reason = candidate.reason or _missing_exit(candidate)
    return list(found.values())


def _components(count: int, pairs: Sequence[Pairs]) -> np.ndarray:
    """For each of `count` nodes, the lowest node that `pairs` connect it with."""
    root = np.arange(count)
    if not pairs:
        return root
    a, b = (np.concatenate(side) for side in zip(*pairs, strict=True))
    while (apart := root[a] != root[b]).any():
        a, b = root[a[apart]], root[b[apart]]
        np.minimum.at(root, np.maximum(a, b), np.minimum(a, b))
        while ((higher := root[root]) != root).any():
            root = higher
    return root


def _slices(wiring: Wiring, path: str, claim: Claim) -> tuple[int, ...]:
    return tuple(wiring.shapes[path][axis] for axis in claim.axes)


def _same_weights(wiring: Wiring) -> Iterator[Pairs]:
    """Wires that the same weights compute, as in a block that is applied twice, are one unit."""
    for (role, path), claims in wiring.claims.items():
        if role == "incoming" and len({claim.axes for claim in claims}) == 1:
            last = np.zeros(math.prod(_slices(wiring, path, claims[0])), int)
            for claim in claims:
                last[claim.slices] = claim.wires
            yield from ((claim.wires, last[claim.slices]) for claim in claims)


def _kinds(wiring: Wiring, unit: np.ndarray) -> np.ndarray:
    """A number for each wire, the same for units whose weights lie in the same tensors."""
    kind, count = np.zeros_like(unit), 1
    for (role, _), claims in wiring.claims.items():
        if role != "attached":
            units = unit[np.concatenate([claim.wires for claim in claims])]
            units = units[units != 0]
            before, split = np.unique(kind[units], return_inverse=True)
            kind[units] = count + split
            count += len(before)
    return kind[unit]


def _residual_wires(wiring: Wiring) -> Iterator[np.ndarray]:
    """The wires of layers that are joined with a layer upstream of them."""
    pairs = [(wiring.layer_of(a), wiring.layer_of(b)) for a, b in wiring.joins]
    streams = collections.defaultdict(list)
    for layer, root in zip(wiring.layers, _components(len(wiring.layers), pairs), strict=True):
        streams[root].append(layer)
    for layers in streams.values():
        if union(layer.source for layer in layers) & union(layer.upstream for layer in layers):
            yield from (np.arange(layer.wires.start, layer.wires.stop) for layer in layers)


def _objection(wiring: Wiring, role: Role, path: str, trained: set[str]) -> str | None:
    """Why no slice of the parameter can be reset in this role, if so."""
    if path in wiring.strays:
        return f"{path} has another use, where it {wiring.strays[path]}"
    is_both = ("incoming", path) in wiring.claims and ("attached", path) in wiring.claims
    if is_both or len({claim.axes for claim in wiring.claims[role, path]}) > 1:
        return f"{path} is used in two different ways, as tied weights are"
    if role != "attached" and path not in (trained if role == "incoming" else wiring.unfrozen):
        return f"no gradient reaches {path}, so it would not learn again"
    return None


def _table(wiring: Wiring, role: Role, path: str, unit: np.ndarray) -> tuple[Table, np.ndarray]:
    """The table of a parameter, and the units that contest a slice, which then goes to none."""
    claims = wiring.claims[role, path]
    slices = np.concatenate([claim.slices for claim in claims])
    units = unit[np.concatenate([claim.wires for claim in claims])]
    lengths = _slices(wiring, path, claims[0])
    owner = np.zeros(math.prod(lengths), int)
    owner[slices] = units
    owner[slices[owner[slices] != units]] = 0
    summed = frozenset[int]().union(*(claim.summed for claim in claims))
    table = Table(role, path, claims[0].axes, summed, owner.reshape(lengths))
    return table, units[owner[slices] != units]


def _missing_exit(candidate: Candidate) -> str | None:
    outgoing = {table.path for table in candidate.tables if table.role == "outgoing"}
    if both := outgoing.intersection(candidate.paths):
        return f"{min(both)} both computes it and reads it"
    return None if outgoing else "no weight reads it"
