"""Stacks batches for a compiled loop.

All stacks of one form are equally long, so each form is compiled once, however they alternate.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree
from cbopt.comparison.streams import Batch

# Beside the work on such a stack, the call costs little.
_MOST_BYTES, _MOST_BATCHES = 2**21, 256


class Place(NamedTuple):
    """Where a batch lies, and its step in the stream."""

    stack: PyTree
    row: int
    step: int


class Span(NamedTuple):
    """Consecutive batches of a stack. `bounds` has the first row, its step, and their number."""

    stack: PyTree
    bounds: Any

    @property
    def length(self) -> int:
        """That of the whole stack."""
        return len(jax.tree.leaves(self.stack)[0])

    def at(self, index: jax.Array, key: jax.Array) -> tuple[PyTree, jax.Array]:
        """One of the batches, and its own random key."""
        batch = jax.tree.map(lambda x: x[self.bounds[0] + index], self.stack)
        return batch, jax.random.fold_in(key, self.bounds[1] + index)


@dataclasses.dataclass
class Segment:
    """Steps that one call takes. Where it both scores and learns, the batches have one form."""

    scored: Place | None
    learnt: Place | None
    count: int = 1

    def span(self, place: Place) -> Span:
        return Span(place.stack, np.array([place.row, place.step, self.count], np.int32))

    def goes_on_to(self, other: "Segment") -> bool:
        def follows(old: Place | None, new: Place | None) -> bool:
            if old is None or new is None:
                return old is new
            return old.stack is new.stack and new[1:] == (
                old.row + self.count,
                old.step + self.count,
            )

        return follows(self.scored, other.scored) and follows(self.learnt, other.learnt)


def length(batch: Batch, every: int) -> int:
    """The number of rows in a stack of such batches."""
    return max(1, min(every, _MOST_BATCHES, _MOST_BYTES // max(batch.nbytes, 1)))


def placed(batches: Iterable[Batch], every: int) -> dict[Batch, Place]:
    """Puts each batch in a stack with the next ones of its form."""
    by_form: dict[Hashable, list[Batch]] = collections.defaultdict(list)
    for batch in batches:
        by_form[batch.form].append(batch)
    places: dict[Batch, Place] = {}
    for alike in by_form.values():
        rows = length(alike[0], every)
        for start in range(0, len(alike), rows):
            own = alike[start : start + rows]
            padded = own + own[-1:] * (rows - len(own))
            stack = jax.tree.map(_stack, *(batch.arrays for batch in padded))
            places |= {batch: Place(stack, row, batch.step) for row, batch in enumerate(own)}
    return places


def segments(turns: Sequence[tuple[Batch | None, Batch | None]], every: int) -> list[Segment]:
    """The fewest calls that score and learn these pairs of batches in order."""
    used = {batch for turn in turns for batch in turn if batch}
    places: dict[Any, Place] = placed(sorted(used, key=lambda batch: batch.step), every)
    found: list[Segment] = []
    for scored, learnt in turns:
        # A program for each pair of forms would be too many.
        is_alike = scored and learnt and scored.form == learnt.form
        for pair in [(scored, learnt)] if is_alike else [(scored, None), (None, learnt)]:
            new = Segment(places.get(pair[0]), places.get(pair[1]))
            if found and found[-1].goes_on_to(new):
                found[-1].count += 1
            elif any(pair):
                found.append(new)
    return found


def _stack(*arrays: Any) -> jax.Array:
    is_on_devices = isinstance(arrays[0], jax.Array)
    return jnp.stack(arrays) if is_on_devices else jax.device_put(np.stack(arrays))
