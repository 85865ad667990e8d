"""`FoundUnits`: the groups that were found, how much they cover, and what was left out."""

import dataclasses
import fnmatch
import math
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from cbopt._core.paths import nearest
from cbopt._core.validation import check_choice
from cbopt.units.declare import KINDS, Kind, Units
from cbopt.units.finding import reasons, report
from cbopt.units.finding.grouping import Features


@dataclasses.dataclass(frozen=True)
class Coverage:
    """The model's hidden features, those of each group, and how many weights were not read."""

    hidden: Sequence[Features] = ()
    groups: Mapping[str, Features] = dataclasses.field(default_factory=dict)
    unread: int = 0

    def counts(self, names: Iterable[str]) -> tuple[int, int]:
        """How many features these groups have, and how many there are."""
        covered = [self.groups[name] for name in names if name in self.groups]
        return _count(covered), _count([*self.hidden, *self.groups.values()])


def _count(parts: Iterable[Features]) -> int:
    merged: Features = {}
    for features in parts:
        merged |= {key: merged.get(key, False) | mask for key, mask in features.items()}
    return sum(int(mask.sum()) for mask in merged.values())


class FoundUnits(Mapping[str, Units]):
    """What `find_units` returns: a mapping from group names to `Units` that prints as a table.

    It is hashable, so it can be a static argument of `jax.jit`. `found | {"name": Units(...)}`
    adds or replaces groups, and gives a plain dict.

    Attributes:
        inexact: the names of the groups that are normalised across their own units. A reset of one
            unit shifts the others a little.
        left_out: for each weight with output features that are in no group, the reason.
        coverage: the share of the model's hidden features that are in a group, from 0 to 1. The
            outputs and residual streams do not count.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> params = {name: jnp.ones((4, 4)) for name in "abc"}
        >>> model = lambda p, x: jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"]) @ p["c"]
        >>> found = cbopt.find_units(model, params, jnp.ones(4))
        >>> list(found), list(found.without("a")), list(found.left_out)
        (['a', 'b'], ['b'], ['c'])
        >>> found.coverage, found.only("a", kind="neuron").coverage
        (1.0, 0.5)
    """

    _coverage = Coverage()  # For those that cbopt 0.1 pickled.

    def __init__(
        self,
        groups: Mapping[str, Units],
        shapes: Mapping[str, tuple[int, ...]],
        inexact: Iterable[str],
        left_out: Mapping[str, str],
        coverage: Coverage = _coverage,
    ) -> None:
        self._groups, self._shapes, self._left_out = dict(groups), dict(shapes), dict(left_out)
        self._coverage = coverage
        self.inexact = frozenset(inexact).intersection(groups)

    @property
    def left_out(self) -> Mapping[str, str]:
        return types.MappingProxyType(self._left_out)

    @property
    def coverage(self) -> float:
        covered, hidden = self._coverage.counts(self)
        return covered / hidden if hidden else math.nan

    def __getitem__(self, name: str) -> Units:
        return self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __hash__(self) -> int:
        # Of the names alone, since `jit` asks on every call.
        return hash(frozenset(self._groups))

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, FoundUnits):
            return self is other or super().__eq__(other)
        return self._groups == other._groups and all(
            units.kind == other[name].kind for name, units in self.items()
        )

    def __or__(self, other: Mapping[str, Units]) -> dict[str, Units]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Units]) -> dict[str, Units]:
        return {**other, **self}

    def without(self, *patterns: str, kind: Kind | Collection[Kind] | None = None) -> "FoundUnits":
        """Drops the groups that `only` would keep. With no argument, it drops none."""
        dropped = self._matching(patterns, kind) if patterns or kind is not None else set()
        return self._keeping(self.keys() - dropped)

    def only(self, *patterns: str, kind: Kind | Collection[Kind] | None = None) -> "FoundUnits":
        """Keeps the groups that meet all the conditions given.

        Args:
            *patterns: names, of which one must match. `*` stands for any text.
            kind: a kind of unit, or several.
        """
        return self._keeping(self._matching(patterns, kind))

    def _matching(self, patterns: Sequence[str], kind: Kind | Collection[Kind] | None) -> set[str]:
        kinds = KINDS if kind is None else (kind,) if isinstance(kind, str) else tuple(kind)
        for each in kinds:
            check_choice(KINDS, kind=each)
        matching = set() if patterns else set(self)
        for pattern in patterns:
            names = {name for name in self if name == pattern or fnmatch.fnmatchcase(name, pattern)}
            if not names:
                hint = f" For a kind, pass kind={pattern!r}." * (pattern in KINDS)
                raise ValueError(
                    f"No group matches {pattern!r}. The nearest names are "
                    f"{nearest(pattern, self)}.{hint}"
                )
            matching |= names
        return {name for name in matching if self[name].kind in kinds}

    def _keeping(self, names: Collection[str]) -> "FoundUnits":
        kept = {name: units for name, units in self.items() if name in names}
        dropped = {name: reasons.DROPPED for name in self if name not in kept}
        left_out = self._left_out | dropped
        return FoundUnits(kept, self._shapes, self.inexact, left_out, self._coverage)

    def __repr__(self) -> str:
        lines = [report.table(self, self._shapes, self.inexact), ""]
        lines += [report.totals(self, self._shapes)]
        covered, hidden = self._coverage.counts(self)
        if hidden:
            # Rounded down, so that 100% means all.
            share = f"{1000 * covered // hidden / 10:g}%"
            lines += [
                f"covered: {share} of the {hidden:,} hidden features outside residual streams"
            ]
        if self._coverage.unread:
            lines[-1] += f", not counting {report.counted(self._coverage.unread, 'unread weight')}"
        return "\n".join(lines + ["", report.list_reasons(self._left_out)] * bool(self._left_out))
