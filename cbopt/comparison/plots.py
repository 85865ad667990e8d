"""The plot of a comparison."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbopt.comparison.seeds import mean_and_error

if TYPE_CHECKING:
    from cbopt.comparison.result import Comparison

_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^vDPX"
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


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
        text.set(text=name, **_AS_TEXT)


class _Panel(NamedTuple):
    """Each candidate's seeds × steps, and the step by which a held-out set's data had ended."""

    title: str
    score: str
    steps: np.ndarray
    curves: dict[str, np.ndarray]
    end: int | None = None


def plot(result: "Comparison", baseline: str) -> Figure:
    panels = [x for own in result.scores.values() or [result] for x in _panels(own)]
    names = list(result.online)
    each = 2 if len(names) > 1 else 1
    across = 1 if len(panels) * each < 8 else 4 // each
    rows, columns = math.ceil(len(panels) / across), across * each
    keys = min(len(names), max(columns, 3))
    size = max(3.8 * columns, 9), 2.7 * rows + 0.7 + 0.22 * math.ceil(len(names) / keys)
    figure = pyplot.figure(figsize=size, layout="constrained")
    for index, panel in enumerate(panels):
        lines = _draw(figure.add_subplot(rows, columns, each * index + 1), panel)
        if each == 2:
            with np.errstate(invalid="ignore"):
                curves = {name: x - panel.curves[baseline] for name, x in panel.curves.items()}
            title, label = f"{panel.title}, minus {baseline}", f"difference in {panel.score}"
            axes = figure.add_subplot(rows, columns, 2 * index + 2)
            _draw(axes, panel._replace(title=title, score=label, curves=curves))
            _magnify(axes, curves.values())
    labels = [f"{name} (diverged)" if result.diverged[name] else name for name in names]
    legend(figure, lines, labels, keys)
    count = len(result.seeds)
    spread = f"Means ± standard errors of {count} seeds" if count > 1 else "One seed"
    late = f"; labels come {result.delay} batches late" * bool(result.delay)
    figure.suptitle(spread + late, fontsize="medium")
    pyplot.close(figure)  # A notebook shows the figure that is returned, and would show it twice.
    return figure


def _panels(result: "Comparison") -> Iterator[_Panel]:
    direction = {True: "\n(higher is better)", False: "\n(lower is better)", None: ""}
    score, steps = result.score + direction[result.higher_is_better], result.steps
    yield _Panel("online", score, steps[1:], result.online)
    so_far = {name: _mean_so_far(x, result.sizes[name]) for name, x in result.online.items()}
    yield _Panel("online: mean so far", score, steps[1:], so_far)
    if len(sets := next(iter(result.held_out.values()))) > 1:
        means = {name: np.mean(list(own.values()), 0) for name, own in result.held_out.items()}
        yield _Panel("held out: mean of all sets", score, steps, means)
    for x in sets:
        end = result.ends[x] + result.delay if x in result.ends else None
        curves = {name: own[x] for name, own in result.held_out.items()}
        yield _Panel(f"held out: {x}", score, steps, curves, end)


@np.errstate(invalid="ignore")
def _mean_so_far(means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    totals = np.where(sizes > 0, means * sizes, 0).cumsum(1)
    return np.where(np.isfinite(means), totals / sizes.cumsum(1), np.nan)


def _draw(axes: Axes, panel: _Panel) -> list[Any]:
    lines = [band(axes, panel.steps, x.T, i) for i, x in enumerate(panel.curves.values())]
    gap = max(len(panel.steps) // 6, 1)
    # Dashes, and hollow marks at other steps, let one curve show through another.
    for index, line in enumerate(lines):
        marks = index * gap // len(lines), gap
        line.set_linestyle(_STYLES[index % len(_STYLES)])
        line.set(marker=_MARKERS[index % len(_MARKERS)], markevery=marks, mfc="none", ms=5)
    axes.set_title(panel.title, fontsize="medium", **_AS_TEXT)
    axes.set_xlabel("batches seen")
    axes.set_ylabel(panel.score, **_AS_TEXT)
    if panel.end is not None:
        axes.axvline(panel.end, c="grey", ls=":", lw=1)
    return lines


def _magnify(axes: Axes, differences: Iterable[np.ndarray]) -> None:
    """If one candidate is far off, the axis is linear only as far as the nearest one goes."""
    with np.errstate(invalid="ignore"):
        means = [np.abs(x.mean(0)) for x in differences]
    sizes = [x[np.isfinite(x) & (x > 0)] for x in means]
    usual = [np.quantile(x, 0.9) for x in sizes if x.size]
    if usual and (largest := max(x.max(initial=0) for x in sizes)) > 10 * min(usual):
        edge = 10.0 ** math.ceil(math.log10(max(min(usual), largest / 1e4)))
        axes.set_yscale("symlog", linthresh=edge, linscale=1.5)
        axes.yaxis.set_major_formatter("{x:g}")
