"""Finds the saved parts that each new part goes on from. They are matched tensor by tensor."""

import collections
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from cbopt.adoption import meanings
from cbopt.adoption.parts import Part, below

Pair = tuple[Part, Part]
"""A saved part, and a new one."""


def matched(saved: Sequence[Part], new: Sequence[Part], tensors: Collection[str]) -> list[Pair]:
    """One part may be in several pairs, if groups of tensors have been split or joined."""
    rivals: dict[tuple[str, str], tuple[list[Part], ...]] = collections.defaultdict(
        lambda: ([], [])
    )
    for side, parts in enumerate((saved, new)):
        for part, scope in zip(parts, _scopes(parts, tensors), strict=True):
            for meaning in sorted(meanings.kept_by(part)):
                for tensor in sorted(scope):
                    rivals[meaning, tensor][side].append(part)
    contests = dict.fromkeys((tuple(old), tuple(own)) for old, own in rivals.values())
    pairs = dict.fromkeys(pair for contest in contests for pair in _paired(*contest))
    uses = collections.Counter(part for pair in pairs for part in pair)
    return [
        pair
        for pair in pairs
        if all(uses[part] == 1 for part in pair) or all(map(_is_divisible, pair))
    ]


def _scopes(parts: Sequence[Part], tensors: Collection[str]) -> Iterator[Collection[str]]:
    """The tensors that each part acts on: those that it describes, or else those of its group."""
    unclaimed = set(tensors).difference(*(part.tensors for part in parts))
    for part in parts:
        group = re.match(r"(.*/)?inner_states/[^/]+/", f"{part.path}/")
        if part.tensors and not part.is_method:
            yield part.tensors
        elif not group:
            yield tensors
        else:
            members = (x.tensors for x in parts if f"{x.path}/".startswith(group[0]))
            yield frozenset().union(*members) or unclaimed


def _is_divisible(part: Part) -> bool:
    """Whether it keeps nothing that is measured over all of its tensors together."""
    if not part.tensors and not part.is_method:
        return True
    return all(entry.tensor is not None or entry is part.count for entry in part.entries)


def _place(part: Part) -> Hashable:
    return part.is_normalised, bool(meanings.is_after_rate(part))


def _contents(part: Part) -> Hashable:
    return frozenset((name, rest) for name, field in part.fields.items() for rest in field)


_LIKENESSES: tuple[Callable[[Part], Hashable], ...] = (
    lambda part: (_place(part), _contents(part), part.labels),
    lambda part: (_place(part), _contents(part)),
    lambda part: (_place(part), part.labels),
    _place,
    lambda part: None,
)


def _paired(saved: Sequence[Part], new: Sequence[Part]) -> list[Pair]:
    """Like parts go in order, but only where there are as many as before."""
    pairs: list[Pair] = []
    for likeness in _LIKENESSES:
        for key in dict.fromkeys(map(likeness, saved)):
            old, own = ([x for x in side if likeness(x) == key] for side in (saved, new))
            if len(old) == len(own):
                pairs += zip(old, own, strict=True)
                saved, new = [x for x in saved if x not in old], [x for x in new if x not in own]
    if saved and new and not all(part.is_clock for part in (*saved, *new)):
        old_paths, new_paths = ([part.path for part in side] for side in (saved, new))
        remedy = (
            f"is new, as in origins={ {below('state', new_paths[0]): None} }"
            if len(new) > len(saved)
            else f"is gone, as in drop={[below(old_paths[0], name) for name in saved[0].fields]}"
        )
        raise ValueError(
            f"saved has members of one kind at {old_paths}, and tx has them at {new_paths}, so it "
            f"is not known which goes on from which. Name each one that {remedy}."
        )
    return pairs
