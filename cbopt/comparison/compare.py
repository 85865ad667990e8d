"""`compare`: a paired trial of transformations on the user's own model and stream."""

import contextlib
import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import optax

from cbopt._core.paths import PyTree
from cbopt._core.validation import check_count, check_flag
from cbopt.units.declare import Units

if TYPE_CHECKING:
    from cbopt.comparison.result import Comparison

Contender: TypeAlias = (
    optax.GradientTransformation | Callable[[jax.Array], optax.GradientTransformation]
)


def compare(
    transformations: Mapping[str, Contender],
    *,
    init: Callable[[jax.Array], Any],
    loss: Callable[..., Any],
    stream: Any,
    held_out: Mapping[str, PyTree] | Callable[[int], Mapping[str, PyTree]] | None = None,
    ends: Mapping[str, int] | None = None,
    score: Callable[..., Any] | None = None,
    higher_is_better: bool | None = None,
    replay: Mapping[str, int] | None = None,
    replayed: Mapping[str, int] | None = None,
    units: Mapping[str, Units] | None = None,
    extra: Callable[[PyTree], Mapping[str, Any]] | None = None,
    seeds: int | Sequence[int] = 5,
    steps: int | None = None,
    every: int = 100,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> "Comparison":
    """Trains your model on your stream with each transformation, and says which did better.

    For one seed, all get the same first weights, batches and random keys, so their differences
    are paired. The stream is read once, a few batches at a time; all runs' models and states are
    in memory together.

    Args:
        transformations: by name, a transformation, or a function from a random key to one. The
            others are compared with the first.
        init: from a random key to the parameters, linen's variables, or an NNX or Equinox model.
            It runs under `jit`.
        loss: `loss(model, batch)` gives one number. If it has an argument named `key`, it gets a
            new one at each step. An NNX model keeps the changes to its state. For other models,
            return `(loss, state)` with the state nested as in the model, as linen's `mutable=`
            gives it.
        stream: any iterable of batches; or a tuple or dict of arrays, with the steps along their
            first axis; or a function from the seed to either. Without such a function, the errors
            cover the first weights and the keys, but not the order of the data.
        held_out: by name, a batch or a list of batches to score; or a function from the seed to
            such a dict.
        ends: for a held-out set, the step after which its data no longer come. Forgetting and
            backward transfer are then over the sets that end before the stream does. By default
            they are over all sets, and each counts as ended where it scored best.
        score: `score(model, batch)`, such as an accuracy. The default is the loss. NNX and Equinox
            models are scored in their evaluation mode.
        higher_is_better: by default true for a `score`, and false for the loss.
        replay: by name, the capacity of a `reservoir`, from which that transformation gets as many
            old examples again. The online score is taken on the new ones alone.
        replayed: by name, how many old examples join each batch instead. Use fewer for a model
            that learns an example by heart in a few steps, as pretrained ones do.
        units: if given, transformations get these units' `activations=`.
        extra: from a batch to more keywords for the transformations, such as `{"task": ...}`.
            They always get `value`, `grad` and `value_fn`, as line searches need.
        seeds: their number, or the seeds themselves.
        steps: how many batches to take. The default is all.
        every: the steps between scores on the held-out sets.
        checkpoint: a folder to save to every few seconds. The same call resumes, and reads the
            stream again up to where it was. Another stream, model or transformation is refused.
        progress: whether to show a progress bar.

    Returns:
        A result that prints as a table, with `plot()`, `table()` and `to_dict()`. By name, it has
        the curves `online` and `held_out` along `steps`, and a `summary` of each seed.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> result = cbopt.compare(
        ...     {"slow": optax.sgd(0.01), "fast": optax.sgd(0.25)},
        ...     init=lambda key: jax.random.normal(key, (2,)) / 10,
        ...     loss=lambda w, y: jnp.mean((w - y) ** 2),
        ...     stream=[jnp.ones(2)] * 20 + [-jnp.ones(2)] * 20,
        ...     held_out={"first": jnp.ones(2)},
        ...     ends={"first": 20},
        ...     progress=False,
        ... )
        >>> round(float(result.summary["fast"]["backward_transfer"].mean()), 1)
        -4.0
    """
    # These load orbax and tqdm, which `import cbopt` does not.
    from cbopt.comparison import checkpoints, models, result, runner, streams, training

    _check_names("transformations", transformations)
    if not transformations:
        raise ValueError(
            "transformations is empty. Give a dict such as {'adam': optax.adam(1e-3)}."
        )
    _check_functions(init=init, loss=loss)
    _check_functions(**{k: f for k, f in {"score": score, "extra": extra}.items() if f is not None})
    higher_is_better = score is not None if higher_is_better is None else higher_is_better
    check_flag(higher_is_better=higher_is_better, progress=progress)
    check_count(1, every=every, **({} if steps is None else {"steps": steps}))
    numbers, every = _seeds(seeds), int(every)
    capacities = _counts("replay", replay, transformations, "transformations", 1)
    replayed = _counts("replayed", replayed, capacities, "replay", 1)

    def sets(given: Any) -> dict[str, list[PyTree]]:
        _check_names("held_out", given)
        lists = {name: x if isinstance(x, list) and x else [x] for name, x in given.items()}
        return {
            name: [jax.device_put(streams.as_arrays(x, f"held_out[{name!r}]")) for x in batches]
            for name, batches in lists.items()
        }

    if callable(held_out):
        tests = [sets(held_out(seed)) for seed in numbers]
        if any(list(own) != list(tests[0]) for own in tests):
            raise ValueError("held_out must give the same names, in one order, for every seed.")
    else:
        tests = [sets({} if held_out is None else held_out)] * len(numbers)
    ends = _counts("ends", ends, tests[0], "held_out", 0)

    is_by_seed = callable(stream) and not hasattr(stream, "__iter__")
    if is_by_seed and not inspect.signature(stream).parameters:
        raise ValueError("stream is a function, so it must take the seed: lambda seed: batches.")
    sources = [streams.opened(x) for x in (map(stream, numbers) if is_by_seed else [stream])]
    known = sources[0][1]
    if steps is not None and known is not None and known < steps:
        raise ValueError(f"steps is {steps}, but the stream has {known} batches.")
    total = steps or known
    if total and max(ends.values(), default=0) > total:
        raise ValueError(f"ends counts steps, and there are only {total}; got {ends}.")
    batches = streams.in_step([source for source, _ in sources], steps)
    first = next(batches)

    trial = training.Trial(models.Model(init), loss, score, extra, units, numbers, tests, first[0])
    trainers = {
        name: training.Trainer(trial, name, given, capacities.get(name), replayed.get(name))
        for name, given in transformations.items()
    }
    with contextlib.ExitStack() as stack:
        manager = None
        if checkpoint is not None:
            settings = {
                "transformations": list(trainers),
                "seeds": list(numbers),
                "every": every,
                "ends": ends,
                "replay": capacities,
                "replayed": replayed,
                "held_out": list(tests[0]),
                "the checksum of held_out": checkpoints.checksum(tests),
                **{
                    f"the checksum of the model, loss and transformation of {k!r}": x.fingerprint()
                    for k, x in trainers.items()
                },
            }
            manager = stack.enter_context(checkpoints.open_checkpoints(Path(checkpoint), settings))
        pieces = streams.pieces(
            itertools.chain([first], batches), every, set(ends.values()), manager is not None
        )
        bar = runner.Progress("step", "online score", total) if progress else None
        curves = runner.run(trainers, pieces, bar, manager)
    return result.gathered(curves, numbers, list(tests[0]), ends, higher_is_better)


def _check_names(label: str, given: Any) -> None:
    if not isinstance(given, Mapping):
        raise ValueError(f"{label} must be a dict by name; got a {type(given).__name__}.")
    for name in given:
        if not isinstance(name, str) or not name.strip() or name.splitlines() != [name]:
            raise ValueError(f"Each name in {label} must be one line of text; got {name!r}.")


def _check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function; got a {type(function).__name__}.")


def _counts(
    label: str, given: Mapping[str, int] | None, known: Mapping[str, Any], source: str, least: int
) -> dict[str, int]:
    given = {} if given is None else given
    _check_names(label, given)
    if unknown := given.keys() - known.keys():
        raise ValueError(f"{label} names {min(unknown)!r}, but {source} has only {list(known)}.")
    check_count(least, **{f"{label}[{name!r}]": count for name, count in given.items()})
    return {name: int(count) for name, count in given.items()}


def _seeds(seeds: Any) -> tuple[int, ...]:
    if not hasattr(seeds, "__iter__"):
        check_count(1, seeds=seeds)
        return tuple(range(seeds))
    seeds = list(seeds)
    check_count(0, **{f"seeds[{index}]": seed for index, seed in enumerate(seeds)})
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a number, or some different integers; got {seeds}.")
    return tuple(map(int, seeds))
