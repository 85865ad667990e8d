"""`compare`: a paired trial of transformations on the user's own model and stream."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
import optax

from cbopt._core.paths import PyTree
from cbopt._core.validation import check_count, check_flag
from cbopt.comparison import arguments, streams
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
    delay: int = 0,
    held_out: Mapping[str, PyTree] | Callable[[int], Mapping[str, PyTree]] | None = None,
    ends: Mapping[str, int] | None = None,
    score: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    higher_is_better: bool | Mapping[str, bool] | None = None,
    predict: Callable[..., PyTree] | None = None,
    fixed: Mapping[str, Callable[[PyTree, PyTree], PyTree]] | None = None,
    size: Callable[[PyTree], Any] | None = None,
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

    Every float of the model is trained, unless the loss changes it, its library calls it state, or
    it is in a `standardizer`. A run has diverged if its weights are not finite, or if no loss was
    for ten steps or more. Beside a difference, the table may also say "negligible", if it is under
    1e-5 of the score in every seed; "incomplete", if the candidate that is ahead had more scores
    that were not finite; or nothing, if all seeds gave the same run.

    Args:
        transformations: by name, a transformation, or a function from a random key to one.
        init: from a random key to the parameters, linen's variables, or an NNX or Equinox model,
            or a tree of those. It runs under `jit`.
        loss: `loss(model, batch)` gives one number. If it has an argument named `key`, it gets a
            new one at each step. An NNX model keeps the changes to its state. For other models,
            return `(loss, state)` with the state nested as in the model, as linen's `mutable=`
            gives it. What it changes so is not trained.
        stream: any iterable of batches; or a tuple or dict of arrays, with the steps along their
            first axis; or a function from the seed to either. Without such a function, the errors
            cover the first weights and the keys, but not the order of the data.
        delay: how many batches late the labels come. Each batch is scored by the model that has
            learnt all earlier ones but these last. The held-out sets are scored by the same model,
            and the stream's last `delay` batches are never learnt.
        held_out: by name, a batch or a list of batches to score; or a function from the seed to
            such a dict.
        ends: for a held-out set, the step after which its data no longer come. Forgetting and
            backward transfer are then over the sets that end before the stream does. By default
            they are over all sets, and each counts as ended where it scored best.
        score: `score(model, batch)`, a mean such as an accuracy; or a dict of such functions by
            name. The default is the loss. The model has its `evaluation_params`, with running
            statistics of their own, and is in evaluation mode if it is NNX's or Equinox's.
        higher_is_better: for all scores, or by name. It is false for the loss. A score without it
            gets a warning, no winner and no forgetting.
        predict: `predict(model, batch)`. If given, each score gets its result in the model's place.
        fixed: by name, a candidate that does not learn, as `lambda last, batch: last["y"][-1]`.
            It gives what `predict` gives, or one row of that. `last` is the latest batch whose
            labels have come, and all zeros until one has. It runs in Python, outside `jit`.
        size: from a batch to its weight in the mean scores, such as its number of tokens. The
            default is the length of its arrays' first axes. A batch of size 0 is passed over.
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
        checkpoint: a local folder to save to every few seconds. The same call resumes, and reads
            the stream again up to where it was. It may have more `steps`, or a stream that has
            grown at its end. Another stream, model, score or transformation is refused.
        progress: whether to show a progress bar.

    Returns:
        A result that prints as a table, with `plot()`, `table()` and `to_dict()`. Its `best` names
        the winner, or is `None`. By name, it has the curves `online` and `held_out` along `steps`,
        and a `summary` of each seed. Those are of the first score; `scores[name]` has each one's.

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
        >>> result.winners["online"]
        'fast'
    """
    # These load orbax and tqdm, which `import cbopt` does not.
    from cbopt.comparison import checkpoints, records, result, runner, stretches
    from cbopt.comparison.fingerprints import Fingerprints
    from cbopt.comparison.fixed import FixedPredictors
    from cbopt.comparison.training import Trainer
    from cbopt.comparison.trial import Trial

    arguments.check_names("transformations", transformations)
    if not transformations:
        raise ValueError(
            "transformations is empty. Give a dict such as {'adam': optax.adam(1e-3)}."
        )
    optional = {"predict": predict, "size": size, "extra": extra}
    arguments.check_functions(
        init=init, loss=loss, **{k: f for k, f in optional.items() if f is not None}
    )
    fixed = arguments.predictors(fixed, transformations, predict, score)
    scores = arguments.named_scores(score, loss)
    directions = arguments.directions(higher_is_better, scores, loss)
    check_flag(progress=progress)
    check_count(0, delay=delay)
    check_count(1, every=every, **({} if steps is None else {"steps": steps}))
    folder = None if checkpoint is None else checkpoints.local_folder(checkpoint)
    numbers = arguments.seed_numbers(seeds)
    capacities = arguments.counts("replay", replay, transformations, "transformations", 1)
    replayed = arguments.counts("replayed", replayed, capacities, "replay", 1)
    tests = arguments.held_out_sets(held_out, numbers, size)
    ends = arguments.counts("ends", ends, tests[0], "held_out", 0)
    batches, total = arguments.stream_steps(stream, numbers, size, steps)
    if total and max(ends.values(), default=0) > total:
        raise ValueError(f"ends counts steps, and there are only {total}; got {ends}.")
    example, batches = streams.with_example(batches, delay)

    schedule = stretches.Schedule(int(delay), int(every), {end + delay for end in ends.values()})
    all_replay = len(capacities) == len(transformations)
    old = replayed.get(min(capacities)) if all_replay else 0
    trial = Trial(init, loss, predict, scores, extra, units, numbers, tests, example, old)
    predictors = FixedPredictors(trial, fixed)
    trainers = {
        name: Trainer(trial, schedule, name, given, capacities.get(name), replayed.get(name))
        for name, given in transformations.items()
    }
    fingerprints = Fingerprints(trial, trainers) if folder else None

    def pieces(saved: Sequence[np.ndarray]) -> Iterator[runner.Piece]:
        cuts = [int(records.steps(rows)[0, 0]) for rows in saved]
        summed = fingerprints.after if fingerprints else None
        return predictors.scoring(schedule.pieces(batches, cuts, summed))

    with contextlib.ExitStack() as stack:
        manager = None
        if folder and fingerprints:
            settings = {
                "format": 1,
                "transformations": list(trainers),
                "seeds": list(numbers),
                "every": schedule.every,
                "delay": schedule.delay,
                "ends": ends,
                "replay": capacities,
                "replayed": replayed,
                "held_out": list(tests[0]),
                **fingerprints.settings,
            }
            manager = stack.enter_context(checkpoints.open_checkpoints(folder, settings))
        bar = runner.Progress("step", f"online {next(iter(scores))}", total) if progress else None
        curves = runner.run(trainers, pieces, bar, manager) | predictors.curves
    found = result.gathered(curves, numbers, list(tests[0]), ends, schedule, directions)
    first = next(iter(found.values()))
    return dataclasses.replace(first, scores=found) if isinstance(score, Mapping) else first
