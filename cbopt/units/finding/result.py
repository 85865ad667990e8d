"""`FoundUnits`: the groups that were found, what was left out, and the table that shows both."""

import collections
import fnmatch
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping

from cbopt._core.paths import nearest
from cbopt.units.declare import Axis, Units


class FoundUnits(Mapping[str, Units]):
    """What `find_units` returns: a mapping from group names to `Units` that prints as a table.

    `found | {"name": Units(...)}` adds or replaces groups, and gives a plain dict.

    Attributes:
        inexact: the names of the groups that are normalised across their own units. A reset of one
            unit shifts the others a little.
        left_out: for each weight whose output features form no group, the reason.

    Example:
        >>> import cbopt, jax.numpy as jnp
        >>> params = {name: jnp.ones((4, 4)) for name in "abc"}
        >>> model = lambda p, x: jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"]) @ p["c"]
        >>> found = cbopt.find_units(model, params, jnp.ones(4))
        >>> list(found), list(found.without("a")), list(found.left_out)
        (['a', 'b'], ['b'], ['c'])
    """

    def __init__(
        self,
        groups: Mapping[str, Units],
        shapes: Mapping[str, tuple[int, ...]],
        inexact: Iterable[str],
        left_out: Mapping[str, str],
    ) -> None:
        self._groups, self._shapes, self._left_out = dict(groups), dict(shapes), dict(left_out)
        self.inexact = frozenset(inexact).intersection(groups)

    @property
    def left_out(self) -> Mapping[str, str]:
        return types.MappingProxyType(self._left_out)

    def __getitem__(self, name: str) -> Units:
        return self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __or__(self, other: Mapping[str, Units]) -> dict[str, Units]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Units]) -> dict[str, Units]:
        return {**other, **self}

    def without(self, *patterns: str) -> "FoundUnits":
        """Drops the groups with these names, in which `*` stands for any text."""
        dropped = dict[str, str]()
        for pattern in patterns:
            names = [name for name in self if name == pattern or fnmatch.fnmatchcase(name, pattern)]
            if not names:
                raise ValueError(
                    f"No group matches {pattern!r}. The nearest names are {nearest(pattern, self)}."
                )
            dropped |= dict.fromkeys(names, "it was dropped with `without`")
        kept = {name: units for name, units in self.items() if name not in dropped}
        return FoundUnits(kept, self._shapes, self.inexact, self._left_out | dropped)

    def __repr__(self) -> str:
        rows = [("group", "size", "exact", "role", "tensor", "axis")]
        for name, units in self.items():
            size = " x ".join(map(str, self._shapes[name]))
            lead = (name, size, "no" if name in self.inexact else "yes")
            for role in ("incoming", "attached", "outgoing"):
                for axis in getattr(units, role):
                    rows.append((*lead, role, axis.path, _describe(axis)))
                    lead = ("", "", "")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + ["", list_reasons(self._left_out)] * bool(self._left_out))


def list_reasons(left_out: Mapping[str, str]) -> str:
    paths = collections.defaultdict(list)
    for path, reason in left_out.items():
        paths[reason].append(path)
    lines = []
    for reason, names in paths.items():
        wrapped = textwrap.wrap(
            ", ".join(names), 96, break_long_words=False, break_on_hyphens=False
        )
        lines += [f"left out, because {reason}:", *(f"  {line}" for line in wrapped)]
    return "\n".join(lines)


def _describe(axis: Axis) -> str:
    details = {"block": 1, "start": 0, "stop": None, "stack": ()}
    unusual = (key for key, default in details.items() if getattr(axis, key) != default)
    return ", ".join([str(axis.axis), *(f"{key}={getattr(axis, key)}" for key in unusual)])
