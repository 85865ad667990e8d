"""The record of one pass over a program: its wires, where they meet, and the weights on them."""

import dataclasses
import enum
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from cbopt.units.declare import Kind
from cbopt.units.finding import reasons
from cbopt.units.finding.flow import Flow, View
from cbopt.units.program import grids
from cbopt.units.program.grids import Grid

Role = Literal["incoming", "outgoing", "attached"]
Pairs = tuple[np.ndarray, np.ndarray]
# What was seen of some wires: their kind of unit, that they are normalised by their own moments,
# or that their running averages are outputs.
Trait = Kind | Literal["normalised", "running"]


class Reading(enum.IntEnum):
    """A way to read a program. Each is sound on its own.

    Attributes:
        WHOLE: as it is.
        PARTS: what many units share, such as an expert's gate or a key-value head,
            is given up, so that it does not make one unit of them.
    """

    WHOLE = 0
    PARTS = 1


@dataclasses.dataclass(frozen=True)
class Layer:
    """One product of a weight with data. `source` is its own bit, `upstream` those of its data.

    It `repeats` if its weights were applied before, upstream of it, as in a later time step.
    """

    wires: range
    source: int
    upstream: int
    paths: frozenset[str]
    repeats: bool


@dataclasses.dataclass(frozen=True)
class Claim:
    """One use of a parameter: which slice of it serves which wire.

    Attributes:
        axes: the parameter's axes that tell the slices apart.
        summed: those of them that the use sums over.
        slices: flat indices over `axes`.
        wires: the wire of each slice, or 0.
        experts: the axis along which the slices were looked up, by the same route as the wires.
    """

    axes: tuple[int, ...]
    summed: frozenset[int]
    slices: np.ndarray
    wires: np.ndarray
    experts: int | None = None

    def on_wires(self) -> "Claim":
        """Without the slices that serve no wire."""
        wired = self.wires != 0
        return dataclasses.replace(self, slices=self.slices[wired], wires=self.wires[wired])


@dataclasses.dataclass(frozen=True)
class Use:
    """The axes of a parameter that one layer sums over, and those that it computes.

    It `picks_rows` if its data is one-hot, which makes the product a lookup.
    """

    inputs: frozenset[int]
    outputs: frozenset[int]
    picks_rows: bool = False


class Wiring:
    """Wires are numbered from 1, layer by layer.

    Attributes:
        shapes: those of the parameters.
        layers: in the order of their wires.
        joins: pairs of wires that belong to one unit.
        couplings: pairs of wires that are normalised together.
        traits: the wires that have each.
        claims: the uses of each parameter in each role.
        uses: how each parameter served as a matrix.
        skips: wires that were added to what they were computed from, with the layers that did so.
        unsafe: wires that must not be reset, with the reason.
        unsafe_unless_recurrent: likewise, unless the data that they met was their initial state.
        strays: the parameters that also have a use which no claim describes, with the reason.
        unread: the strays that were still pure weights there, so worth telling the user about.
        tables: the parameters that were looked up as data, with the axis.
        factors: the attached parameters that multiply their wires.
        unfrozen: the parameters that some layer uses outside `stop_gradient`.
        loops: the parameters that read features which they computed themselves.
        feeding: the layers whose features reach another layer.
        initial: the sources that stand for the initial state of a `scan`.
        recipes: how each `Flow.value` was computed.
        joins_parts: whether units were joined that have parts of their own, as a key-value head
            joins its query heads, or a convolution's group its channels.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], reading: Reading) -> None:
        self.shapes, self.reading = shapes, reading
        self.layers: list[Layer] = []
        self.joins: list[Pairs] = []
        self.couplings: list[Pairs] = []
        self.traits: dict[Trait, list[np.ndarray]] = {}
        self.claims: dict[tuple[Role, str], list[Claim]] = {}
        self.uses: dict[str, list[Use]] = {}
        self.skips: list[tuple[np.ndarray, list[Layer]]] = []
        self.unsafe: list[tuple[np.ndarray, str]] = []
        self.unsafe_unless_recurrent: list[tuple[np.ndarray, str]] = []
        self.strays: dict[str, str] = {}
        self.unread: set[str] = set()
        self.tables: dict[str, int] = {}
        self.unfrozen: set[str] = set()
        self.factors: set[str] = set()
        self.loops: set[str] = set()
        self.recipes: dict[int, tuple[Any, ...]] = {}
        self.feeding = self.initial = 0
        self.joins_parts = False
        self.wire_count = 1
        self._source_count = 0
        self._layer_of_wire = np.full(1, -1, np.int32)
        self._layer_of_source: dict[int, Layer] = {}
        self._applications: dict[Hashable, int] = {}
        self._values: dict[Hashable, int] = {}

    def new_source(self) -> int:
        self._source_count += 1
        return 1 << self._source_count

    def value(self, *recipe: Hashable) -> int:
        """The number of the array that `recipe` gives. Without one, a number of its own."""
        number = self._values.setdefault(recipe or object(), len(self._values))
        self.recipes[number] = recipe
        return number

    def new_layer(
        self, shape: tuple[int, ...], views: Sequence[View], data: Flow
    ) -> tuple[Layer, Grid]:
        wires = range(self.wire_count, self.wire_count + math.prod(shape))
        self.wire_count = wires.stop
        if wires.stop > len(self._layer_of_wire):
            self._layer_of_wire = np.pad(self._layer_of_wire, (0, wires.stop))
        self._layer_of_wire[wires.start : wires.stop] = len(self.layers)
        paths = frozenset(view.path for view in views if not view.frozen)
        self.unfrozen |= paths
        self.feeding |= data.learners
        source, grid = self.new_source(), np.arange(wires.start, wires.stop).reshape(shape)

        # The layers of a stack have one path, and differ in their fixed indices.
        key = tuple(
            (v.path, *(i.flat[0] if i is not None else None for i in v.indices)) for v in views
        )
        earlier = self._applications.get(key, 0)
        self._applications[key] = earlier | source
        if earlier & data.writers and data.wires is not None:
            self.loops |= paths
            self.note("recurrent", grid)
        layer = Layer(wires, source, data.sources, paths, bool(earlier & data.sources))
        self.layers.append(layer)
        self._layer_of_source[source.bit_length()] = layer
        return layer, grid

    def layer_of(self, wires: np.ndarray) -> np.ndarray:
        """The index of each wire's layer, and -1 for no wire."""
        return self._layer_of_wire[wires]

    def layers_in(self, wires: Grid) -> frozenset[int]:
        return frozenset(np.unique(self.layer_of(wires[wires != 0])).tolist())

    def branches_off(self, branch: Flow, trunk: Flow) -> list[Layer]:
        """The layers on `branch` that were computed from those on `trunk`, at one time step."""
        # Sources are numbered in order, so only the writers after the trunk's first can be.
        first = trunk.writers & -trunk.writers
        later = branch.writers & ~trunk.writers & -first
        layers = []
        while later:
            layer = self._layer_of_source[later.bit_length()]
            if layer.upstream & trunk.writers and not layer.repeats:
                layers.append(layer)
            later ^= layer.source
        return layers

    def note(self, trait: Trait, wires: Grid) -> None:
        self.traits.setdefault(trait, []).append(wires.ravel())

    def join(self, a: Grid, b: Grid) -> Grid:
        """Makes one unit of the wires that meet, and gives a wire of it for each entry."""
        if a is b:
            return a
        left, right = np.broadcast_arrays(a, b)
        meet = (left != right) & (left != 0) & (right != 0)
        if meet.any():
            self.joins.append((left[meet], right[meet]))
        return grids.compact(np.asarray(np.maximum(a, b)))

    def join_along(self, wires: Grid, axes: Collection[int]) -> Grid:
        """Makes one unit of all the wires along `axes`, and gives one of them."""
        one = wires.max(tuple(axes), keepdims=True)
        self.join(wires, one)
        return one

    def couple(self, a: Grid, b: Grid) -> int:
        left, right = np.broadcast_arrays(a, b)
        self.couplings.append((left.ravel(), right.ravel()))
        return len(self.couplings) - 1

    def claim(
        self,
        role: Role,
        view: View,
        wires: Grid,
        axes: Collection[int] = (),
        summed: Collection[int] = (),
        *,
        routed: bool = False,
    ) -> None:
        """Records that each entry of `view` serves the wire at its place in `wires`.

        Slices are told apart wherever the wires vary, and along `axes` even if they do not.
        `routed` says that the wires came by the view's own route.
        """
        shape = self.shapes[view.path]
        telling = grids.varying(wires) | set(axes)
        indices = {
            axis: index
            for axis, index in enumerate(view.indices)
            if index is not None
            and shape[axis] > 1
            and (index.size == 1 or grids.varying(index) & telling)
        }
        telling = telling.union(*map(grids.varying, indices.values()))
        present = view.present.any(tuple(grids.varying(view.present) - telling), keepdims=True)
        slices = np.zeros((), int)
        for axis, index in indices.items():
            slices = slices * shape[axis] + index
        present, slices, wires = np.broadcast_arrays(present, slices, wires)
        sums = frozenset(a for a, index in indices.items() if grids.varying(index) & set(summed))
        experts = view.open_axis if routed else None
        claim = Claim(tuple(indices), sums, slices[present], wires[present], experts)
        self.claims.setdefault((role, view.path), []).append(claim)

    def refuse(self, flow: Flow, reason: str) -> None:
        """Marks every wire that `flow` depends on as unsafe."""
        if flow.wires is not None:
            self.unsafe.append((flow.wires.ravel(), reason))
        for index in flow.pooled:
            wires = self.layers[index].wires
            self.unsafe.append((np.arange(wires.start, wires.stop), reason))

    def lose(self, view: View, event: str) -> None:
        """Records a use of a parameter that no claim describes."""
        if view.route is not None and view.open_axis is not None:
            self.tables.setdefault(view.path, view.open_axis)
            self.unread.add(view.path)
        self.strays.setdefault(view.path, event if view.route is None else reasons.LOOKED_UP)

    def lose_views(self, flow: Flow, event: str) -> None:
        for view in flow.views:
            self.lose(view, event)
            if not flow.sources:
                self.unread.add(view.path)

    def escape(self, flow: Flow, event: str) -> None:
        """Gives up on all that `flow` holds. `event` continues "it ...", as "reaches an output"."""
        self.refuse(flow, f"{'a sum over its units' if flow.pooled else 'it'} {event}")
        self.lose_views(flow, event)
