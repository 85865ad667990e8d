"""What the analysis knows about one array of the program."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from cbopt.units.program import grids
from cbopt.units.program.grids import Grid


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The expert that each entry came from, which is known only when the program runs.

    Attributes:
        choice: stands for the array that holds the choices.
        places: for each entry, which of those choices is its own, counted from 1.
    """

    choice: Hashable
    places: Grid

    def map(self, move: Callable[[Grid], Grid | None]) -> "Route | None":
        places = move(self.places)
        return None if places is None else Route(self.choice, places)


def common_route(routes: Sequence[Route | None]) -> Route | None:
    """The route of arrays that meet, if at each entry all came from the same expert."""
    first = routes[0]
    for route in routes:
        if first is None or route is None or route.choice != first.choice:
            return None
        if (route.places != first.places).any():
            return None
    return first


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The entries of a parameter, wherever reshapes and the like have put them.

    Attributes:
        path: the parameter's.
        present: nonzero where the array holds an entry of it.
        indices: for each axis of the parameter, the index of that entry. It is None for the one
            axis that `route` picks from, or that `product` has summed over.
        keeps_zero: whether the array is zero where its views are, and has a gradient there.
        frozen: whether it has passed through `stop_gradient`.
        scales: whether it is a mere factor of another view, as a learned mask is.
        route: how the entries were looked up, if they were.
        product: stands for the product of two weights that it is a factor of, as in an adapter.
    """

    path: str
    present: Grid
    indices: tuple[Grid | None, ...]
    keeps_zero: bool = True
    frozen: bool = False
    scales: bool = False
    route: Route | None = None
    product: Hashable = None

    @classmethod
    def whole(cls, path: str, shape: Sequence[int]) -> "View":
        indices = (grids.along(np.arange(n), axis, len(shape)) for axis, n in enumerate(shape))
        return cls(path, np.ones((1,) * len(shape), bool), tuple(indices))

    @property
    def varying(self) -> set[int]:
        """The axes of the array along which it holds different entries of the parameter."""
        return set[int]().union(*(grids.varying(i) for i in self.indices if i is not None))

    @property
    def open_axis(self) -> int | None:
        """The axis of the parameter that has no index."""
        return next((axis for axis, index in enumerate(self.indices) if index is None), None)

    def map(self, move: Callable[[Grid], Grid]) -> "View":
        indices = tuple(None if index is None else move(index) for index in self.indices)
        route = self.route and self.route.map(move)
        return dataclasses.replace(self, present=move(self.present), indices=indices, route=route)


class Average(enum.IntEnum):
    """The steps towards `decay * stored + rate * moment`, the state of a batch norm."""

    NONE = 0
    STORED = 1
    DECAYED = 2
    MOMENT = 3
    SCALED = 4
    RUNNING = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Flow:
    """What an array is made of. The default is a constant.

    A *source* is an input or one application of a layer. Sets of them are the bits of an integer.

    Attributes:
        wires: the wire on which each entry lies, if any does.
        pooled: the layers whose wires were summed into it, as in a layer norm's variance. Then
            `wires` holds just one of each entry's many.
        pools: the couplings that lead from those many to the one, by their place in the wiring.
        views: the parameters in it that no wire has claimed yet.
        sources: the sources upstream of it.
        writers: the layers whose wires are on it.
        learners: the layers that its gradient reaches.
        average: how far it is on the way to a running average of each wire.
        route: the expert that computed each entry's wire, if that is known.
        value: for integers, a number that only arrays with the same values share.
        is_zero: whether it is a constant zero.
        is_one_hot: whether it marks places, as a test for equality does, so a product picks rows.
    """

    wires: Grid | None = None
    pooled: frozenset[int] = frozenset()
    pools: frozenset[int] = frozenset()
    views: tuple[View, ...] = ()
    sources: int = 0
    writers: int = 0
    learners: int = 0
    average: Average = Average.NONE
    route: Route | None = None
    value: int | None = None
    is_zero: bool = False
    is_one_hot: bool = False

    @property
    def is_weight(self) -> bool:
        """Whether each entry is made from one entry of one parameter, and from no data."""
        if not self.views or self.sources:
            return False
        return bool(np.all(sum(view.present.astype(int) for view in self.views) == 1))

    @property
    def varying(self) -> set[int]:
        """The axes along which its wires or its parameters' entries differ."""
        held = [view.present for view in self.views] + [self.wires] * (self.wires is not None)
        return set[int]().union(
            *(grids.varying(grid) for grid in held if grid is not None),
            *(view.varying for view in self.views),
        )

    def map(self, move: Callable[[Grid], Grid]) -> "Flow":
        """The flow of the array after a rearrangement."""
        if self.wires is None and not self.views:
            return self if self.value is None else dataclasses.replace(self, value=None)
        wires = None if self.wires is None else move(self.wires)
        views = (view.map(move) for view in self.views)
        return dataclasses.replace(
            self,
            wires=wires if self.pooled or (wires is not None and wires.any()) else None,
            views=tuple(view for view in views if view.present.any()),
            route=self.route and self.route.map(move),
            value=None,
        )

    def on(self, wires: Grid | None) -> "Flow":
        """An array that is computed from this one's wires alone, and has them at `wires`."""
        return Flow(wires, self.pooled, self.pools, (), self.sources, self.writers, self.learners)


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def downstream(flows: Sequence[Flow]) -> Flow:
    """An array computed from `flows`, before any wires or views are put on it."""
    return Flow(sources=union(f.sources for f in flows), learners=union(f.learners for f in flows))
