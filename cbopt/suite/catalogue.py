"""The problems by name, with the settings that they are run at."""

import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from cbopt.comparison.checkpoints import checksum
from cbopt.comparison.errors import InputError
from cbopt.suite import images, language, languages, ordinary, regression, streams, vision
from cbopt.suite.dqn import DQN
from cbopt.suite.ppo import PPO
from cbopt.suite.problem import Problem
from cbopt.suite.training import MEASURES, OPTIMIZERS


class Entry(NamedTuple):
    """A problem as a user names it. With `side`, images are reduced to that many grey pixels.

    `methods` are what the demo compares, unless it is given others.
    """

    title: str
    make: Callable[..., Problem]
    data: Literal["images", "text", "languages", "table", "speeches"] | None
    defaults: Mapping[str, Any]
    side: int | None = None
    methods: tuple[str, ...] = ("backprop", "plastic", "lifelong")


def _defaults(
    tasks: int, examples: int, batch_size: int = 16, width: int = 32, **others: Any
) -> dict[str, Any]:
    sizes = {"tasks": tasks, "examples": examples, "batch_size": batch_size, "width": width}
    optimizer = {"optimizer": "adam", "learning_rate": 0.01, "weight_decay": 0.0}
    return {"seeds": 3, **sizes, **optimizer} | others


def _everyday(title: str, make: Callable[..., Problem], tasks: int) -> Entry:
    defaults = _defaults(tasks, 16_000, 32, 64, learning_rate=0.001)
    return Entry(title, make, "images", defaults, ordinary.SIDE)


def _table(title: str, examples: int, batch_size: int, **tuned: float) -> Entry:
    methods = f"adamw:b1={tuned.pop('b1')}", "lifelong"
    defaults = _defaults(50, examples, batch_size, 64, seeds=5, delay=0, scaling="start", **tuned)
    return Entry(title, streams.Table, "table", defaults, methods=methods)


def _rejax_ppo(examples: int, batch_size: int, width: int) -> Problem:
    try:
        from cbopt.suite.rejax_ppo import RejaxPPO
    except ModuleNotFoundError as error:
        raise InputError(f"long-ppo needs rejax: pip install 'cbopt[rl]' ({error})") from error
    return RejaxPPO(examples, batch_size, width)


_SLOW_BITS = {"seeds": 30, "optimizer": "sgd", "flip": "one", "target": "code"}
# The two problems of Dohare et al., at a size that is too slow for tuning every method.
PAPER = {
    "regression": Entry(
        "Slowly-changing regression",
        regression.SlowBits,
        None,
        _defaults(100, 10_000, 1, 5, **_SLOW_BITS),
        methods=("backprop", "continual_backprop"),
    ),
    "permuted": Entry(
        "Permuted images",
        vision.PermutedOnce,
        "images",
        _defaults(50, 10_000, 16, 100, learning_rate=0.001),
        methods=("backprop", "continual_backprop"),
    ),
}
# Plasticity is lost within seconds, since the networks are small and the rates high.
CHANGING = {
    "permuted-small": Entry("Permuted pixels", vision.Permuted, "images", _defaults(60, 4800), 8),
    "random-labels": Entry(
        "Random labels", vision.RandomLabels, "images", _defaults(20, 16_000), 8
    ),
    "shuffled-classes": Entry(
        "Shuffled classes", vision.ShuffledClasses, "images", _defaults(40, 3200), 8
    ),
    "regression-tanh": Entry(
        "Slowly-changing regression, tanh",
        functools.partial(regression.SlowBits, activation=jnp.tanh),
        None,
        _defaults(50, 4000, 1, 5, **_SLOW_BITS, learning_rate=0.02),
    ),
    "drifting-scale": Entry(
        "Targets that drift in scale", regression.DriftingScale, None, _defaults(40, 8000)
    ),
    "warm-start": Entry(
        "Warm start", vision.WarmStart, "images", _defaults(6, 48_000, learning_rate=0.003), 8
    ),
    "ppo": Entry("PPO on a shifting CartPole", PPO, None, _defaults(10, 32_000, 32, seeds=8)),
    "dqn": Entry("Q-learning on a scrambled Catch", DQN, None, _defaults(12, 400)),
    "permuted-vocabulary": Entry(
        "Permuted vocabulary", language.PermutedVocabulary, "text", _defaults(30, 2400, 8, 16)
    ),
}
CONTROLS = {
    "steady-images": Entry(
        "Steady images", vision.Steady, "images", _defaults(20, 16_000, learning_rate=0.003), 8
    ),
    "steady-text": Entry(
        "Steady text", language.SteadyText, "text", _defaults(10, 4000, 8, 16, learning_rate=0.003)
    ),
    "related-tasks": Entry(
        "Related tasks",
        vision.Related,
        "images",
        _defaults(100, 1600, optimizer="sgd", learning_rate=0.05),
        8,
    ),
}
# Work at ordinary rates, on which a cure must do no harm.
ORDINARY = {
    "seasons": _everyday("Seasons that return", ordinary.Seasons, 40),
    "new-classes": _everyday("New classes, with replay", ordinary.NewClasses, 5),
    "text-in-order": Entry(
        "Text in file order",
        language.TextInOrder,
        "text",
        _defaults(20, 2400, 8, 16, learning_rate=0.003),
    ),
    "bursts": _everyday("Bursts of corrupt batches", ordinary.Bursts, 12),
    "late-bursts": _everyday("Corrupt bursts under a cosine decay", ordinary.LateBursts, 12),
    "heavy-tails": _everyday("Heavy-tailed batches", ordinary.HeavyTails, 12),
    "long-regression": Entry(
        "A long, steady regression",
        regression.SteadyRegression,
        None,
        _defaults(40, 80_000, learning_rate=0.001),
    ),
}
# Real sizes. The rate and the decay are the plain optimizer's best in benchmarks/long_runs.py.
LONG = {
    "long-images": Entry(
        "Online permuted images",
        vision.LongPermuted,
        "images",
        _defaults(100, 5000, 1, 300, seeds=2, learning_rate=1e-4, weight_decay=0.05),
    ),
    "long-languages": Entry(
        "A cycle of languages",
        languages.LanguageCycle,
        "languages",
        _defaults(20, 2000, 4, 128, seeds=2, learning_rate=1e-3, weight_decay=0.1),
    ),
    "long-ppo": Entry(
        "rejax's PPO on a shifting CartPole",
        _rejax_ppo,
        None,
        _defaults(30, 40_000, 100, 64, seeds=12, learning_rate=2e-3, weight_decay=0.0),
    ),
}
# Real data in time order. AdamW's rate, decay and momentum are its best in benchmarks/lifelong.
STREAMS = {
    "bikes": _table("Bicycles hired in Washington", 1560, 8, learning_rate=3e-3, b1=0),
    "beijing_pm25": _table("Air pollution in Beijing", 824, 8, learning_rate=3e-3, b1=0),
    "metro_traffic": _table("Traffic on a motorway", 800, 8, learning_rate=9e-3, b1=0),
    "road_occupancy": _table("Freeways around San Francisco", 344, 8, learning_rate=9e-3, b1=0),
    "load_forecast": _table(
        "The next hour's electricity load", 520, 8, learning_rate=9e-4, weight_decay=0.1, b1=0.9
    ),
    "wind_power": _table(
        "The next hour's wind power", 160, 8, learning_rate=3e-3, weight_decay=0.1, b1=0
    ),
    "solar_power": _table(
        "Solar power in Australia", 160, 8, learning_rate=9e-3, weight_decay=0.1, b1=0
    ),
    "retail_next_item": _table(
        "The next item in an order", 1920, 16, learning_rate=3e-3, weight_decay=0.1, b1=0
    ),
    "flights_delay": _table(
        "Late flights from New York", 1920, 16, learning_rate=3e-3, weight_decay=0.1, b1=0
    ),
    "sotu": Entry(
        "State of the Union addresses, in date order",
        streams.Speeches,
        "speeches",
        _defaults(20, 1200, 4, 64, learning_rate=3e-3),
        methods=("adamw:b1=0", "lifelong"),
    ),
}
SUITE = CHANGING | CONTROLS | ORDINARY
ENTRIES = PAPER | SUITE | LONG | STREAMS
CHOICES = {"optimizer": tuple(OPTIMIZERS), "flip": ("one", "all"), "target": ("code", "paper")}
CHOICES["scaling"] = streams.SCALINGS


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A problem with its data, and all the settings that decide its results."""

    title: str
    problem: Problem
    data: Any
    settings: dict[str, Any]

    @property
    def seeds(self) -> range:
        first = self.settings["first_seed"]
        return range(first, first + self.settings["seeds"])


def load(
    name: str, data: Path | None, given: Mapping[str, Any], spell: Callable[[str], str] = str
) -> Loaded:
    """`given` overrides the defaults. In errors, `spell` names an option as the user writes it."""
    if name not in ENTRIES:
        raise InputError(f"there is no problem {name!r}; choose from {', '.join(ENTRIES)}")
    entry = ENTRIES[name]
    settings = {"problem": name, "first_seed": 0, **entry.defaults}
    for option, value in given.items():
        _check(name, option, value, spell(option))
    settings |= given
    if name not in ("ppo", "dqn") and settings["examples"] % settings["batch_size"]:
        raise InputError(
            f"{spell('examples')} ({settings['examples']}) must be a multiple of "
            f"{spell('batch_size')} ({settings['batch_size']})"
        )
    own = {k: x for k, x in settings.items() if k in inspect.signature(entry.make).parameters}
    arrays: Any = None
    if entry.data is None and data is not None:
        raise InputError(f"{name} makes its own data; did you mean `cbopt demo permuted`?")
    if entry.data == "text":
        arrays = language.load(data)
        settings["data_checksum"] = zlib.crc32(arrays.tobytes())
    elif entry.data == "languages":
        if data is None:
            raise InputError(
                f"{name} needs {spell('data')}, a folder with a .txt file for each language; in a "
                "clone, `make build/languages` makes one from Debian's fortunes"
            )
        arrays = languages.load(data)
        settings["data_checksum"] = zlib.crc32(arrays.tokens.tobytes())
    elif name in STREAMS:
        arrays = _stream(name, data, settings, spell)
        settings["data_checksum"] = checksum(arrays)
        if entry.data == "table":
            classes = None if arrays.y.dtype.kind == "f" else int(arrays.y.max()) + 1
            own |= {"columns": arrays.x.shape[1], "classes": classes}
    elif entry.data is not None:
        if data is None:
            raise InputError(
                f"{name} needs {spell('data')}, a folder of MNIST-format files or a .npz file; "
                "Debian's dataset-fashion-mnist installs one at /usr/share/datasets/fashion-mnist"
            )
        arrays = x, y = images.load(data, side=entry.side)
        if entry.side is None and len(x) < settings["examples"]:
            raise InputError(
                f"{data}: {len(x)} images are too few for a task; lower {spell('examples')}"
            )
        settings["data_checksum"] = zlib.crc32(y.tobytes(), zlib.crc32(x.tobytes()))
        own |= {"pixels": x.shape[1], "classes": int(y.max()) + 1}
    loaded = Loaded(entry.title, entry.make(**own), jax.device_put(arrays), settings)
    needed, memory = _least_bytes(loaded), psutil.virtual_memory().total
    if needed > memory:
        sizes = ", ".join(map(spell, ("seeds", "tasks", "examples", "width")))
        raise InputError(
            f"this run needs at least {needed / 1e9:.3g} GB of memory, and the machine has "
            f"{memory / 1e9:.3g}; lower one of {sizes}"
        )
    return loaded


def _stream(name: str, folder: Path | None, settings: Any, spell: Callable[[str], str]) -> Any:
    is_table = STREAMS[name].data == "table"
    file = folder and folder.expanduser() / f"{name}.{'npz' if is_table else 'txt'}"
    if not file or not file.is_file():
        raise InputError(
            f"{name} needs {spell('data')}, a folder with the real streams"
            f"{f', and there is no {file}' if file else ''}; in a clone, `make streams` writes "
            "them to build/streams"
        )
    if not is_table:
        return streams.load_text(file)
    size, delay = settings["batch_size"], settings["delay"]
    rows = streams.load_table(file, settings["scaling"], size, delay)
    if (needed := settings["tasks"] * settings["examples"] + delay * size) > len(rows.x):
        sizes = ", ".join(map(spell, ("tasks", "examples", "delay")))
        raise InputError(f"{file}: it has {len(rows.x)} rows, not {needed}; lower one of {sizes}")
    return rows


def _least_bytes(loaded: Loaded) -> int:
    """A bound from below. The system would kill a larger run without a word."""
    problem, key = loaded.problem, jax.eval_shape(jax.random.key, 0)
    params = jax.eval_shape(problem.network.init, key)
    task = jax.eval_shape(problem.task, loaded.data, key, 0)
    # The weights before and after a task, and their gradients.
    numbers = sum(leaf.size for leaf in jax.tree.leaves([params] * 3 + [task]))
    return 4 * len(loaded.seeds) * (numbers + len(MEASURES) * loaded.settings["tasks"])


def _check(problem: str, option: str, value: Any, spelt: str) -> None:
    least = 0 if option in ("first_seed", "delay") else 1
    if option not in ("first_seed", *ENTRIES[problem].defaults):
        raise InputError(f"{spelt} does not apply to {problem}; leave it out")
    if option in CHOICES:
        if value not in CHOICES[option]:
            raise InputError(f"{spelt} must be one of {', '.join(CHOICES[option])}; got {value!r}")
    elif option in ("learning_rate", "weight_decay"):
        return  # The optimizer checks them.
    elif not (isinstance(value, int) and least <= value <= 10**9):
        raise InputError(f"{spelt} must be from {least} to 10^9; got {value!r}")
