"""The text that `FoundUnits` prints, with layers that repeat folded into one."""

import collections
import itertools
import math
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from cbopt.units.declare import KINDS, Axis, Units

T = TypeVar("T")
Row = tuple[str, ...]

_NUMBER = re.compile(r"(\d+)")
_FOLD_FROM = 3  # Two layers are easier to read as they are.
_NAMED = (0, 5)  # The columns that hold paths.


def in_reading_order(items: Mapping[str, T]) -> dict[str, T]:
    """Sorted so that layer 2 comes before layer 10."""

    def key(name: str) -> str:
        return _NUMBER.sub(lambda number: number[0].zfill(12), name)

    return {name: items[name] for name in sorted(items, key=key)}


def table(
    groups: Mapping[str, Units], shapes: Mapping[str, tuple[int, ...]], inexact: Collection[str]
) -> str:
    alike = collections.defaultdict(list)
    for name, units in groups.items():
        rows = _rows(name, units, shapes[name], name not in inexact)
        outline = (_outline(c) if i in _NAMED else c for row in rows for i, c in enumerate(row))
        alike[tuple(outline)].append(rows)
    rank = {name: i for i, name in enumerate(groups)}
    blocks: list[tuple[int, list[Row]]] = []
    for members in alike.values():
        folded = [_fold_rows(members)] if len(members) >= _FOLD_FROM else members
        blocks += [
            (rank[member[0][0]], rows) for member, rows in zip(members, folded, strict=False)
        ]
    rows = [("group", "kind", "size", "exact", "role", "tensor", "axis")]
    rows += [row for _, block in sorted(blocks) for row in block]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def totals(groups: Mapping[str, Units], shapes: Mapping[str, tuple[int, ...]]) -> str:
    counts = dict.fromkeys(KINDS, 0)
    for name, units in groups.items():
        counts[units.kind] += math.prod(shapes[name])
    nouns = {kind: "recurrent unit" if kind == "recurrent" else kind for kind in KINDS}
    kinds = ", ".join(counted(count, nouns[kind]) for kind, count in counts.items() if count)
    text = f"{counted(len(groups), 'group')}, {counted(sum(counts.values()), 'unit')}"
    return f"{text}: {kinds}" if kinds else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def list_reasons(left_out: Mapping[str, str]) -> str:
    """The paths under each reason. Reasons that differ only in a layer's number are one."""
    by_reason = collections.defaultdict(list)
    for path, reason in left_out.items():
        by_reason[_outline(reason)].append((path, reason))
    lines = []
    for pairs in by_reason.values():
        alike = collections.defaultdict(list)
        for path, _ in pairs:
            alike[_outline(path)].append(path)
        names = [
            n for ps in alike.values() for n in ([folded(ps)] if len(ps) >= _FOLD_FROM else ps)
        ]
        wrapped = textwrap.wrap(
            ", ".join(names), 96, break_long_words=False, break_on_hyphens=False
        )
        lines += [f"left out, because {folded([reason for _, reason in pairs])}:"]
        lines += [f"  {line}" for line in wrapped]
    return "\n".join(lines)


def _rows(name: str, units: Units, shape: tuple[int, ...], exact: bool) -> list[Row]:
    rows: list[Row] = []
    lead: Row = (name, units.kind, " x ".join(map(str, shape)), "yes" if exact else "no")
    for role in ("incoming", "attached", "outgoing"):
        for axis in getattr(units, role):
            rows.append((*lead, role, axis.path, _describe(axis)))
            lead = ("", "", "", "")
    return rows


def _describe(axis: Axis) -> str:
    details = {"block": 1, "start": 0, "stop": None, "stack": ()}
    unusual = (key for key, default in details.items() if getattr(axis, key) != default)
    return ", ".join([str(axis.axis), *(f"{key}={getattr(axis, key)}" for key in unusual)])


def _outline(text: str) -> str:
    return _NUMBER.sub("0", text)


def _fold_rows(members: Sequence[list[Row]]) -> list[Row]:
    rows = [tuple(map(folded, zip(*same, strict=True))) for same in zip(*members, strict=True)]
    name, kind, size, *rest = rows[0]
    return [(name, kind, f"{size} in each of {len(members)}", *rest), *rows[1:]]


def folded(texts: Iterable[str]) -> str:
    """One text for several that differ only in their numbers, as in `layers/{0..31}/mlp`."""
    pieces = zip(*(_NUMBER.split(text) for text in texts), strict=True)
    return "".join(same[0] if len(set(same)) == 1 else _numbers(same) for same in pieces)


def _numbers(texts: Iterable[str]) -> str:
    numbers = sorted(set(map(int, texts)))
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{{{numbers[0]},{numbers[1]},..,{numbers[-1]}}}"
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), _offset)]
    spelled = (f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs)
    return f"{{{','.join(spelled)}}}"


def _offset(pair: tuple[int, int]) -> int:
    return pair[1] - pair[0]
