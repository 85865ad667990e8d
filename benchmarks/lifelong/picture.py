"""The README's picture: `lifelong`'s loss on each real stream, over the best rival's."""

from matplotlib.figure import Figure

from cbopt.comparison.seeds import mean_and_error

COLOURS = "#1f6f8b", "#e08e45"
LABELS = "labels come at once", "labels come 21 batches late"


def draw(path, ratios):
    """`ratios` has, for each stream, the seeds' ratios with prompt and with late labels."""
    names = sorted(ratios, key=lambda name: ratios[name][0].mean())
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for row, name in enumerate(names):
        for kind, own in enumerate(ratios[name]):
            mean, error = mean_and_error(100 * (own - 1))
            place = row + 0.38 * (kind - 0.5)
            axes.barh(place, mean, 0.36, xerr=error, color=COLOURS[kind], label=LABELS[kind])
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles, loc="lower left", frameon=False)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_formatter("{x:+.0f}%")
    axes.set_xlabel("online loss, against the best rival for that stream (left is better)")
    axes.set_title("lifelong, untuned, against AdamW, SGD and Muon, tuned in hindsight")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
