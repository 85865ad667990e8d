"""Learning against keeping: a point for each method, and a panel for each stream."""

import numpy as np
from matplotlib.figure import Figure

from cbopt.comparison.seeds import mean_and_error

_MARKERS = "osD^v"


def plot(path, panels):
    """`panels` has, by title and method, each seed's online and final held-out accuracy."""
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for index, (name, own) in enumerate(points.items()):
            (x, y), (dx, dy) = mean_and_error(np.array([own["online"], own["held_out"]]))
            style = {
                "color": f"C{(index - 1) % 10}",
                "marker": _MARKERS[(index - 1) // 10],
                "ms": 7,
            }
            if not index:
                style = {"color": "black", "marker": "*", "ms": 14, "zorder": 3}
                axes.axvline(x, c="grey", ls=":", lw=1)
                axes.axhline(y, c="grey", ls=":", lw=1)
            axes.errorbar(x, y, dy, dx, ls="", elinewidth=0.7, label=name, **style)
        axes.set(title=title, xlabel="learning: online accuracy (%)")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("keeping: final accuracy on all tasks (%)")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    figure.savefig(path, dpi=100)
