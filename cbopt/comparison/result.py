"""`Comparison`: what `compare` found, as plain data, as a table and as a plot."""

import dataclasses
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cbopt.comparison.measures import keeping
from cbopt.comparison.seeds import is_noise, mean_and_error
from cbopt.comparison.tables import escaped, markdown
from cbopt.comparison.training import COLUMNS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = {
    "online": "online",
    "held_out": "held out",
    "forgetting": "forgetting",
    "backward_transfer": "backward transfer",
    "worst_case": "worst case",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. Each dict is by name, and each array has the seeds first.

    Attributes:
        seeds: the seeds.
        steps: the steps at which the held-out sets were scored, from 0.
        online: the mean score between each two of these, on batches not yet trained on.
        held_out: for each set, its score at each of these.
        summary: `"online"`, over all steps; and as means over the sets, the final `"held_out"`,
            `"forgetting"`, `"backward_transfer"` and `"worst_case"`.
        diverged: for each seed that diverged, the step by which it had. Its numbers are then NaN.
        unscored: the steps whose online score was not finite, and is left out.
        higher_is_better: whether that holds for the score.
        ends: as given to `compare`.
    """

    seeds: tuple[int, ...]
    steps: np.ndarray
    online: dict[str, np.ndarray]
    held_out: dict[str, dict[str, np.ndarray]]
    summary: dict[str, dict[str, np.ndarray]]
    diverged: dict[str, dict[int, int]]
    unscored: dict[str, np.ndarray]
    higher_is_better: bool
    ends: dict[str, int]

    def table(self) -> str:
        """In Markdown: the means, and each one's paired difference from the first."""
        return "\n\n".join([markdown(self._rows()), *self._notes()])

    def plot(self) -> "Figure":
        """A matplotlib figure of the online score and of each held-out set's, over time."""
        from cbopt.comparison.plots import plot

        return plot(self)

    def to_dict(self) -> dict[str, Any]:
        """All attributes as dicts, lists and numbers, fit for JSON. NaN becomes `None`."""
        return _plain(vars(self))

    def __repr__(self) -> str:
        return "\n\n".join(
            [markdown(self._rows()), *(textwrap.fill(x, 100) for x in self._notes())]
        )

    def _repr_markdown_(self) -> str:
        return self.table()

    def _measures(self) -> list[str]:
        """Without `ends`, backward transfer would only repeat the forgetting."""
        return [
            m for m in next(iter(self.summary.values())) if self.ends or m != "backward_transfer"
        ]

    def _rows(self) -> list[list[str]]:
        (base, *others), measures = self.summary, self._measures()
        rows = [["", *(_HEADINGS[measure] for measure in measures)]]
        for name in self.summary:
            rows.append([escaped(name), *(self._cell(m, name) for m in measures)])
        for name in others:
            label = f"{escaped(name)} − {escaped(base)}"
            rows.append([label, *(self._cell(m, name, base) for m in measures)])
        return rows

    def _cell(self, measure: str, name: str, base: str | None = None) -> str:
        if self.diverged[name] or (base and self.diverged[base]):
            return "diverged" if base is None else "-"
        values = self.summary[name][measure] - (self.summary[base][measure] if base else 0)
        if not np.isfinite(values).all():
            return "not finite"
        scale = np.abs(self.summary[name]["online" if measure == "online" else "held_out"]).mean()
        digits = 3 - math.floor(math.log10(scale)) if 0 < scale < math.inf else 3
        form = f".{digits}f" if 0 <= digits <= 7 else ".3g"
        mean, error = mean_and_error(values)
        text = format(mean, f"+{form}" if base else form)
        if len(values) == 1:
            return text
        text = f"{text} ± {error:{form}}"
        if base is None:
            return text
        if is_noise(values):
            return f"{text} {'noise' if values.any() else 'same'}"
        wants_more = {"forgetting": False, "backward_transfer": True}.get(
            measure, self.higher_is_better
        )
        return f"{text} {'better' if (mean > 0) == wants_more else 'worse'}"

    def _notes(self) -> list[str]:
        direction = "higher" if self.higher_is_better else "lower"
        spread = (
            f"Means ± standard errors of {len(self.seeds)} seeds. Differences are paired by seed, "
            'and "noise" marks one that is within the noise, by a t-test at 5%.'
            if len(self.seeds) > 1
            else "One seed cannot tell a difference from noise."
        )
        notes = [f"After {self.steps[-1]} steps; a {direction} score is better. {spread}"]
        if "forgetting" in self._measures() and not self.ends:
            notes.append("For backward transfer, say when each set's data end, with `ends=`.")
        if late := [escaped(name) for name, end in self.ends.items() if end > self.steps[-1]]:
            notes.append(
                f"ends= is past the stream for {', '.join(late)}, which do not count as old."
            )
        for name, steps in self.diverged.items():
            if steps:
                when = ", ".join(f"seed {seed} by step {step}" for seed, step in steps.items())
                notes.append(f"Diverged, with {escaped(name)}: {when}.")
            elif most := self.unscored[name].max():
                notes.append(
                    f"With {escaped(name)}, up to {most} of a run's online scores were not finite, "
                    "and are left out."
                )
        return notes


def gathered(
    curves: Mapping[str, np.ndarray],
    seeds: tuple[int, ...],
    sets: Sequence[str],
    ends: Mapping[str, int],
    higher_is_better: bool,
) -> Comparison:
    """From the runner's measures."""
    online, held_out, summary, diverged, unscored = {}, {}, {}, {}, {}
    for name, curve in curves.items():
        means, scored, step, evaluated, has_diverged = curve.T[: len(COLUMNS)]
        marks = np.flatnonzero(evaluated[0])
        steps, totals = step[0, marks].astype(int), means * scored
        held_out[name] = dict(zip(sets, curve.T[len(COLUMNS) :, :, marks], strict=True))
        with np.errstate(invalid="ignore"):
            sums, counts = (np.add.reduceat(x, marks[:-1] + 1, 1) for x in (totals, scored))
            online[name], summary[name] = sums / counts, {"online": sums.sum(1) / counts.sum(1)}
            if sets:
                summary[name] |= keeping(steps, held_out[name], ends, 1 if higher_is_better else -1)
        each = zip(seeds, has_diverged, strict=True)
        diverged[name] = {seed: int(step[0, x.argmax()]) for seed, x in each if x.any()}
        unscored[name] = steps[-1] - scored.sum(1).astype(int)
    return Comparison(
        seeds, steps, online, held_out, summary, diverged, unscored, higher_is_better, dict(ends)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
