"""`Comparison`: what `compare` found, as plain data."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cbopt.comparison import records, report, verdicts
from cbopt.comparison.measures import keeping
from cbopt.comparison.stretches import Schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. Each dict is by name, and each array has the seeds first.

    Attributes:
        seeds: the seeds.
        steps: the steps at which the held-out sets were scored, from 0.
        score: the name of the score that these numbers are of. Of several, it is the first.
        online: the mean score between each two of those steps, on examples not yet trained on.
        sizes: the number of those examples.
        held_out: for each set, its score at each of the steps.
        summary: `"online"`, over all steps; and as means over the sets, the final `"held_out"`.
            If the score's direction is known, also `"forgetting"`, `"backward_transfer"` and
            `"worst_case"`.
        diverged: for each seed that diverged, the step by which it had. Its numbers are then NaN.
        unscored: the steps whose online score was not finite, and is left out.
        higher_is_better: whether that holds for the score, or `None` if it is not known.
        ends: as given to `compare`.
        delay: as given to `compare`.
        scores: if `score` was a dict, a `Comparison` for each of its names.
    """

    seeds: tuple[int, ...]
    steps: np.ndarray
    score: str
    online: dict[str, np.ndarray]
    sizes: dict[str, np.ndarray]
    held_out: dict[str, dict[str, np.ndarray]]
    summary: dict[str, dict[str, np.ndarray]]
    diverged: dict[str, dict[int, int]]
    unscored: dict[str, np.ndarray]
    higher_is_better: bool | None
    ends: dict[str, int]
    delay: int
    scores: dict[str, "Comparison"] = dataclasses.field(default_factory=dict)

    @property
    def measures(self) -> list[str]:
        """The table's columns. Without `ends`, backward transfer would only repeat forgetting."""
        return [
            x for x in next(iter(self.summary.values())) if self.ends or x != "backward_transfer"
        ]

    @property
    def winners(self) -> dict[str, str | None]:
        """For each measure, the candidate that beats every other by paired seeds, or `None`."""
        return {measure: verdicts.winner(self, measure) for measure in self.measures}

    @property
    def best(self) -> str | None:
        """The winner, or `None` if no candidate stands out.

        It beats every other candidate online or on the held-out sets, in at least one score, and
        none beats it in any of those.
        """
        return verdicts.best(self)

    def table(self, baseline: str | None = None) -> str:
        """In Markdown: the means, each one's paired difference from the baseline, and the verdict.

        The default baseline is the first candidate that did not diverge.
        """
        return "\n\n".join(report.paragraphs(self, self._baseline(baseline)))

    def plot(self, baseline: str | None = None) -> "Figure":
        """A matplotlib figure of the scores over time, and their differences from the baseline."""
        from cbopt.comparison.plots import plot

        return plot(self, self._baseline(baseline))

    def to_dict(self) -> dict[str, Any]:
        """All attributes as dicts, lists and numbers, fit for JSON. NaN becomes `None`."""
        return _plain(vars(self) | {"winners": self.winners, "best": self.best})

    def __repr__(self) -> str:
        parts = report.paragraphs(self, self._baseline(None))
        return "\n\n".join(x if x.startswith("| ") else textwrap.fill(x, 100) for x in parts)

    def _repr_markdown_(self) -> str:
        return self.table()

    def _baseline(self, given: str | None) -> str:
        if given is None:
            return min(self.summary, key=lambda name: bool(self.diverged[name]))
        if given not in self.summary:
            raise ValueError(f"baseline must be one of {list(self.summary)}; got {given!r}.")
        return given


def gathered(
    curves: Mapping[str, np.ndarray],
    seeds: tuple[int, ...],
    sets: Sequence[str],
    ends: Mapping[str, int],
    schedule: Schedule,
    directions: Mapping[str, bool | None],
) -> dict[str, Comparison]:
    """For each score, from each candidate's rows by stretch and seed."""
    found = {name: records.read(x.swapaxes(0, 1), len(directions)) for name, x in curves.items()}
    ends_at = next(iter(found.values())).step[0]
    # A saved run may also have been scored where its shorter stream ended.
    steps = np.unique([step for step in ends_at if schedule.is_due(step)] + [ends_at[-1]])
    marks = np.searchsorted(ends_at, steps, side="right") - 1
    learnt = {name: end + schedule.delay for name, end in ends.items()}
    diverged = {name: _divergences(seeds, own) for name, own in found.items()}

    def by_period(x: np.ndarray) -> np.ndarray:
        return np.add.reduceat(x, marks[:-1] + 1, 1)

    @np.errstate(invalid="ignore")
    def comparison(index: int, score: str, higher: bool | None) -> Comparison:
        online, sizes, held_out, summary, unscored = {}, {}, {}, {}, {}
        for name, own in found.items():
            totals, sizes[name] = by_period(own.total[..., index]), by_period(own.size[..., index])
            online[name] = totals / sizes[name]
            summary[name] = {"online": totals.sum(1) / sizes[name].sum(1)}
            unscored[name] = own.unscored[..., index].sum(1).astype(int)
            held_out[name] = {s: own.held_out[i][:, marks, index] for i, s in enumerate(sets)}
            if sets:
                summary[name] |= keeping(steps, held_out[name], learnt, higher)
        measured = online, sizes, held_out, summary, diverged, unscored
        return Comparison(seeds, steps, score, *measured, higher, dict(ends), schedule.delay)

    return {x: comparison(index, x, directions[x]) for index, x in enumerate(directions)}


def _divergences(seeds: Sequence[int], record: records.Record) -> dict[int, int]:
    each = zip(seeds, record.step, record.has_diverged, strict=True)
    return {seed: int(steps[flags.argmax()]) for seed, steps, flags in each if flags.any()}


def _plain(value: Any) -> Any:
    if isinstance(value, Comparison):
        return value.to_dict()
    if isinstance(value, dict):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
