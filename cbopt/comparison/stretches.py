"""Cuts a stream into stretches, and says which batch is scored and which is learnt at each step."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from cbopt.comparison import stacks
from cbopt.comparison.runner import Piece
from cbopt.comparison.streams import Batch

_MOST_BYTES = 2**26  # in a stretch, unless one step's batches are larger


class Turn(NamedTuple):
    """One step: a batch is scored, and then the one whose labels have just arrived is learnt.

    Either is `None` if it is empty, or has not come yet.
    """

    scored: Batch | None
    learnt: Batch | None


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Consecutive steps.

    Attributes:
        turns: for each stream, those steps.
        end: the number of steps by its end.
        evaluates: whether the held-out sets are scored after it.
        schedule: the one that it was cut by.
    """

    turns: Sequence[Sequence[Turn]]
    end: int
    evaluates: bool
    schedule: "Schedule"

    @functools.cached_property
    def segments(self) -> list[list[stacks.Segment]]:
        """For each stream. They are made once for all trainers, and not at all when skipped."""
        return [stacks.segments(own, self.schedule.every) for own in self.turns]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """When labels arrive, and when the held-out sets are scored.

    Attributes:
        delay: as given to `compare`.
        every: as given to `compare`.
        ends: the steps by which a held-out set's last data have been learnt.
    """

    delay: int
    every: int
    ends: Collection[int]

    def is_due(self, step: int) -> bool:
        """Whether the held-out sets are scored after this step, even if the stream goes on."""
        return step % self.every == 0 or step in self.ends

    def pieces(
        self,
        steps: Iterator[Sequence[Batch]],
        cuts: Sequence[int],
        summed: Callable[[Sequence[Batch], int], int] | None,
    ) -> Iterator[Piece]:
        """The stretches, of which the first end at `cuts`, as those of a saved run did.

        The scores before the first step, and after a last one that is not due, come in stretches
        of no steps. So no stretch depends on where the stream will end. `summed` gives the stream's
        checksum after a step, from the one before it.
        """
        first, left = next(steps), collections.deque(cuts)
        waiting: collections.deque[Sequence[Batch]] = collections.deque()
        turns: list[list[Turn]] = [[] for _ in first]
        forms: set[Hashable] = set()
        done, crc, room, is_evaluated = 0, 0, _MOST_BYTES, False

        def piece() -> Piece:
            nonlocal turns, forms, room, is_evaluated
            is_evaluated = self.is_due(done) or not turns[0]
            made = Piece(Stretch(turns, done, is_evaluated, self), len(turns[0]), crc)
            turns, forms, room = [[] for _ in turns], set(), _MOST_BYTES
            return made

        def finished() -> Iterator[Piece]:
            if not left and (self.is_due(done) or room <= 0):
                yield piece()
            while left and left[0] == done:
                left.popleft()
                yield piece()

        yield from finished()
        for batches in itertools.chain([first], steps):
            waiting.append(batches)
            late = waiting.popleft() if len(waiting) > self.delay else [None] * len(batches)
            for own, batch, learnt in zip(turns, batches, late, strict=True):
                own.append(Turn(_unless_empty(batch), _unless_empty(learnt)))
                # The stack of a new form may be mostly padding.
                rows = 1 if batch.form in forms else stacks.length(batch, self.every)
                room -= rows * batch.nbytes
            forms |= {batch.form for batch in batches}
            done, crc = done + 1, summed(batches, crc) if summed else 0
            yield from finished()
        if turns[0]:
            yield piece()
        if not is_evaluated:
            yield piece()


def _unless_empty(batch: Batch | None) -> Batch | None:
    return batch if batch and batch.size else None
