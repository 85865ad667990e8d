"""Reads a user's stream once, a batch at a time."""

import collections
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree, leaves_by_path

SizeFn = Callable[[PyTree], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A batch as arrays.

    Attributes:
        arrays: the user's tree.
        step: the number of batches before it.
        size: its weight in a mean of scores. Without any, it is neither scored nor learnt.
    """

    arrays: PyTree
    step: int
    size: float

    @functools.cached_property
    def form(self) -> tuple[Hashable, ...]:
        leaves, structure = jax.tree.flatten(self.arrays)
        return structure, *((x.shape, x.dtype) for x in leaves)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self.arrays))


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


def measured(given: Iterable[PyTree], size: SizeFn | None, label: str) -> Iterator[Batch]:
    """Each batch with its size: by default, the length that its arrays' first axes share."""
    first: list[int] = []
    for step, tree in enumerate(given):
        name = f"Batch {step + 1} of {label}"
        arrays = as_arrays(tree, name)
        if size is not None:
            yield Batch(arrays, step, _checked_size(size(arrays), name))
            continue
        lengths = [len(x) for x in jax.tree.leaves(arrays) if x.ndim] or [1]
        first = first or lengths
        if len(set(first)) == len(set(lengths)) == 1:
            yield Batch(arrays, step, lengths[0])
        elif lengths == first:  # Equal batches count the same, whichever axis holds the examples.
            yield Batch(arrays, step, 1)
        else:
            raise ValueError(
                f"{name} has first axes of the lengths {lengths}, and the first batch had {first}, "
                "so compare cannot tell how many examples each holds. Say so, as with "
                "size=lambda batch: len(batch['y'])."
            )


def in_step(streams: Sequence[Iterator[Batch]], steps: int | None) -> Iterator[tuple[Batch, ...]]:
    """At each step, a batch from each stream."""
    count = 0
    for count, batches in enumerate(itertools.islice(itertools.zip_longest(*streams), steps), 1):
        if None in batches:
            raise ValueError(
                f"Some seeds' streams end after {count - 1} batches, and others go on."
            )
        yield batches
    if not count:
        raise ValueError("The stream holds no batches. If it is a generator, it may be used up.")
    if steps is not None and count < steps:
        raise ValueError(f"steps is {steps}, but the stream ended after {count} batches.")


def with_example(
    steps: Iterator[tuple[Batch, ...]], delay: int
) -> tuple[Batch, Iterator[tuple[Batch, ...]]]:
    """The first batch that is not empty, and all the steps. Raises if it would never be learnt."""
    read: collections.deque[tuple[Batch, ...]] = collections.deque()
    for batches in steps:
        read.append(batches)
        if len(read) > delay and (example := read[-1 - delay][0]).size:
            return example, itertools.chain((read.popleft() for _ in range(len(read))), steps)
    raise ValueError(
        f"Nothing would be learnt: the stream's {len(read)} batches are empty, or end before the "
        f"first labels come. delay counts batches, and is {delay}."
    )


def _checked_size(size: Any, label: str) -> float:
    number = size.item() if getattr(size, "shape", None) == () else size
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"{label}: size(batch) must be one number, at least 0; got {size!r:.80}.")
    return float(number)


def _on_host(x: Any) -> Any:
    """In numpy, where slicing and stacking compile nothing. Keys and sharded arrays stay."""
    if not isinstance(x, jax.Array) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    return np.asarray(x) if len(x.sharding.device_set) == 1 else x
