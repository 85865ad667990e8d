"""The plot of a comparison."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbopt.comparison.seeds import mean_and_error

if TYPE_CHECKING:
    from cbopt.comparison.result import Comparison

_STYLES = ("-", "--", ":", "-.")


def band(axes: Axes, x: Any, values: np.ndarray, index: int) -> Any:
    """The mean over the last axis as the `index`th line, with its standard error."""
    mean, error = mean_and_error(values)
    style, marker = _STYLES[index // 10 % len(_STYLES)], "o" if len(x) < 6 else ""
    (line,) = axes.plot(x, mean, color=f"C{index % 10}", linewidth=1.4, ls=style, marker=marker)
    axes.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.2, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return line


def legend(figure: Figure, lines: list[Any], names: list[str], columns: int) -> None:
    """Names stay text: matplotlib would read `$` as maths, and drop one that starts with `_`."""
    made = figure.legend(
        lines, ["-"] * len(lines), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, name in zip(made.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)


def plot(result: "Comparison") -> Figure:
    names, steps = list(result.online), result.steps
    panels: list[Any] = [("online", steps[1:], list(result.online.values()), None)]
    if len(sets := result.held_out[names[0]]) > 1:
        means = [np.mean(list(own.values()), 0) for own in result.held_out.values()]
        panels.append(("held out: mean of all sets", steps, means, None))
    for name in sets:
        curves = [own[name] for own in result.held_out.values()]
        panels.append((f"held out: {name}", steps, curves, result.ends.get(name)))
    rows = math.ceil(len(panels) / 4)
    columns = math.ceil(len(panels) / rows)
    size = max(3.3 * columns, 6.6), 2.5 * rows + 0.7 + 0.22 * math.ceil(len(names) / columns)
    figure = pyplot.figure(figsize=size, layout="constrained")
    for place, (title, x, curves, end) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, place + 1, xlabel="step")
        lines = [band(axes, x, curve.T, index) for index, curve in enumerate(curves)]
        axes.set_title(title, fontsize="medium", parse_math=False, usetex=False)
        if end is not None:
            axes.axvline(end, c="grey", ls=":", lw=1)
    labels = [f"{name} (diverged)" if result.diverged[name] else name for name in names]
    legend(figure, lines, labels, columns)
    count, direction = len(result.seeds), "higher" if result.higher_is_better else "lower"
    spread = f"mean ± standard error of {count} seeds" if count > 1 else "one seed"
    figure.suptitle(f"Score, {direction} is better: {spread}", fontsize="medium")
    pyplot.close(figure)  # A notebook shows the figure that is returned, and would show it twice.
    return figure
