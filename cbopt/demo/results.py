"""The comparison as a table, as numbers in a file, and as a plot."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import MEASURES

_MOST_POINTS = 75


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the last axis, the seeds, and its standard error; zero for one seed."""
    seeds = values.shape[-1]
    with np.errstate(invalid="ignore", over="ignore"):  # a run may diverge
        return values.mean(-1), values.std(-1) / math.sqrt(max(seeds - 1, 1))


def table(loaded: Loaded, labels: Sequence[str], curves: np.ndarray) -> str:
    """A Markdown table of the first and the last tenth of the tasks."""
    _, tasks, seeds, _ = curves.shape
    span = max(1, tasks // 10)

    def cell(values: np.ndarray, digits: int) -> str:
        mean, error = mean_and_error(values.mean(0))
        if not np.isfinite(mean):
            return "diverged"
        return f"{mean:.{digits}f}" + (f" ± {error:.{digits}f}" if seeds > 1 else "")

    rows = [["method", f"first {span} tasks", f"last {span} tasks", "dead units (%)", "rank"]]
    for label, curve in zip(labels, curves, strict=True):
        metric, dead, rank, _ = np.moveaxis(curve, -1, 0)
        start, end = cell(metric[:span], 2), cell(metric[-span:], 2)
        rows.append([label, start, end, cell(100 * dead[-span:], 1), cell(rank[-span:], 1)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([f"{loaded.title}: {loaded.problem.metric}, {_spread(seeds)}", "", *lines])


def write_numbers(
    path: Path, settings: Mapping[str, Any], labels: Sequence[str], curves: np.ndarray
) -> None:
    """JSON: the settings, and for each method and measure a list over tasks for each seed."""
    numbers = curves.astype(object)
    numbers[~np.isfinite(curves)] = None  # JSON has no NaN
    methods = {
        label: dict(zip(MEASURES, curve.T.tolist(), strict=True))
        for label, curve in zip(labels, numbers, strict=True)
    }
    path.write_text(json.dumps({"settings": settings, "methods": methods}))


def plot(path: Path, loaded: Loaded, labels: Sequence[str], curves: np.ndarray) -> None:
    _, tasks, seeds, _ = curves.shape
    bins = np.array_split(np.arange(tasks), math.ceil(tasks / math.ceil(tasks / _MOST_POINTS)))
    x = [tasks_in_bin[-1] + 1 for tasks_in_bin in bins]
    legend_rows = math.ceil(len(labels) / 2)
    figure = Figure(figsize=(10, 3.3 + 0.22 * legend_rows), layout="constrained")
    panels = (
        (loaded.problem.metric, 1),
        ("dead units (%)", 100),
        ("effective rank, last layer", 1),
    )
    axes_row = figure.subplots(1, 3, squeeze=False, width_ratios=(3, 2, 2))[0]
    for measure, (axes, (name, scale)) in enumerate(zip(axes_row, panels, strict=True)):
        for label, curve in zip(labels, curves, strict=True):
            binned = np.stack([curve[tasks_in_bin, :, measure].mean(0) for tasks_in_bin in bins])
            mean, error = mean_and_error(scale * binned)
            (line,) = axes.plot(
                x, mean, label=label, linewidth=1.4, marker="o" if tasks < 5 else ""
            )
            axes.fill_between(
                x, mean - error, mean + error, color=line.get_color(), alpha=0.2, lw=0
            )
        axes.set(xlabel="task", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    handles = axes_row[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{loaded.title}: {_spread(seeds)}")
    figure.savefig(path, dpi=110)


def _spread(seeds: int) -> str:
    return f"mean ± standard error of {seeds} seeds" if seeds > 1 else "one seed"
