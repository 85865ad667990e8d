"""The comparison as Markdown tables and as a picture."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.comparison.contenders import (
    CONTENDERS,
    LIFELONG,
    OURS,
    PLAIN,
    TOLD_OF_TASKS,
    WITHOUT_UNITS,
)
from benchmarks.comparison.tuning import Outcome
from cbopt.comparison.seeds import mean_and_error
from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import score


class Column:
    """All methods on one problem."""

    def __init__(self, loaded: Loaded, outcomes: Mapping[str, Outcome]) -> None:
        self.name, self.metric = loaded.settings["problem"], loaded.problem.metric
        self.sign = 1 if loaded.problem.higher_is_better else -1
        self.outcomes = outcomes
        self.scores = {method: score(outcome.metric) for method, outcome in outcomes.items()}
        self.heading = self.name + " ↓" * (self.sign < 0)
        self.digits = 2 if abs(self.scores[PLAIN].mean()) < 2 else 0 if self.name == "ppo" else 1

    def merit(self, method: str) -> float:
        mean = self.sign * self.scores[method].mean()
        return -math.inf if np.isnan(mean) else mean

    def best(self, among: Iterable[str]) -> str:
        return max(among, key=self.merit)

    def rank(self, method: str) -> float:
        """Ties share their ranks. `plastic` does not compete with itself."""
        skipped = OURS if method == WITHOUT_UNITS else WITHOUT_UNITS
        others = [self.merit(m) for m in self.scores if m not in (method, skipped)]
        own = self.merit(method)
        return 1 + sum((other > own) + (other == own) / 2 for other in others)

    def text(self, values: np.ndarray, sign: str = "") -> str:
        mean, error = mean_and_error(values)
        if not np.isfinite(mean):
            return "diverged"
        return f"{mean:{sign}.{self.digits}f} ± {error:.{self.digits}f}"

    def share(self, method: str, rival: str) -> str:
        """Of the gap from the plain optimizer to `rival`, if that is over two standard errors."""
        gap, error = mean_and_error(self.sign * (self.scores[rival] - self.scores[PLAIN]))
        if not gap > 2 * error:
            return ""
        return f"{(self.merit(method) - self.merit(PLAIN)) / gap:.0%}"


def mean_ranks(columns: Sequence[Column]) -> dict[str, float]:
    ranks = {m: float(np.mean([column.rank(m) for column in columns])) for m in CONTENDERS}
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def tables(columns: Sequence[Column], harm: Sequence[list[str]]) -> str:
    parts = {"Scores": _scores, "Aims": _aims, "Decline": _decline, "Settings": _settings}
    found = {name: list(rows(columns)) for name, rows in parts.items() if columns} | {"Harm": harm}
    return "\n\n".join(f"### {name}\n\n{_markdown(x)}" for name, x in found.items() if len(x) > 1)


def _markdown(rows: Iterable[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * (header.count("|") - 1) + "|", *body])


def _scores(columns: Sequence[Column]) -> Iterator[list[str]]:
    yield ["Method", "Mean rank", *(column.heading for column in columns)]
    for method, rank in mean_ranks(columns).items():
        cells = [column.text(column.scores[method]).replace(" ", "") for column in columns]
        marks = ["**" * (column.best(CONTENDERS) == method) for column in columns]
        yield [
            method,
            f"{rank:.1f}",
            *(m + c + m for m, c in zip(marks, cells, strict=True)),
        ]


def _aims(columns: Sequence[Column]) -> Iterator[list[str]]:
    rivals = [method for method in CONTENDERS if method not in (OURS, WITHOUT_UNITS, LIFELONG)]
    untold = [method for method in rivals if method not in TOLD_OF_TASKS]
    yield ["Problem", "Over plain", "Best rival", "Share", "Best not told of tasks", "Share"]
    for column in columns:
        row = [column.heading, column.text(column.scores[OURS] - column.scores[PLAIN], "+")]
        for rival in map(column.best, (rivals, untold)):
            row += [rival, column.share(OURS, rival)]
        yield row


def _decline(columns: Sequence[Column]) -> Iterator[list[str]]:
    yield ["Problem", "Plain, first tenth", "Plain, last tenth"]
    for column in columns:
        metric = column.outcomes[PLAIN].metric
        span = max(1, metric.shape[1] // 10)
        parts = metric[:, :span], metric[:, -span:]
        yield [column.heading, *(column.text(part.mean(1)) for part in parts)]


def _settings(columns: Sequence[Column]) -> Iterator[list[str]]:
    yield ["Method", "Setting (* at the end of its grid)", *(column.name for column in columns)]
    for method, contender in CONTENDERS.items():
        if contender.knob is not None:
            chosen = [column.outcomes[method] for column in columns]
            yield [
                method,
                contender.knob,
                *(f"{o.value:g}{'*' * (not o.is_enclosed)}" for o in chosen),
            ]


def plot(path: Path, columns: Sequence[Column]) -> None:
    """A panel for each problem, with a bar for each method that starts at the plain optimizer."""
    order, rows = list(mean_ranks(columns)), math.ceil(len(columns) / 5)
    figure = Figure(figsize=(14, 4 * rows + 0.5), layout="constrained")
    panels = figure.subplots(rows, min(5, len(columns)), sharey=True, squeeze=False).ravel()
    colours = {OURS: "#d1495b", WITHOUT_UNITS: "#eba5ae", LIFELONG: "#2a9d8f"} | dict.fromkeys(
        TOLD_OF_TASKS, "#b9c6d2"
    )
    for axes, column in zip(panels, columns, strict=False):
        means, errors = mean_and_error(np.stack([column.scores[method] for method in order]))
        plain = column.scores[PLAIN].mean()
        shades = [colours.get(method, "#5b7c99") for method in order]
        axes.barh(range(len(order)), means - plain, left=plain, xerr=errors, color=shades)
        axes.axvline(plain, color="black", linewidth=0.8)
        # One ruinous result must not flatten the rest.
        gains = column.sign * (means - plain)
        reach = max(np.nanmax(gains + errors), 0.02 * abs(plain))
        low = max(np.nanmin(gains - errors), -2 * reach) - 0.05 * reach
        axes.set_xlim(plain + column.sign * low, plain + column.sign * 1.05 * reach)
        for row in np.flatnonzero(~(gains >= low)):
            label = "diverged" if np.isnan(means[row]) else f"{means[row]:.{column.digits}f}"
            axes.annotate(f"  {label}", (plain, row), va="center", fontsize=8)
        axes.set_title(column.name, fontsize=11)
        axes.set_xlabel(column.metric, fontsize=9)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    for axes in panels[len(columns) :]:
        axes.remove()
    panels[0].set_yticks(range(len(order)), [method.replace("`", "") for method in order])
    panels[0].set_ylim(len(order) - 0.4, -0.6)
    figure.suptitle(
        "lifelong and plastic with one setting each, against methods tuned for each problem"
    )
    figure.supxlabel(
        "Bars start at the plain optimizer, and right is better. Lines are standard errors. "
        "Pale grey methods are told when tasks end.",
        fontsize=10,
    )
    figure.savefig(path, dpi=100)
