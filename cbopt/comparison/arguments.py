"""Checks of the arguments of `compare`, and their plain forms."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from cbopt._core.validation import check_count, check_flag
from cbopt.comparison import streams
from cbopt.comparison.streams import Batch, SizeFn


def check_names(label: str, given: Any) -> None:
    if not isinstance(given, Mapping):
        raise ValueError(f"{label} must be a dict by name; got a {type(given).__name__}.")
    for name in given:
        if not isinstance(name, str) or not name.strip() or name.splitlines() != [name]:
            raise ValueError(f"Each name in {label} must be one line of text; got {name!r}.")


def check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function; got a {type(function).__name__}.")


def counts(
    label: str, given: Mapping[str, int] | None, known: Mapping[str, Any], source: str, least: int
) -> dict[str, int]:
    given = {} if given is None else given
    check_names(label, given)
    if unknown := given.keys() - known.keys():
        raise ValueError(f"{label} names {min(unknown)!r}, but {source} has only {list(known)}.")
    check_count(least, **{f"{label}[{name!r}]": count for name, count in given.items()})
    return {name: int(count) for name, count in given.items()}


def seed_numbers(seeds: Any) -> tuple[int, ...]:
    if not hasattr(seeds, "__iter__"):
        check_count(1, seeds=seeds)
        return tuple(range(seeds))
    seeds = list(seeds)
    check_count(0, **{f"seeds[{index}]": seed for index, seed in enumerate(seeds)})
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a number, or some different integers; got {seeds}.")
    return tuple(map(int, seeds))


def predictors(
    fixed: Any, transformations: Mapping[str, Any], predict: Any, score: Any
) -> dict[str, Callable[..., Any]]:
    fixed = {} if fixed is None else fixed
    check_names("fixed", fixed)
    check_functions(**{f"fixed[{name!r}]": function for name, function in fixed.items()})
    if both := fixed.keys() & transformations.keys():
        raise ValueError(f"{min(both)!r} is in both transformations and fixed. Rename one.")
    if (fixed and predict is None) or (predict is not None and score is None):
        raise ValueError(
            "A fixed predictor has no model, so all candidates are scored by their predictions. "
            "Give both predict(model, batch) and score(predictions, batch)."
        )
    return dict(fixed)


def named_scores(score: Any, loss: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    if score is None:
        return {"loss": loss}
    if not isinstance(score, Mapping):
        check_functions(score=score)
        name = getattr(score, "__name__", "")
        return {name if name.isidentifier() else "score": score}
    check_names("score", score)
    if not score:
        raise ValueError("score is empty. Give a dict such as {'accuracy': accuracy}.")
    check_functions(**{f"score[{name!r}]": function for name, function in score.items()})
    return dict(score)


def directions(
    given: Any, scores: Mapping[str, Callable[..., Any]], loss: Callable[..., Any]
) -> dict[str, bool | None]:
    """For each score, whether higher is better. Only the loss's direction is known untold."""
    if not isinstance(given, Mapping):
        given = {} if given is None else dict.fromkeys(scores, given)
    if unknown := [name for name in given if name not in scores]:
        raise ValueError(
            f"higher_is_better names {unknown[0]!r}, but the scores are {list(scores)}."
        )
    for flag in given.values():
        check_flag(higher_is_better=flag)
    found = {name: given.get(name, False if f is loss else None) for name, f in scores.items()}
    if untold := [name for name, flag in found.items() if flag is None]:
        warnings.warn(
            f"compare cannot know whether a higher {untold[0]!r} is better, so it will name no "
            "winner by it, and measure no forgetting. Pass higher_is_better=True or False.",
            stacklevel=3,
        )
    return found


def held_out_sets(
    held_out: Any, seeds: Sequence[int], size: SizeFn | None
) -> list[dict[str, list[Batch]]]:
    """For each seed, each set's batches, on the device."""

    def batches(name: str, given: Any) -> list[Batch]:
        label, trees = (
            f"held_out[{name!r}]",
            given if isinstance(given, list) and given else [given],
        )
        found = [batch for batch in streams.measured(trees, size, label) if batch.size]
        if not found:
            raise ValueError(f"{label} holds no examples.")
        return [Batch(jax.device_put(x.arrays), x.step, x.size) for x in found]

    def sets(given: Any) -> dict[str, list[Batch]]:
        check_names("held_out", given)
        return {name: batches(name, x) for name, x in given.items()}

    if not callable(held_out):
        return [sets({} if held_out is None else held_out)] * len(seeds)
    found = [sets(held_out(seed)) for seed in seeds]
    if any(list(own) != list(found[0]) for own in found):
        raise ValueError("held_out must give the same names, in one order, for every seed.")
    return found


def stream_steps(
    stream: Any, seeds: Sequence[int], size: SizeFn | None, steps: int | None
) -> tuple[Iterator[tuple[Batch, ...]], int | None]:
    """At each step one batch, or one for each seed; and the number of steps if it is known."""
    is_by_seed = callable(stream) and not hasattr(stream, "__iter__")
    if is_by_seed and not inspect.signature(stream).parameters:
        raise ValueError("stream is a function, so it must take the seed: lambda seed: batches.")
    sources = [streams.opened(x) for x in (map(stream, seeds) if is_by_seed else [stream])]
    known = sources[0][1]
    if steps is not None and known is not None and known < steps:
        raise ValueError(f"steps is {steps}, but the stream has {known} batches.")
    batches = [streams.measured(source, size, "the stream") for source, _ in sources]
    return streams.in_step(batches, steps), steps or known
