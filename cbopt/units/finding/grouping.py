"""From wires to units, and from units to the groups that are safe to reset."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from cbopt.units.declare import KINDS, Kind
from cbopt.units.finding import reasons
from cbopt.units.finding.wiring import Claim, Pairs, Role, Trait, Wiring
from cbopt.units.program import grids

# Some of a weight's output features: its path, the axes that tell them apart, and a mask of them.
Features = dict[tuple[str, tuple[int, ...]], np.ndarray]
Unsafe = list[tuple[np.ndarray, str]]

_BY_PRECEDENCE: tuple[Kind, ...] = ("channel", "expert", "head", "recurrent")  # The last wins.
_TRAITS: tuple[Trait, ...] = (*KINDS, "normalised")
_NOT_HIDDEN = (reasons.RESIDUAL, reasons.BESIDE_DATA, reasons.FROZEN_BASE)


@dataclasses.dataclass(frozen=True)
class Table:
    """The unit that each slice of a parameter serves in one role, or 0.

    `units` has one axis for each of `axes`, the parameter's. `summed` are those that a use sums.
    Along the axis `experts`, every use picked the slices that computed its wires.
    """

    role: Role
    path: str
    axes: tuple[int, ...]
    summed: frozenset[int]
    units: np.ndarray
    experts: int | None


@dataclasses.dataclass
class Candidate:
    """Units that have their weights in the same tensors. With a `reason`, they are unsafe.

    They are `hidden` unless they are the model's outputs or write to a residual stream. They have
    parts if it is a wire that many share which makes one unit of those.
    """

    features: Features = dataclasses.field(default_factory=dict)
    tables: list[Table] = dataclasses.field(default_factory=list)
    kind: Kind = "neuron"
    exact: bool = True
    hidden: bool = True
    has_parts: bool = False
    reason: str | None = None

    @property
    def paths(self) -> list[str]:
        return [path for path, _ in self.features]


def candidates(wiring: Wiring, learners: int) -> list[Candidate]:
    """All the units of `wiring`. `learners` are the layers that the outputs' gradients reach."""
    unit = _components(wiring.wire_count, [*wiring.joins, *_same_weights(wiring)])

    def having(wires: Iterable[np.ndarray]) -> np.ndarray:
        """For each wire, whether its unit has any of `wires`."""
        has = np.zeros(wiring.wire_count, bool)
        has[unit[np.concatenate([[0], *wires])]] = True
        has[0] = False
        return has[unit]

    traits = {trait: having(wiring.traits.get(trait, ())) for trait in _TRAITS}
    tables, objections = _tables(wiring, learners, unit)
    unsafe = _unsafe(wiring, traits, having) + objections
    # The safe part of a layer is a group of its own.
    is_unsafe = having(wires for wires, _ in unsafe)
    family = _families(wiring, unit) * 2 + is_unsafe
    found = collections.defaultdict[int, Candidate](Candidate)

    def owners(wires: np.ndarray) -> list[Candidate]:
        return [found[k] for k in grids.distinct(family[wires]).tolist()]

    for table in tables:
        for k in grids.distinct(family[table.units]).tolist():
            own = np.where(family[table.units] == k, table.units, 0)
            found[k].tables.append(dataclasses.replace(table, units=own))
    for key, owner in _features(wiring, family):
        for k in grids.distinct(owner).tolist():
            found[k].features[key] = owner == k
    for wires, reason in unsafe:
        for candidate in owners(wires):
            candidate.reason = candidate.reason or reason
    for a, b in wiring.couplings:
        if (apart := unit[a] != unit[b]).any():
            for candidate in owners(np.concatenate([a[apart], b[apart]])):
                candidate.exact = False
    for kind in _BY_PRECEDENCE:
        for candidate in owners(traits[kind]):
            candidate.kind = kind
    for candidate in owners(traits["expert"]):
        candidate.has_parts = True
    inner = [x for x in wiring.layers if x.source & (wiring.feeding | ~learners)]
    is_inner = set(map(id, owners(having(np.asarray(layer.wires) for layer in inner))))
    for candidate in found.values():
        candidate.reason = candidate.reason or _missing_exit(candidate)
        if candidate.reason in _NOT_HIDDEN:
            candidate.hidden = False
        elif candidate.reason and id(candidate) not in is_inner:
            # Whatever a loss does to the outputs, that is not why they are left out.
            is_tied = any(candidate.reason == reason for _, reason in objections)
            candidate.hidden = False
            candidate.reason = candidate.reason if is_tied else reasons.OUTPUT
        elif candidate.reason == reasons.OUTPUT and candidate.kind == "recurrent":
            candidate.reason = reasons.RETURNED_STATE
    return list(found.values())


def _unsafe(
    wiring: Wiring,
    traits: Mapping[Trait, np.ndarray],
    having: Callable[[Iterable[np.ndarray]], np.ndarray],
) -> Unsafe:
    """The wires that must not be reset, whatever their weights. The best reasons come first."""
    unsafe = list(wiring.unsafe)
    for wires, layers in wiring.skips:
        if not all(layer.paths and layer.paths <= wiring.loops for layer in layers):  # As in a GRU.
            unsafe.append((wires, reasons.RESIDUAL))
    loops = (c.wires for path in wiring.loops for c in wiring.claims.get(("incoming", path), ()))
    reads_itself = having(loops)
    unsafe += [(w[~reads_itself[w]], reason) for w, reason in wiring.unsafe_unless_recurrent]
    # A running average is a batch norm's state only if there is a batch norm.
    running = wiring.traits.get("running", ())
    unsafe += [(wires[~traits["normalised"][wires]], reasons.OUTPUT) for wires in running]
    return sorted(unsafe, key=lambda u: (u[1] != reasons.RESIDUAL, u[1] not in _NOT_HIDDEN))


def _tables(wiring: Wiring, learners: int, unit: np.ndarray) -> tuple[list[Table], Unsafe]:
    """The table of each parameter that can be reset, and the wires that need the others."""
    tables, unsafe = [], []
    trained = {path for layer in wiring.layers if layer.source & learners for path in layer.paths}
    for (role, path), claims in wiring.claims.items():
        if reason := _objection(wiring, role, path, trained):
            # An attached parameter is merely not reset: it does no harm as it is.
            unsafe += [(claim.wires, reason) for claim in claims if role != "attached"]
            continue
        table, contested = _table(wiring, role, path, unit)
        tables.append(table)
        if role == "outgoing":
            unsafe.append((contested, f"its weights in {path} also read something else"))
    return tables, unsafe


def _features(
    wiring: Wiring, family: np.ndarray
) -> Iterator[tuple[tuple[str, tuple[int, ...]], np.ndarray]]:
    """The family of each output feature of each weight. Each expert has its own."""
    for (role, path), claims in wiring.claims.items():
        if role == "incoming":
            owners: dict[tuple[int, ...], np.ndarray] = {}
            for claim in claims:
                copies = 1 if claim.experts is None else wiring.shapes[path][claim.experts]
                lengths = math.prod(_slices(wiring, path, claim)), copies
                owner = owners.setdefault(claim.axes, np.zeros(lengths, int))
                owner[claim.slices] = family[claim.wires, None]
            yield from (((path, axes), owner) for axes, owner in owners.items())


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


def _families(wiring: Wiring, unit: np.ndarray) -> np.ndarray:
    """A number for each wire, the same for units whose weights lie in the same tensors."""
    family, count = np.zeros_like(unit), 1
    for (role, _), claims in wiring.claims.items():
        if role != "attached":
            units = unit[np.concatenate([claim.wires for claim in claims])]
            units = units[units != 0]
            before, split = np.unique(family[units], return_inverse=True)
            family[units] = count + split
            count += len(before)
    return family[unit]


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
    if role == "outgoing" and path in wiring.loops:
        claims = [claim.on_wires() for claim in claims]  # The first step reads the initial state.
    slices = np.concatenate([claim.slices for claim in claims])
    units = unit[np.concatenate([claim.wires for claim in claims])]
    lengths = _slices(wiring, path, claims[0])
    owner = np.zeros(math.prod(lengths), int)
    owner[slices] = units
    owner[slices[owner[slices] != units]] = 0
    summed = frozenset[int]().union(*(claim.summed for claim in claims))
    experts = {claim.experts for claim in claims}
    chosen = experts.pop() if len(experts) == 1 else None
    table = Table(role, path, claims[0].axes, summed, owner.reshape(lengths), chosen)
    return table, units[owner[slices] != units]


def _missing_exit(candidate: Candidate) -> str | None:
    is_read = any(table.role == "outgoing" for table in candidate.tables)
    return None if is_read else "no weight reads it"
