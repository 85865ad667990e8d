"""Reads a user's stream once, in pieces that a compiled loop can take."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt.comparison.checkpoints import checksum
from cbopt.comparison.runner import Piece

_MOST_BYTES = 2**26  # in a piece, unless one batch is larger


class Stretch(NamedTuple):
    """Consecutive batches of one form.

    Attributes:
        batches: for each stream, a stack of them. It is padded, so that one program serves all.
        first: the steps before it.
        count: its own steps.
        evaluates: whether the held-out sets are scored after it.
    """

    batches: Sequence[PyTree]
    first: int
    count: int  # type: ignore[assignment]
    evaluates: bool


def opened(stream: Any) -> tuple[Iterator[PyTree], int | None]:
    """The batches one at a time, and their number if it is known."""
    is_tree = isinstance(stream, tuple | Mapping) or not isinstance(stream, Iterable)
    leaves = jax.tree.leaves(stream) if is_tree else [stream]
    if leaves and all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
        lengths = {path: tuple(x.shape[:1]) for path, x in leaves_by_path(stream).items()}
        if len(set(lengths.values())) > 1 or () in lengths.values():
            raise ValueError(
                "A stream of arrays needs the steps along each first axis, as in steps × batch × "
                f"features; these axes have the lengths {lengths}."
            )
        whole, count = jax.tree.map(_on_host, stream), len(leaves[0])
        return (jax.tree.map(lambda x, i=i: x[i], whole) for i in range(count)), count
    is_iterable = isinstance(stream, Iterable) or hasattr(stream, "__getitem__")
    if not is_iterable or isinstance(stream, str | bytes | Mapping):
        raise ValueError(
            "stream must be an iterable of batches, or a tuple or dict of arrays with the steps "
            f"along their first axis; got a {type(stream).__name__}."
        )
    try:
        return iter(stream), len(stream) if isinstance(stream, Sized) else None
    except TypeError:  # A loader over an iterable data set has a __len__ that raises.
        return iter(stream), None


def as_arrays(batch: PyTree, label: str) -> PyTree:
    """A copy, since a loader may write its next batch over this one."""

    def convert(x: Any) -> Any:
        x = _on_host(x)
        if isinstance(x, jax.Array):
            return x
        array = np.array(x)
        if array.dtype.kind in "OSUMm":
            raise ValueError(f"{label} must hold arrays of numbers only; it holds {x!r:.80}.")
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if array.dtype.kind in "iu" and narrow is not array and (narrow != array).any():
            raise ValueError(f"{label} has integers that do not fit in {narrow.dtype}.")
        return narrow

    if not jax.tree.leaves(batch):
        raise ValueError(f"{label} holds no arrays.")
    return jax.tree.map(convert, batch)


def in_step(streams: Sequence[Iterator[PyTree]], steps: int | None) -> Iterator[list[PyTree]]:
    """At each step, a batch from each stream."""
    end = object()
    together = itertools.islice(itertools.zip_longest(*streams, fillvalue=end), steps)
    count = 0
    for count, batches in enumerate(together, 1):
        if any(batch is end for batch in batches):
            raise ValueError(
                f"Some seeds' streams end after {count - 1} batches, and others go on."
            )
        yield [as_arrays(batch, f"Batch {count} of the stream") for batch in batches]
    if not count:
        raise ValueError("The stream holds no batches. If it is a generator, it may be used up.")
    if steps is not None and count < steps:
        raise ValueError(f"steps is {steps}, but the stream ended after {count} batches.")


def pieces(
    steps: Iterator[list[PyTree]], every: int, ends: Collection[int], is_summed: bool
) -> Iterator[Piece]:
    """The first piece has no steps, and the last is evaluated wherever the stream ends."""
    batches = next(steps, None)
    group: list[Any] = []
    done, crc = 0, 0

    def piece(group: list[Any], count: int, evaluates: bool) -> Piece:
        # A batch of an odd form is often alone, as the last of an epoch is.
        length = 1 if count == 1 and _form(group[0]) != usual else _most(group[0], every)
        padded = group + group[-1:] * (length - len(group))
        stacks = [jax.tree.map(_stack, *own) for own in zip(*padded, strict=True)]
        return Piece(Stretch(stacks, done - count, count, evaluates), count, crc)

    usual = _form(batches)
    yield piece([batches], 0, True)
    while batches is not None:
        group.append(batches)
        done, crc = done + 1, checksum(batches, crc) if is_summed else 0
        batches = next(steps, None)
        evaluates = batches is None or done % every == 0 or done in ends
        if evaluates or len(group) == _most(group[0], every) or _form(batches) != _form(group[0]):
            yield piece(group, len(group), evaluates)
            group = []


def _most(batches: PyTree, every: int) -> int:
    size = sum(x.nbytes for x in jax.tree.leaves(batches))
    return max(1, min(every, _MOST_BYTES // max(size, 1)))


def _form(batches: PyTree) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(batches)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _on_host(x: Any) -> Any:
    """In numpy, where slicing and stacking compile nothing. Keys and sharded arrays stay."""
    if not isinstance(x, jax.Array) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    return np.asarray(x) if len(x.sharding.device_set) == 1 else x


def _stack(*arrays: Any) -> jax.Array:
    return jnp.stack(arrays) if isinstance(arrays[0], jax.Array) else jnp.asarray(np.stack(arrays))
