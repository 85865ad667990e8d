"""What the analysis knows about one array of the program."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from cbopt.units.program import grids
from cbopt.units.program.grids import Grid


@dataclasses.dataclass(frozen=True)
class View:
    """The entries of a parameter, wherever reshapes and the like have put them.

    Attributes:
        path: the parameter's.
        present: nonzero where the array holds an entry of it.
        indices: for each axis of the parameter, the index of that entry.
        keeps_zero: whether the array is zero where the parameter is.
        frozen: whether it has passed through `stop_gradient`.
    """

    path: str
    present: Grid
    indices: tuple[Grid, ...]
    keeps_zero: bool = True
    frozen: bool = False

    @classmethod
    def whole(cls, path: str, shape: Sequence[int]) -> "View":
        indices = (grids.along(np.arange(n), axis, len(shape)) for axis, n in enumerate(shape))
        return cls(path, np.ones((1,) * len(shape), bool), tuple(indices))

    def map(self, move: Callable[[Grid], Grid]) -> "View":
        indices = tuple(map(move, self.indices))
        return dataclasses.replace(self, present=move(self.present), indices=indices)


class Average(enum.IntEnum):
    """The steps towards `decay * old + (1 - decay) * moment`, the state of a batch norm."""

    NONE = 0
    STORED = 1
    DECAYED = 2
    MOMENT = 3
    SCALED = 4
    RUNNING = 5


@dataclasses.dataclass(frozen=True)
class Flow:
    """What an array is made of. The default is a constant.

    A *source* is an input or one application of a layer. Sets of them are the bits of an integer.

    Attributes:
        wires: the wire on which each entry lies, if any does.
        pooled: the layers whose wires were summed into it, as in a layer norm's variance. Then
            `wires` holds just one of each entry's many.
        views: the parameters in it that no wire has claimed yet.
        sources: the sources upstream of it.
        learners: the layers that its gradient reaches.
        average: how far it is on the way to a running average of each wire.
    """

    wires: Grid | None = None
    pooled: frozenset[int] = frozenset()
    views: tuple[View, ...] = ()
    sources: int = 0
    learners: int = 0
    average: Average = Average.NONE

    @property
    def is_weight(self) -> bool:
        """Whether each entry is made from one entry of one parameter, and from no data."""
        if not self.views or self.sources:
            return False
        return bool(np.all(sum(view.present.astype(int) for view in self.views) == 1))

    def map(self, move: Callable[[Grid], Grid]) -> "Flow":
        """The flow of the array after a rearrangement."""
        wires = None if self.wires is None else move(self.wires)
        views = (view.map(move) for view in self.views)
        return dataclasses.replace(
            self,
            wires=wires if self.pooled or (wires is not None and wires.any()) else None,
            views=tuple(view for view in views if view.present.any()),
        )


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def downstream(flows: Sequence[Flow]) -> Flow:
    """An array computed from `flows`, before any wires or views are put on it."""
    return Flow(sources=union(f.sources for f in flows), learners=union(f.learners for f in flows))
