"""What a paired difference is worth, and which candidate wins."""

import enum
from typing import TYPE_CHECKING

import numpy as np

from cbopt.comparison.seeds import is_noise

if TYPE_CHECKING:
    from cbopt.comparison.result import Comparison

# Of the score. Rounding alone gives differences this small, and the same in every seed.
_NEGLIGIBLE = 1e-5
_DECIDING = ("online", "held_out")


class Verdict(enum.StrEnum):
    """As the table words it."""

    SAME = "same"
    NEGLIGIBLE = "negligible"
    UNTESTED = ""
    NOISE = "noise"
    INCOMPLETE = "incomplete"
    BETTER = "better"
    WORSE = "worse"
    HIGHER = "higher"
    LOWER = "lower"


def is_one_run(result: "Comparison", name: str) -> bool:
    """Whether every seed gave the same numbers, so that they are no sample."""
    curves = result.online[name], *result.held_out[name].values()
    return all(np.array_equal(own, x[0], equal_nan=True) for x in curves for own in x)


def scale(result: "Comparison", measure: str, name: str) -> float:
    """The size of the scores that a measure is made of."""
    return float(
        np.abs(result.summary[name]["online" if measure == "online" else "held_out"]).mean()
    )


def verdict(result: "Comparison", measure: str, name: str, baseline: str) -> Verdict:
    """On `name` against `baseline`, both of which have finite numbers."""
    differences = result.summary[name][measure] - result.summary[baseline][measure]
    if not differences.any():
        return Verdict.SAME
    if np.abs(differences).max() <= _NEGLIGIBLE * scale(result, measure, name):
        return Verdict.NEGLIGIBLE
    if is_one_run(result, name) and is_one_run(result, baseline):
        return Verdict.UNTESTED
    if is_noise(differences):
        return Verdict.NOISE
    is_higher = differences.mean() > 0
    if result.higher_is_better is None:
        return Verdict.HIGHER if is_higher else Verdict.LOWER
    known = {"forgetting": False, "backward_transfer": True}
    wants_more = known.get(measure, result.higher_is_better)
    ahead, behind = (name, baseline) if is_higher == wants_more else (baseline, name)
    # To fail on the hard batches, which are then left out, is not to be better.
    if measure == "online" and (result.unscored[ahead] > result.unscored[behind]).any():
        return Verdict.INCOMPLETE
    return Verdict.BETTER if ahead == name else Verdict.WORSE


def winner(result: "Comparison", measure: str) -> str | None:
    """The candidate that beats every other in this measure."""
    for name in result.summary:
        others = [other for other in result.summary if other != name]
        if others and all(_beats(result, measure, name, other) for other in others):
            return name
    return None


def best(result: "Comparison") -> str | None:
    """The candidate that wins online or held out in some score, and is beaten in none of those."""
    scores = [x for x in result.scores.values() or [result] if x.higher_is_better is not None]
    contests = [(x, measure) for x in scores for measure in _DECIDING if measure in x.measures]
    for name in filter(None, (winner(*contest) for contest in contests)):
        if not any(_beats(*x, other, name) for x in contests for other in result.summary):
            return name
    return None


def _beats(result: "Comparison", measure: str, name: str, other: str) -> bool:
    is_sound, has_rival = (np.isfinite(result.summary[x][measure]).all() for x in (name, other))
    if not (is_sound and has_rival):
        return bool(is_sound)
    return verdict(result, measure, name, other) is Verdict.BETTER
