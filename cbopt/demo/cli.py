"""The command line: `cbopt demo`."""

import argparse
import contextlib
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import cbopt
from cbopt.demo import DemoError, images, methods, results
from cbopt.demo.checkpoints import open_checkpoints
from cbopt.demo.comparison import compare
from cbopt.demo.problems import Permuted, Problem, Regression
from cbopt.demo.training import Trainer

_SHARED = {"methods": ["backprop", "continual_backprop"], "first_seed": 0, "examples": 10_000}
# Each problem's settings, with their defaults. An option that is not here is refused.
DEFAULTS: dict[str, dict[str, Any]] = {
    "regression": _SHARED
    | {"seeds": 30, "tasks": 100, "batch_size": 1, "width": 5, "optimizer": "sgd"}
    | {"learning_rate": 0.01, "flip": "one", "target": "code"},
    "permuted": _SHARED
    | {"seeds": 3, "tasks": 50, "batch_size": 16, "width": 100, "optimizer": "adam"}
    | {"learning_rate": 0.001},
}


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        _run(**options)
    except (DemoError, OSError) as error:
        print(f"cbopt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " The same command resumes." if options["checkpoint"] else ""
        print(f"\ncbopt: interrupted.{hint}", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cbopt", description=cbopt.__doc__)
    demo = parser.add_subparsers(required=True, metavar="demo").add_parser(
        "demo",
        help="watch a network lose its plasticity, and cure it",
        description="Trains a network on a stream of tasks with each method, prints a table, and "
        "writes the numbers and a plot. Where two defaults stand, the first is regression's.",
    )
    demo.add_argument("problem", nargs="?", choices=list(DEFAULTS), default="regression")
    demo.add_argument(
        "--data", type=Path, help="permuted: a folder of MNIST-format files, or a Keras-style .npz"
    )
    demo.add_argument("--out", type=Path, default=Path("cbopt-results"), help="(%(default)s)")
    demo.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume")

    def setting(name: str, text: str, **kwargs: Any) -> None:
        values = [d[name] for d in DEFAULTS.values() if name in d]
        shown = dict.fromkeys(" ".join(v) if isinstance(v, list) else str(v) for v in values)
        flag = "--" + name.replace("_", "-")
        demo.add_argument(flag, help=f"{text} ({', '.join(shown)})", **kwargs)

    names = ", ".join(methods.NAMES)
    setting("methods", f"each NAME or NAME:option=value,... from {names}", nargs="+", metavar="M")
    for name, text in {
        "seeds": "number of runs",
        "first_seed": "seed of the first run",
        "tasks": "number of tasks",
        "examples": "examples in a task",
        "batch_size": "examples in a step",
        "width": "units in a hidden layer",
    }.items():
        setting(name, text, type=int, metavar="N")
    setting("optimizer", "the inner optimizer", choices=list(methods.OPTIMIZERS))
    setting("learning_rate", "its step size", type=float, metavar="LR")
    setting("flip", "regression: slow bits that change between tasks", choices=["one", "all"])
    setting("target", "regression: whose thresholds to use", choices=["code", "paper"])
    return parser


def _run(problem: str, data: Path | None, out: Path, checkpoint: Path | None, **given: Any) -> None:
    settings = _settings(problem, {name: x for name, x in given.items() if x is not None})
    stream, arrays = _load(settings, data)
    seeds = range(settings["first_seed"], settings["first_seed"] + settings["seeds"])
    trainers = []
    for label in settings["methods"]:
        method = methods.parse(label, settings["optimizer"], settings["learning_rate"])
        trainers.append(Trainer(stream, method, seeds, settings["batch_size"]))
        try:
            jax.eval_shape(trainers[-1].start)
        except ValueError as error:
            raise DemoError(f"{label}: {error}") from error
    out = out.expanduser()
    numbers, picture = out / f"{problem}.json", out / f"{problem}.png"
    with (
        open_checkpoints(checkpoint, settings) if checkpoint else contextlib.nullcontext() as saves
    ):
        out.mkdir(parents=True, exist_ok=True)  # before the work, so that a bad path fails early
        print(f"CPU kernels: {'on' if cbopt.cpu_kernels() else 'off'}", file=sys.stderr)
        curves = compare(trainers, jax.device_put(arrays), settings["tasks"], saves)
    print(f"\n{results.table(stream, settings['methods'], curves)}\n")
    results.write_numbers(numbers, settings, settings["methods"], curves)
    results.plot(picture, stream, settings["methods"], curves)
    print(f"Wrote {numbers} and {picture}")


def _settings(problem: str, given: dict[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        flag, least = "--" + name.replace("_", "-"), 0 if name == "first_seed" else 1
        if name not in DEFAULTS[problem]:
            raise DemoError(f"{flag} does not apply to {problem}; leave it out")
        if isinstance(value, int) and not least <= value <= 10**9:
            raise DemoError(f"{flag} must be from {least} to 10^9; got {value}")
    settings = {"problem": problem} | DEFAULTS[problem] | given
    if settings["examples"] % settings["batch_size"]:
        raise DemoError(
            f"--examples ({settings['examples']}) must be a multiple of --batch-size "
            f"({settings['batch_size']})"
        )
    if len(set(settings["methods"])) < len(settings["methods"]):
        raise DemoError("--methods names one method twice")
    return settings


def _load(settings: dict[str, Any], data: Path | None) -> tuple[Problem, Any]:
    """The problem and its data. Adds the data's checksum to `settings`, for checkpoints."""
    examples, width = settings["examples"], settings["width"]
    if settings["problem"] == "regression":
        if data is not None:
            raise DemoError("regression makes its own data; did you mean `cbopt demo permuted`?")
        return Regression(examples, width, settings["flip"], settings["target"]), None
    if data is None:
        raise DemoError(
            "permuted needs --data, a folder of MNIST-format files or a .npz file; Debian's "
            "dataset-fashion-mnist installs one at /usr/share/datasets/fashion-mnist"
        )
    x, y = images.load(data)
    if len(x) < examples:
        raise DemoError(f"{data}: {len(x)} images are too few for a task; lower --examples")
    settings["data_checksum"] = zlib.crc32(y.tobytes(), zlib.crc32(x.tobytes()))
    return Permuted(examples, width, x.shape[1], int(y.max()) + 1), (x, y)
