"""Settles which saved parts the new ones go on from: by the user's word, or by what can be seen."""

from collections.abc import Callable, Mapping, Sequence

from cbopt._core.paths import nearest
from cbopt.adoption import matching, meanings, vetting
from cbopt.adoption.matching import Pair
from cbopt.adoption.origins import Origins
from cbopt.adoption.parts import Part, below

Sources = dict[Part, list[Part]]
Vet = Callable[[Sequence[Pair]], Mapping[Pair, vetting.Objection]]


def paired(
    saved: Sequence[Part], new: Sequence[Part], origins: Origins, vet: Vet
) -> tuple[Sources, dict[Part, str]]:
    """The sources of each new part that has any, and why some saved parts suit none."""
    told = _told(saved, new, origins)
    taken = {old for old, _ in told}
    pairs = matching.matched(
        [part for part in saved if part not in taken],
        [part for part in new if part.path not in origins.members],
        origins.shapes,
    )
    objections = vet(pairs)
    unsuited = {pair: x.reason for pair, x in objections.items() if x.is_certain}
    sources: Sources = {}
    for old, part in (*told, *(pair for pair in pairs if pair not in unsuited)):
        sources.setdefault(part, []).append(old)
    if doubts := {old: x.reason for (old, _), x in objections.items() if not x.is_certain}:
        raise ValueError(_doubted(doubts, sources))
    return sources, {old: reason for (old, _), reason in unsuited.items()}


def _told(saved: Sequence[Part], new: Sequence[Part], origins: Origins) -> list[Pair]:
    by_path = {part.path: part for part in saved}
    pairs = [(path, part) for part in new for path in origins.members.get(part.path, ())]
    for path, part in pairs:
        if path not in by_path or not meanings.kept_by(by_path[path]) & meanings.kept_by(part):
            raise ValueError(
                f"origins says that the {part.type_name} at {part.path!r} goes on from {path!r}, "
                f"but saved has none there. Its nearest members are {nearest(path, by_path)}."
            )
    return [(by_path[path], part) for path, part in pairs]


def _doubted(doubts: Mapping[Part, str], sources: Sources) -> str:
    kinds = set().union(*map(meanings.kept_by, doubts))
    members = {
        below("state", part.path): old[0].path if len(old) == 1 else [x.path for x in old]
        for part, old in sources.items()
        if meanings.kept_by(part) & kinds
    }
    paths = [below(part.path, name) for part in doubts for name in part.fields]
    return (
        f"{next(iter(doubts.values()))} If it is of the same rule as in tx, say so with "
        f"origins={members}. If not, give it up with drop={paths}."
    )
