"""The comparison as a table, as numbers in a file, and as a plot."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cbopt.comparison.plots import band, legend
from cbopt.comparison.seeds import mean_and_error
from cbopt.comparison.tables import markdown
from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import ACTIONS, LEARNT, MEASURES, by_measure

_MOST_POINTS = 75
# After the metric: each measure that is plotted where it applies, with its label and its factor.
_PANELS = {
    "held_out": ("held out, all tasks so far", 1),
    "dead_share": ("dead units (%)", 100),
    "effective_rank": ("effective rank, last layer", 1),
    "alarm_steps": ("plastic: steps with an alarm", 1),
    "total_pull": ("plastic: output layer's pull, in total", 1),
    "replacements": ("plastic: units replaced", 1),
    "rate": ("lifelong: rate", 1),
    "strong_rate": ("lifelong: rate, strongest inputs", 1),
    "decay": ("lifelong: weight decay", 1),
}


def table(loaded: Loaded, labels: Sequence[str], curves: np.ndarray) -> str:
    """A Markdown table of the whole run, and of the first and the last tenth of the tasks."""
    _, tasks, seeds, _ = curves.shape
    span, digits = max(1, tasks // 10), 3 if "loss" in loaded.problem.metric else 2

    def cell(values: np.ndarray, digits: int) -> str:
        mean, error = mean_and_error(values.mean(0))
        if not np.isfinite(mean):
            return "diverged"
        return f"{mean:.{digits}f}" + (f" ± {error:.{digits}f}" if seeds > 1 else "")

    kept = ["held out, all tasks"] * ("held_out" in by_measure(np.concatenate(list(curves))))
    ends = f"first {span} tasks", f"last {span} tasks"
    rows = [["method", "whole run", *ends, *kept, "dead units (%)", "rank"]]
    for label, curve in zip(labels, curves, strict=True):
        last = dict(zip(MEASURES, np.moveaxis(curve[-span:], -1, 0), strict=True))
        row = [label, *(cell(x[..., 0], digits) for x in (curve, curve[:span], curve[-span:]))]
        row += [cell(last["held_out"], digits) for _ in kept]
        rows.append([*row, cell(100 * last["dead_share"], 1), cell(last["effective_rank"], 1)])
    return f"{loaded.title}: {loaded.problem.metric}, {_spread(seeds)}\n\n{markdown(rows)}"


def write_numbers(
    path: Path, settings: Mapping[str, Any], labels: Sequence[str], curves: np.ndarray
) -> None:
    """JSON: the settings, and for each method and measure a list over tasks for each seed."""
    methods = {
        label: {  # JSON has no NaN
            name: np.where(np.isfinite(x), x.astype(object), None).tolist()  # type: ignore[call-overload]
            for name, x in by_measure(curve).items()
        }
        for label, curve in zip(labels, curves, strict=True)
    }
    path.write_text(json.dumps({"settings": settings, "methods": methods}))


def plot(path: Path, loaded: Loaded, labels: Sequence[str], curves: np.ndarray) -> None:
    _, tasks, seeds, _ = curves.shape
    bins = np.array_split(np.arange(tasks), math.ceil(tasks / math.ceil(tasks / _MOST_POINTS)))
    x = [tasks_in_bin[-1] + 1 for tasks_in_bin in bins]
    each = [by_measure(curve) for curve in curves]
    panels = {"metric": (loaded.problem.metric, 1)}
    panels |= {name: panel for name, panel in _PANELS.items() if any(name in x for x in each)}
    groups = MEASURES[: -len(ACTIONS + LEARNT)], LEARNT, ACTIONS
    rows = [row for group in groups if (row := [name for name in panels if name in group])]
    legend_rows = math.ceil(len(labels) / 2)
    height = 0.6 + 2.7 * len(rows) + 0.22 * legend_rows
    figure = Figure(figsize=(10, height), layout="constrained")
    across = math.lcm(*map(len, rows))
    mosaic: Any = [np.repeat(row, across // len(row)).tolist() for row in rows]
    named = figure.subplot_mosaic(mosaic)
    for measure, (name, scale) in panels.items():
        axes = named[measure]
        for index, (label, own) in enumerate(zip(labels, each, strict=True)):
            if measure not in own:
                continue
            binned = np.stack([own[measure][:, tasks_in_bin].mean(1) for tasks_in_bin in bins])
            band(axes, x, scale * binned, index).set_label(label)
        if measure in ACTIONS:
            axes.set_ylim(0, max(1, axes.get_ylim()[1]))
        axes.set(xlabel="task", ylabel=name, yscale="log" if measure in LEARNT else "linear")
    legend(figure, *named["metric"].get_legend_handles_labels(), columns=2)
    figure.suptitle(f"{loaded.title}: {_spread(seeds)}")
    figure.savefig(path, dpi=110)


def _spread(seeds: int) -> str:
    return f"mean ± standard error of {seeds} seeds" if seeds > 1 else "one seed"
