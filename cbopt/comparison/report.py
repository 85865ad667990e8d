"""A comparison in words: a table for each score, and what a reader needs to judge it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cbopt.comparison import verdicts
from cbopt.comparison.seeds import mean_and_error
from cbopt.comparison.tables import escaped, markdown

if TYPE_CHECKING:
    from cbopt.comparison.result import Comparison

_DIGITS = 4


def paragraphs(result: "Comparison", baseline: str) -> Iterator[str]:
    """In Markdown."""
    for own in result.scores.values() or [result]:
        yield markdown(_rows(own, baseline))
        yield " ".join(_on_score(own))
    yield " ".join(_on_method(result))
    yield from _on_faults(result)
    if len(result.summary) > 1:
        yield f"Best: {escaped(result.best)}." if result.best else "No candidate stands out."


def _heading(measure: str) -> str:
    return measure.replace("_", " ")


def _rows(result: "Comparison", baseline: str) -> list[list[str]]:
    measures = result.measures
    rows = [[escaped(result.score), *map(_heading, measures)]]
    for name in result.summary:
        rows.append([escaped(name), *(_mean(result, x, name) for x in measures)])
    for name in (name for name in result.summary if name != baseline):
        label = f"{escaped(name)} − {escaped(baseline)}"
        rows.append([label, *(_difference(result, x, name, baseline) for x in measures)])
    return rows


def _mean(result: "Comparison", measure: str, name: str) -> str:
    values = result.summary[name][measure]
    if result.diverged[name] or not np.isfinite(values).all():
        return "diverged" if result.diverged[name] else "not finite"
    decimals = _decimals(verdicts.scale(result, measure, name), _DIGITS)
    return _number(values, decimals, "", not verdicts.is_one_run(result, name))


def _difference(result: "Comparison", measure: str, name: str, baseline: str) -> str:
    own, other = result.summary[name][measure], result.summary[baseline][measure]
    if not np.isfinite([own, other]).all():
        return "-"
    verdict = verdicts.verdict(result, measure, name, baseline)
    if verdict in (verdicts.Verdict.SAME, verdicts.Verdict.NEGLIGIBLE):
        return verdict.value
    decimals = _decimals(verdicts.scale(result, measure, name), _DIGITS)
    if verdict is not verdicts.Verdict.NOISE:  # A difference that counts never prints as zero.
        decimals = max(decimals, _decimals(abs((own - other).mean()), 2))
    has_error = verdict is not verdicts.Verdict.UNTESTED
    return f"{_number(own - other, decimals, '+', has_error)} {verdict.value}".rstrip()


def _decimals(size: float, digits: int) -> int:
    return digits - 1 - (math.floor(math.log10(size)) if size else 0)


def _number(values: np.ndarray, decimals: int, sign: str, has_error: bool) -> str:
    form = f"z.{max(decimals, 0)}f" if -3 <= decimals <= 7 else "z.3g"
    mean, error = map(float, mean_and_error(values))
    return f"{mean:{sign}{form}}" + f" ± {error:{form}}" * has_error


def _on_score(result: "Comparison") -> Iterator[str]:
    score = escaped(result.score)
    if result.higher_is_better is None:
        yield f"Is a higher {score} better? Say so with `higher_is_better=`, to get a verdict."
        return
    yield f"A {'higher' if result.higher_is_better else 'lower'} {score} is better."
    for measure, name in result.winners.items():
        if name:
            yield f'In "{_heading(measure)}", {escaped(name)} beats all others.'


def _on_method(result: "Comparison") -> Iterator[str]:
    late = f", with labels that came {result.delay} late" * bool(result.delay)
    yield f"The stream had {result.steps[-1]} batches{late}."
    scores = result.scores.values() or [result]
    names = [name for name, steps in result.diverged.items() if not steps]
    alike = [name for name in names if all(verdicts.is_one_run(x, name) for x in scores)]
    if len(result.seeds) == 1:
        yield "One seed cannot tell a difference from noise."
    elif alike and alike == names:
        yield (
            "All seeds gave the same run, which cannot tell a difference from noise. Let `init` "
            "use its key, or give the stream as a function of the seed."
        )
    else:
        yield (
            f"Figures are means ± standard errors of {len(result.seeds)} seeds. Differences are "
            'paired by seed, and "noise" marks one that is within the noise, by a t-test at 5%.'
        )
        if alike:
            yield f"All seeds gave the same run for {', '.join(map(escaped, alike))}."
    if "forgetting" in result.measures and not result.ends:
        yield "For backward transfer, say when each set's data end, with `ends=`."


def _on_faults(result: "Comparison") -> Iterator[str]:
    last = result.steps[-1] - result.delay
    if late := [escaped(name) for name, end in result.ends.items() if end > last]:
        yield f"ends= is past what was learnt for {', '.join(late)}, which do not count as old."
    for name, steps in result.diverged.items():
        if steps:
            when = ", ".join(f"seed {seed} by step {step}" for seed, step in steps.items())
            yield f"Diverged, with {escaped(name)}: {when}."
        elif most := max(x.unscored[name].max() for x in result.scores.values() or [result]):
            yield (
                f"With {escaped(name)}, up to {most} of a run's online scores were not finite, and "
                "are left out."
            )
