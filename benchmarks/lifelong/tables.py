"""Each part yields a table's heading and rows. It gets a function that makes a `Study`."""

import dataclasses

import numpy as np

from benchmarks.lifelong import candidates, picture, problems
from benchmarks.lifelong.candidates import ADAMW, TUNED, UNTUNED, WITHOUT_MOMENTUM, lifelong
from benchmarks.lifelong.study import TUNING_SEED
from cbopt.comparison.seeds import mean_and_error
from cbopt.suite import catalogue

TABLES = [name for name, entry in catalogue.STREAMS.items() if entry.data == "table"]
DELAY = 21  # a week, in batches of eight hours


def _cell(values, digits=3):
    mean, error = mean_and_error(np.asarray(values))
    if not np.isfinite(mean):
        return "diverged"
    return f"{mean:.{digits}f}" + (f" ± {error:.{digits}f}" if len(values) > 1 else "")


def _digits(study):
    return 1 if study.loaded.problem.higher_is_better else 3


def _rivals(study, names):
    """The scores and the chosen numbers of each."""
    chosen = {n: study.tuned(n) if n in TUNED else (UNTUNED[n], {}) for n in names}
    return {n: (study.scores(build, **numbers), numbers) for n, (build, numbers) in chosen.items()}


def _best_adamw(study):
    rivals = _rivals(study, (ADAMW, WITHOUT_MOMENTUM))
    return min(rivals.values(), key=lambda rival: study.cost(rival[0]))


def _setting(numbers):
    return ", ".join(f"{name} {value:g}" for name, value in numbers.items())


def _against_all(study):
    """The cells of a row, and `lifelong`'s loss over the best rival's by seed."""
    rivals, delay = _rivals(study, [*TUNED, *UNTUNED]), study.loaded.settings.get("delay", 0)
    own, untold = (study.scores(lifelong, delay=x) for x in (delay, 0))
    best = min(rivals, key=lambda name: study.cost(rivals[name][0]))
    ratios = own / rivals[best][0]
    cells = [f"{scores.mean():.3f}" for scores, _ in rivals.values()]
    cells += [f"{own.mean():.3f}", _cell(ratios), _cell(untold / rivals[best][0]) if delay else ""]
    return [*cells, _setting(rivals[best][1])], ratios


_AGAINST_ALL = [
    *TUNED,
    *UNTUNED,
    "`lifelong`",
    "Over the best",
    "Without `delay=`",
    "The best's setting",
]


def real_tables(study):
    """Real tables: online loss over the whole stream"""
    yield ["Stream", "Last label", *_AGAINST_ALL]
    ratios = {0: [], DELAY: []}
    for name in TABLES:
        for delay, found in ratios.items():
            own = study(name, 5, delay=delay)
            cells, ratio = _against_all(own)
            found.append(ratio.mean())
            yield [name + ", late" * bool(delay), f"{problems.last_label(own.loaded):.3f}", *cells]
    for delay, found in ratios.items():
        mean = np.exp(np.log(found).mean())
        yield [
            f"Geometric mean, delay {delay}",
            *[""] * (len(_AGAINST_ALL) - 2),
            f"{mean:.3f}",
            "",
            "",
        ]


def raw_tables(study):
    """Unscaled columns, and what `standardizer` adds: online loss in the median stretch"""
    yield [
        "Stream",
        "AdamW, raw",
        "`lifelong`, raw",
        "AdamW, standardized",
        "`lifelong`, standardized",
    ]
    for name in TABLES:
        if name != "retail_next_item":  # Its inputs are all between 0 and 1.
            both = [study(name, 5, scaling=scaling) for scaling in ("none", "running")]
            # A mean would be that of the first steps, or of one wild row.
            both = [dataclasses.replace(own, average=np.median) for own in both]
            scores = [x for own in both for x in (_best_adamw(own)[0], own.scores(lifelong))]
            yield [name, *map(_cell, scores)]


def speeches(study):
    """`sotu`: online loss over the whole text"""
    yield _AGAINST_ALL
    yield _against_all(study("sotu", 2))[0]


def front_page(study):
    """The README's picture"""
    ratios = {n: [_against_all(study(n, 5, delay=x))[1] for x in (0, DELAY)] for n in TABLES}
    file = study(TABLES[0], 5).folder / "streams.png"
    picture.draw(file, ratios)
    yield ["File"]
    yield [file]


def _changed(study, change, *arguments):
    return dataclasses.replace(study, loaded=change(study.loaded, *arguments))


def _rare(study, batch_size):
    flights = study("flights_delay", 5, batch_size=batch_size, tasks=10, examples=2000 * batch_size)
    return _changed(flights, problems.with_rare_positives)


def ordinary(study):
    """Ordinary work: the second half of the run, or all of it for rare positives"""
    yield ["Problem", "Tuned AdamW", "`lifelong`", "AdamW's setting"]
    large = study("steady-images", 5, 0.5, batch_size=256, examples=25_600)
    studies = {
        "steady-images": study("steady-images", 5, 0.5),
        "steady-text": study("steady-text", 5, 0.5),
        "long-regression ↓": study("long-regression", 5, 0.5),
        "warm-start": study("warm-start", 5, 0.5),
        "heavy-tails": study("heavy-tails", 5, 0.5),
        "A CNN at batch 256": _changed(
            large, problems.as_problem, "cnn", problems.SteadyConvolutions
        ),
        "1% positives, batch 8 ↓": _rare(study, 8),
        "1% positives, batch 1 ↓": _rare(study, 1),
    }
    for name, own in studies.items():
        rival, numbers = _best_adamw(own)
        digits = 4 if "↓" in name else 1
        yield [name, _cell(rival, digits), _cell(own.scores(lifelong), digits), _setting(numbers)]


def keeping(study):
    """Accuracy over the second half, online and on held-out data from all tasks so far"""
    yield ["Problem", "Adam, online", "held out", "`lifelong`, online", "held out"]
    for name in ("seasons", "new-classes", "related-tasks"):
        own = study(name, 5)
        both = own.curves(candidates.adamw, rate=1e-3, decay=0.0, b1=0.9), own.curves(lifelong)
        halves = [x[:, k, x.shape[2] // 2 :].mean(1) for x in both for k in (0, 1)]
        yield [name, *(_cell(x, 1) for x in halves)]


def changing(study):
    """The problems that lose plasticity: the second half, on the seeds of `make compare`"""
    yield ["Problem", "`lifelong`", "With `continual_backprop` around it"]
    for name in catalogue.CHANGING:
        own = study(name, {"ppo": 8, "regression-tanh": 16}.get(name, 5), 0.5)
        builds = lifelong, candidates.with_continual_backprop
        yield [name, *(_cell(own.scores(build), 2) for build in builds)]


def parts(study):
    """Each part switched off in turn, on the tuning seed"""
    studies = {
        "bikes ↓": study("bikes", 1),
        "load_forecast ↓": study("load_forecast", 1),
        "raw flights ↓": study("flights_delay", 1, scaling="none"),
        "1% positives ↓": _rare(study, 1),
        "permuted-small": study("permuted-small", 1, 0.5),
        "random-labels": study("random-labels", 1, 0.5),
        "steady-images": study("steady-images", 1, 0.5),
    }
    yield ["", *studies]
    for build in (lifelong, *candidates.PARTS):
        cells = (_cell(x.scores(build, [TUNING_SEED]), _digits(x)) for x in studies.values())
        yield [build.__name__, *cells]


def _long(name, seeds, delays=(0,)):
    def part(study):
        yield ["`delay`", "Whole run", "First tenth", "Last tenth"]
        own = study(name, seeds)
        for delay in delays:
            # On the seeds of the plain optimizer's figures, which `make long` gives.
            curves = own.curves(lifelong, range(seeds), delay=delay)[:, 0]
            tenth = curves.shape[1] // 10
            stretches = curves, curves[:, :tenth], curves[:, -tenth:]
            yield [delay, *(_cell(x.mean(1), _digits(own)) for x in stretches)]

    part.__doc__ = f"`lifelong` on `{name}`"
    return part


def first_images(study):
    """The first two tasks of `long-images`, and what `standardizer` adds"""
    yield ["Optimizer", "As they are", "Standardized"]
    plain = study("long-images", 1, tasks=2)
    both = plain, _changed(plain, problems.as_problem, "scaled", problems.StandardizedImages)
    adamw = {"rate": 1e-4, "decay": 0.05, "b1": 0.9}  # as `make long` tunes it, unstandardized
    yield [ADAMW, *(_cell(own.scores(candidates.adamw, **adamw), 1) for own in both)]
    yield ["`lifelong`", *(_cell(own.scores(lifelong), 1) for own in both)]


PARTS = {
    "tables": real_tables,
    "raw": raw_tables,
    "sotu": speeches,
    "picture": front_page,
    "ordinary": ordinary,
    "keeping": keeping,
    "changing": changing,
    "parts": parts,
    "first-images": first_images,
    "long-images": _long("long-images", 1),
    "long-languages": _long("long-languages", 1),
    "long-ppo": _long("long-ppo", 12, (0, 9)),
}
