"""`run`: one problem of the suite, with a transformation of your own."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from cbopt.plasticity.nesting import checked_inner
from cbopt.suite import catalogue
from cbopt.suite.problem import Problem
from cbopt.suite.training import OPTIMIZERS, Trainer, by_measure, score, train
from cbopt.units.declare import Units

PROBLEMS = tuple(catalogue.SUITE)


def run(
    problem: str,
    method: Callable[
        [optax.GradientTransformation, Mapping[str, Units], jax.Array], optax.GradientTransformation
    ]
    | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, np.ndarray]:
    """Trains a network on a problem's tasks, for several seeds.

    Args:
        problem: one of `cbopt.suite.PROBLEMS`, or any other that `cbopt demo --help` lists.
        method: a function from the problem's optimizer, its network's units and a random key to
            the transformation to train with. It may ignore any of them. If the transformation
            takes extra arguments, it gets `activations=`. The default is the optimizer alone.
        data: for images, a folder of MNIST-format files or a Keras-style `.npz`. For text, a file;
            the default is Python's own help topics. For a real stream, the folder that
            `make streams` writes.
        **settings: those of `cbopt demo`: `seeds`, `first_seed`, `tasks`, `examples`,
            `batch_size`, `width`, `optimizer`, `learning_rate`, `weight_decay`, `flip`,
            `target`, `delay` and `scaling`.

    Returns:
        Arrays of seeds × tasks for `"metric"`, `"dead_share"`, `"effective_rank"` and
        `"weight_magnitude"`; and `"score"`, each seed's mean metric over the second half of the
        tasks. Where one network could do all tasks so far, `"held_out"` is the metric on unseen
        data from them all. With `plastic`, `"alarm_steps"`, `"total_pull"` and `"replacements"`
        say what it has done so far. With `lifelong`, `"rate"`, `"strong_rate"` and `"decay"` say
        what it has learnt. Errors and losses should be low, and all else high.

    Examples:
        >>> import cbopt.suite
        >>> def decayed(inner, units, key):
        ...     return cbopt.l2_init(inner, strength=1e-3)
        >>> result = cbopt.suite.run("regression", decayed, seeds=2, tasks=3, examples=10)
        >>> result["metric"].shape, result["score"].shape
        ((2, 3), (2,))
    """
    if not (method is None or callable(method)):
        raise ValueError(
            "method must be a function that builds the transformation, such as "
            f"lambda inner, units, key: optax.adam(1e-3); got a {type(method).__name__}."
        )
    loaded = catalogue.load(problem, None if data is None else Path(data), settings)
    chosen = loaded.settings

    def build(problem: Problem, key: jax.Array) -> optax.GradientTransformation:
        rate = problem.schedule(chosen["learning_rate"])
        plain = OPTIMIZERS[chosen["optimizer"]](rate, weight_decay=chosen["weight_decay"])
        inner = problem.clipped(plain)
        tx = inner if method is None else method(inner, problem.network.units(), key)
        return checked_inner(tx)

    trainer = Trainer(loaded.problem, build, loaded.seeds)
    (curve,) = train({problem: trainer}, loaded.data, chosen["tasks"], sys.stderr.isatty())
    result = by_measure(curve)
    return result | {"score": score(result["metric"])}
