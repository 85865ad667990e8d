"""Finds what a saved state would lose, and what a new one would lack."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from cbopt._core.paths import nearest
from cbopt.adoption import arrays, meanings
from cbopt.adoption.handover import Handover
from cbopt.adoption.ledger import Ledger
from cbopt.adoption.pairing import Sources
from cbopt.adoption.parts import Entry, Part, below, children

# These keep arrays for each tensor, but a run may gain them at any step, and needs no more.
_EXTRAS = {
    *("cbopt.KeepParamsState", "cbopt.SGDState", "optax.TraceState", "optax.EmaState"),
    *("optax.ApplyEvery", "optax.MultiStepsState", "optax.SnapshotState", "optax.ZeroNansState"),
}
# These set the size of the steps from all that has happened since `init`.
_WHOLE_RUN = {"optax.MechanicState", "optax.ScheduleFreeState"}


def note_unplaced(
    saved: Sequence[Part],
    handovers: Sequence[Handover],
    reasons: Mapping[Part, str],
    tensors: Collection[str],
    ledger: Ledger,
) -> None:
    """Notes each saved array that no new part takes, unless that loses nothing."""
    taken = set(ledger.outdated)
    for new, _, fields in handovers:
        for name, places in new.fields.items():
            taken |= {x.path for rest, x in fields.get(name, {}).items() if rest in places}
    hint = ""  # There is only one, since each takes a search through all paths.
    for part in saved:
        heirs = [x for x in handovers if part in x.sources]
        for name, field in part.fields.items():
            if meanings.is_stated(part, name):
                ledger.outdated.extend(_overruled(part, name, heirs))
            elif name == "count" and (heirs or part.is_clock):
                continue  # `note_clocks` sees to those that may be missed.
            elif not heirs:
                ledger.lost[below(part.path, name)] = reasons.get(part, "")
            elif not _lives_on(part, name, heirs, ledger):
                for rest, entry in ((r, x) for r, x in field.items() if x.path not in taken):
                    advice = reasons.get(part, "")
                    if entry.tensor is None and rest and not part.is_method:
                        advice = hint = hint or _unknown(rest, tensors)
                    elif name == "nu_max":
                        advice = "Set amsgrad=True to keep AMSGrad's maxima."
                    ledger.lost.setdefault(entry.path, advice)


def note_clocks(
    saved: Sequence[Part], handovers: Sequence[Handover], given: Iterable[Entry], ledger: Ledger
) -> None:
    """A schedule's count is lost unless the new state has one that is the same."""
    going_on = {old for x in handovers for old in x.sources}
    kept = [*given, *(x.fields["count"][""] for x in handovers if x.fields.get("count"))]
    for part in (part for part in saved if part.is_clock and part not in going_on):
        count = part.fields["count"][""]
        if all(arrays.are_equal(count.array, other.array) is False for other in kept):
            ledger.lost[count.path] = ""


def refuse_gaps(new: Sequence[Part], sources: Sources) -> None:
    """A run whose optimizer would start anew as a whole is most likely the wrong one."""
    optimizers = [part for part in new if _is_optimizer(part)]
    goes_on = any(
        "momentum" in meanings.kept_by(part) or (part.tensors and not _is_extra(part))
        for part in sources
    )
    for part in (part for part in optimizers if part not in sources):
        name = part.type_name.partition(".")[2]
        if not goes_on:
            raise ValueError(
                f"saved holds nothing for {name}, so there is no run to go on from. Pass the state "
                "of the same optimizer, or use tx.init(params)."
            )
        if part.type_name in _WHOLE_RUN and not part.tensors.isdisjoint(_trained(sources)):
            raise ValueError(
                f"saved holds nothing for {name}, which sizes its steps by the whole run, and "
                "would start that anew around moments that go on. If you want that, pass "
                f"origins={ {below('state', part.path): None} }. Otherwise use tx.init(params)."
            )


def _unknown(path: str, tensors: Collection[str]) -> str:
    return (
        f"params has no such leaf as {path!r}; its nearest paths are {nearest(path, tensors)}. "
        "If it has been renamed, say so in origins."
    )


def _trained(sources: Sources) -> set[str]:
    return {tensor for each in sources.values() for old in each for tensor in old.tensors}


def _is_optimizer(part: Part) -> bool:
    is_listed = part.type_name.startswith(("cbopt.", "optax."))
    has_moments = part.tensors and (is_listed or part.fields.keys() & {"mu", "nu"})
    return part.type_name == meanings.NOISE or bool(has_moments and not _is_extra(part))


def _is_extra(part: Part) -> bool:
    return part.is_method or part.type_name in _EXTRAS


def _lives_on(saved: Part, name: str, heirs: Sequence[Handover], ledger: Ledger) -> bool:
    """Whether the field has no place, but the release or the rule gives it another form."""
    if any(meanings.earlier_layout(saved, x.new) and name not in x.new.names for x in heirs):
        return True
    # Of AMSGrad's maxima only optax's are corrected for bias, by a decay that is not saved.
    starts_again = name == "nu_max" and all(
        name in x.new.fields and meanings.meaning(saved, name) != meanings.meaning(x.new, name)
        for x in heirs
    )
    if starts_again:
        ledger.outdated.append(below(saved.path, name))
    return starts_again


def _overruled(saved: Part, name: str, heirs: Sequence[Handover]) -> list[str]:
    """The saved constants for which the new transformation states other values."""
    scheduled = children(children(saved.node).get("hyperparams_states") or {})
    return [
        entry.path
        for rest, entry in saved.fields[name].items()
        if rest not in scheduled and entry.tensor is None
        for place in (x.new.fields.get(name, {}).get(rest) for x in heirs)
        if place and arrays.are_equal(entry.array, place.array) is False
    ]
