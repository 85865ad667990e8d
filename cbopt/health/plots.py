"""The plots of `Health.plot`."""

from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cbopt.health.verdicts import SIGNS

_SHARES = {"dormant": "dormant units", "dead": "dead units", "saturated": "saturated"}
_TITLES = _SHARES | {"rank": "effective rank", "weight_size": "weight size", "size": "output size"}
_MOST_NAMES = 12

Probe = Mapping[str, Mapping[str, object]]


def plot(series: Sequence[Probe], steps: Sequence[float] | None) -> Figure:
    """A panel for each measure. Layers are bars in a single probe, and lines in a series."""
    names, is_series = list(series[0]), len(series) > 1
    shown = np.unique(np.linspace(0, len(names) - 1, _MOST_NAMES).round().astype(int))
    few = len(names) <= 10
    colours = mpl.colormaps["tab10" if few else "viridis"].resampled(10 if few else len(names))
    figure, panels = pyplot.subplots(
        2, 3, figsize=(11, 5.6), layout="constrained", sharey=not is_series
    )
    lines = {}
    for axes, (key, title) in zip(panels.flat, _TITLES.items(), strict=True):
        for index, name in enumerate(names):
            if key not in series[0][name]:
                continue
            values = np.array([probe[name][key] for probe in series], float)
            if is_series:
                times = range(len(series)) if steps is None else steps
                (lines[index],) = axes.plot(times, values, color=colours(index), label=name)
            else:
                axes.barh(index, values[0], color=colours(index))
        axis, limit = (axes.yaxis, axes.set_ylim) if is_series else (axes.xaxis, axes.set_xlim)
        limit(*((-0.02 * is_series, 1.02) if key in _SHARES else (0, None)))
        if key in _SHARES:
            axis.set_major_formatter(PercentFormatter(1))
        if key in SIGNS:  # Beyond it, the verdict changes.
            (axes.axhline if is_series else axes.axvline)(SIGNS[key].limit, c="grey", ls=":", lw=1)
        axes.set_title(title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        if is_series:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if is_series:
        figure.supxlabel("probe" if steps is None else "step", fontsize="medium")
        figure.legend(handles=[lines[i] for i in shown], loc="outside right upper", frameon=False)
    else:
        panels[0, 0].set_yticks(shown, [names[index] for index in shown])
        panels[0, 0].invert_yaxis()
    pyplot.close(figure)  # A notebook shows the figure that is returned, and would show it twice.
    return figure
