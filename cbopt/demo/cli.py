"""The command line: `cbopt demo`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import cbopt
from cbopt.comparison.checkpoints import open_checkpoints
from cbopt.comparison.errors import InputError
from cbopt.demo import methods, results
from cbopt.suite import catalogue
from cbopt.suite.training import train

_CHECKPOINT_FORMAT = 1  # It changes with the measures that a run keeps.


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        _run(**options)
    except (InputError, OSError) as error:
        print(f"cbopt: {error}", file=sys.stderr)
        return 2
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print("cbopt: out of memory; lower --seeds, --examples or --width", file=sys.stderr)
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
        help="compare optimizers and cures on a stream that changes",
        description="Trains a network on a stream of tasks with each method, prints a table, and\n"
        "writes the numbers and a plot.",
        epilog=_problems(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    demo.add_argument(
        "problem",
        nargs="?",
        choices=list(catalogue.ENTRIES),
        default="regression",
        metavar="PROBLEM",
        help="one of those below (%(default)s)",
    )
    demo.add_argument(
        "--data",
        type=Path,
        help="images: a folder of MNIST-format files, or a Keras-style .npz; text: a file, in "
        "place of Python's own help topics; languages: a folder with a .txt file for each; table "
        "and speeches: the folder that `make streams` writes",
    )
    demo.add_argument("--out", type=Path, default=Path("cbopt-results"), help="(%(default)s)")
    demo.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume")

    def setting(name: str, text: str, **kwargs: Any) -> None:
        demo.add_argument(_flag(name), help=text, choices=catalogue.CHOICES.get(name), **kwargs)

    setting(
        "methods",
        f"each NAME or NAME:option=value,... from {', '.join(methods.NAMES)}. NAME+lifelong "
        "puts a cure around lifelong. By default real streams get tuned adamw and lifelong, "
        "regression and permuted get backprop and continual_backprop, and the rest get backprop, "
        "plastic and lifelong",
        nargs="+",
        metavar="M",
    )
    for name, text in {
        "seeds": "number of runs",
        "first_seed": "seed of the first run",
        "tasks": "number of tasks",
        "examples": "examples in a task",
        "batch_size": "examples in a step",
        "width": "units in a hidden layer",
        "delay": "tables: how many batches late the labels come (0)",
    }.items():
        setting(name, text, type=int, metavar="N")
    setting("optimizer", "the inner optimizer")
    setting("learning_rate", "its step size", type=float, metavar="LR")
    setting("weight_decay", "its decay, decoupled in Adam", type=float, metavar="WD")
    setting("flip", "regression: slow bits that change between tasks (one)")
    setting("target", "regression: whose thresholds to use (code)")
    setting("scaling", "tables: scale inputs by the stream's start, by running means, or not")
    return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _problems() -> str:
    shown: tuple[str, ...]
    shown = ("seeds", "tasks", "examples", "batch_size", "width", "optimizer", "learning_rate")
    shown += ("weight_decay",)
    rows = [["problems:", *shown[:3], "batch", "width", "optimizer", "rate", "decay", "data"]]
    for name, entry in catalogue.ENTRIES.items():
        data = entry.data or ""
        rows.append([f"  {name}", *(str(entry.defaults[option]) for option in shown), data])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(" ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _check_writable(*files: Path) -> None:
    """Before the work, so that a bad path fails early."""
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(file)
        file.open("a").close()
        if is_new:
            file.unlink()


def _run(problem: str, data: Path | None, out: Path, checkpoint: Path | None, **given: Any) -> None:
    labels = given.pop("methods") or list(catalogue.ENTRIES[problem].methods)
    if len(set(labels)) < len(labels):
        raise InputError("--methods names one method twice")
    loaded = catalogue.load(problem, data, {k: x for k, x in given.items() if x is not None}, _flag)
    settings: dict[str, Any] = {"problem": problem, "methods": labels, **loaded.settings}
    trainers = {}
    for label in labels:
        inner = (settings[name] for name in ("optimizer", "learning_rate", "weight_decay"))
        method = methods.parse(label, *inner, delay=settings.get("delay", 0))  # type: ignore[misc]
        trainers[label] = method.trainer(loaded.problem, loaded.seeds)
        try:
            trainers[label].check(loaded.data)
        except ValueError as error:
            raise InputError(f"{label}: {error}") from error
    out = out.expanduser()
    numbers, picture = out / f"{problem}.json", out / f"{problem}.png"
    saved = settings | {"format": _CHECKPOINT_FORMAT}
    with open_checkpoints(checkpoint, saved) if checkpoint else contextlib.nullcontext() as saves:
        _check_writable(numbers, picture)
        print(f"CPU kernels: {'on' if cbopt.cpu_kernels() else 'off'}", file=sys.stderr)
        curves = train(trainers, loaded.data, settings["tasks"], True, saves)
    print(f"\n{results.table(loaded, labels, curves)}\n")
    results.write_numbers(numbers, settings, labels, curves)
    results.plot(picture, loaded, labels, curves)
    print(f"Wrote {numbers} and {picture}")
