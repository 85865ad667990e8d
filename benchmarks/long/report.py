"""The long problems' tables and pictures."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from cbopt.comparison.plots import band, legend
from cbopt.comparison.seeds import mean_and_error

_POINTS = 10


def tables(study):
    loaded = study.loaded
    digits = study.plan.digits

    def cell(values, sign=""):
        mean, error = mean_and_error(values)
        return f"{mean:{sign}.{digits}f}" + f" ± {error:.{digits}f}" * (len(values) > 1)

    def spans(metric):
        tenths = _binned(metric, 10)
        return [cell(x) for x in (metric.mean(1), tenths[0], tenths[-1])]

    header = ["Rate, decay", "Whole run", "First tenth", "Last tenth"]
    rows = [[_named(x), *spans(found["metric"])] for x, found in study.tuning.items()]
    harness.table(f"{loaded.title}: the plain optimizer, on the tuning seeds", header, rows)

    rows = []
    for setting, own in study.results.items():
        plain = own["backprop"].measures
        for method, (found, _) in own.items():
            row = [_named(setting), f"`{method}`", *spans(found["metric"])]
            row.append(cell((found["metric"] - plain["metric"]).mean(1), "+"))
            if "held_out" in found:
                row.append(cell(found["held_out"].mean(1)))
                row.append(cell((found["held_out"] - plain["held_out"]).mean(1), "+"))
            rows.append([*row, f"{100 * found['dead_share'][:, -1].mean():.0f}"])
    kept = ["Kept", "Less plain"] * ("held_out" in plain)
    header = [header[0], "Method", *header[1:], "Less plain", *kept, "Dead, %"]
    harness.table(f"{loaded.title}: {loaded.problem.metric}", header, rows)


def plot(path, studies):
    """Every cure at the tuned setting."""
    figure = Figure(figsize=(3.4 * len(studies), 3.4), layout="constrained")
    colours, lines = {}, {}
    for axes, study in zip(
        figure.subplots(1, len(studies), squeeze=False)[0], studies, strict=True
    ):
        for method, run in study.results[study.best].items():
            name = "plain, tuned" if method == "backprop" else method
            lines[name] = _curve(axes, run, colours.setdefault(name, len(colours)))
        axes.set(xlabel="task", ylabel=study.loaded.problem.metric)
        axes.set_title(study.loaded.title, fontsize="medium")
    legend(figure, list(lines.values()), list(lines), columns=3)
    figure.savefig(path, dpi=110)


def front_page(path, study):
    """With and without `plastic`, at Adam's usual rate and at the tuned one."""
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    settings = {"at its usual rate": study.plan.untuned[0], "tuned for the whole run": study.best}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, setting) in zip(panels, settings.items(), strict=True):
        own = study.results[setting]
        lines = [_curve(axes, own[x], index) for index, x in enumerate(("backprop", "plastic"))]
        lines[1].set_linestyle("--")  # It may lie on the other.
        axes.set(xlabel="task", title=f"Adam {title}, {setting[0]:g}")
    panels[0].set_ylabel("accuracy on each new task (%)")
    legend(figure, lines, ["Adam", "cbopt.plastic(Adam)"], columns=2)
    figure.savefig(path, dpi=110)


def _named(setting):
    return "{:g}, {:g}".format(*setting)


def _binned(metric, bins):
    return np.stack([part.mean(1) for part in np.array_split(metric, bins, 1)])


def _curve(axes, run, colour):
    metric = run.measures["metric"]
    tasks = np.arange(1, metric.shape[1] + 1)[None]
    return band(axes, _binned(tasks, _POINTS)[:, 0], _binned(metric, _POINTS), colour)
