"""Finds, for each part of a saved state, the part of the new state that goes on from it."""

from collections.abc import Sequence

from cbopt.adoption.parts import Part
from cbopt.adoption.releases import LAYOUTS, Layout, is_method_state

# States whose fields mean the same in optax and in cbopt. By name, since some are private.
_SAME_AS = {
    "ScaleByAdamState": "AdamState",
    "ScaleByAmsgradState": "AdamState",
    "LAMBState": "AdamState",
    "ScaleByLionState": "LionState",
    "TraceState": "SGDState",
    "InjectStatefulHyperparamsState": "InjectHyperparamsState",
}
_MAY_DIFFER = {"AdamState": {"nu_max"}, "SGDState": {"count"}}


def family(part: Part) -> str | None:
    return _SAME_AS.get(part.kind.__name__, part.kind.__name__) if part.kind else None


def earlier_layout(saved: Part, new: Part) -> Layout | None:
    """The layout in which a release saved this part, unless it is today's."""
    for layout in (layout for layout in LAYOUTS if layout.state_type is new.kind):
        old = set(layout.fields) - {"inner_state"}
        if (old - new.names) | (old & new.fields.keys()) <= saved.names <= old:
            return layout
    return None


def fits(saved: Part, new: Part) -> bool:
    if saved.is_clock or new.is_clock:
        return saved.is_clock and new.is_clock and not is_method_state(new.kind)
    if saved.kind is not None and new.kind is not None:
        return family(saved) == family(new)
    if new.kind is None and saved.labels != new.labels:
        return False
    either = _MAY_DIFFER.get(family(new) or "", set())
    is_todays = new.fields.keys() - either <= saved.names <= new.names | either
    return is_todays or earlier_layout(saved, new) is not None


def matched(saved: Sequence[Part], new: Sequence[Part]) -> dict[Part, Part]:
    """The saved part for each new one that has any. Among equals they go in order."""

    def likeness(pair: tuple[Part, Part]) -> tuple[float, bool]:
        one, other = ({(n, rest) for n, f in x.fields.items() for rest in f} for x in pair)
        return len(one & other) / len(one | other), pair[0].labels == pair[1].labels

    sources: dict[Part, Part] = {}
    pairs = [(old, part) for old in saved for part in new if fits(old, part)]
    for old, part in sorted(pairs, key=likeness, reverse=True):
        if part not in sources and old not in sources.values():
            sources[part] = old
    return sources
