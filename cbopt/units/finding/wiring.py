"""The record of one pass over a program: its wires, where they meet, and the weights on them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from cbopt.units.finding.flow import Flow, View
from cbopt.units.program import grids
from cbopt.units.program.grids import Grid

Role = Literal["incoming", "outgoing", "attached"]
Pairs = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Layer:
    """One product of a weight with data. `source` is its own bit, `upstream` those of its data."""

    wires: range
    source: int
    upstream: int
    paths: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Claim:
    """One use of a parameter: which slice of it serves which wire.

    Attributes:
        axes: the parameter's axes that tell the slices apart.
        summed: those of them that the use sums over.
        slices: flat indices over `axes`.
        wires: the wire of each slice, or 0.
    """

    axes: tuple[int, ...]
    summed: frozenset[int]
    slices: np.ndarray
    wires: np.ndarray


class Wiring:
    """Wires are numbered from 1, layer by layer.

    Attributes:
        shapes: those of the parameters.
        layers: in the order of their wires.
        joins: pairs of wires that belong to one unit.
        couplings: pairs of wires that are normalised together.
        normalised: wires that are normalised by their own moments, as in a batch norm.
        running: wires whose running averages are outputs.
        claims: the uses of each parameter in each role.
        unsafe: wires that must not be reset, with the reason.
        strays: the parameters that also have a use which no claim describes, with the reason.
        unread: the strays that were still pure weights there, so worth telling the user about.
        unfrozen: the parameters that some layer uses outside `stop_gradient`.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.layers: list[Layer] = []
        self.joins: list[Pairs] = []
        self.couplings: list[Pairs] = []
        self.normalised: list[np.ndarray] = []
        self.running: list[np.ndarray] = []
        self.claims: dict[tuple[Role, str], list[Claim]] = {}
        self.unsafe: list[tuple[np.ndarray, str]] = []
        self.strays: dict[str, str] = {}
        self.unread: set[str] = set()
        self.unfrozen: set[str] = set()
        self.wire_count = 1
        self._source_count = 0
        self._layer_of_wire = np.full(1, -1, np.int32)

    def new_source(self) -> int:
        self._source_count += 1
        return 1 << self._source_count

    def new_layer(self, shape: tuple[int, ...], weight: Flow, data: Flow) -> tuple[Layer, Grid]:
        wires = range(self.wire_count, self.wire_count + math.prod(shape))
        self.wire_count = wires.stop
        if wires.stop > len(self._layer_of_wire):
            self._layer_of_wire = np.pad(self._layer_of_wire, (0, wires.stop))
        self._layer_of_wire[wires.start : wires.stop] = len(self.layers)
        paths = frozenset(view.path for view in weight.views if not view.frozen)
        self.unfrozen |= paths
        self.layers.append(Layer(wires, self.new_source(), data.sources, paths))
        return self.layers[-1], np.arange(wires.start, wires.stop).reshape(shape)

    def layer_of(self, wires: np.ndarray) -> np.ndarray:
        """The index of each wire's layer, and -1 for no wire."""
        return self._layer_of_wire[wires]

    def layers_in(self, wires: Grid) -> frozenset[int]:
        return frozenset(np.unique(self.layer_of(wires[wires != 0])).tolist())

    def join(self, a: Grid, b: Grid) -> Grid:
        """Makes one unit of the wires that meet, and gives a wire of it for each entry."""
        if a is b:
            return a
        left, right = np.broadcast_arrays(a, b)
        meet = (left != right) & (left != 0) & (right != 0)
        if meet.any():
            self.joins.append((left[meet], right[meet]))
        return grids.compact(np.asarray(np.maximum(a, b)))

    def couple(self, a: Grid, b: Grid) -> None:
        left, right = np.broadcast_arrays(a, b)
        self.couplings.append((left.ravel(), right.ravel()))

    def claim(
        self,
        role: Role,
        view: View,
        wires: Grid,
        axes: Collection[int] = (),
        summed: Collection[int] = (),
    ) -> None:
        """Records that each entry of `view` serves the wire at its place in `wires`.

        Slices are told apart wherever the wires vary, and along `axes` even if they do not.
        """
        shape = self.shapes[view.path]
        telling = grids.varying(wires) | set(axes)
        indices = {
            axis: index
            for axis, index in enumerate(view.indices)
            if shape[axis] > 1 and (index.size == 1 or grids.varying(index) & telling)
        }
        telling = telling.union(*map(grids.varying, indices.values()))
        present = view.present.any(tuple(grids.varying(view.present) - telling), keepdims=True)
        slices = np.zeros((), int)
        for axis, index in indices.items():
            slices = slices * shape[axis] + index
        present, slices, wires = np.broadcast_arrays(present, slices, wires)
        sums = frozenset(a for a, index in indices.items() if grids.varying(index) & set(summed))
        claim = Claim(tuple(indices), sums, slices[present], wires[present])
        self.claims.setdefault((role, view.path), []).append(claim)

    def refuse(self, flow: Flow, reason: str) -> None:
        """Marks every wire that `flow` depends on as unsafe."""
        if flow.wires is not None:
            self.unsafe.append((flow.wires.ravel(), reason))
        for index in flow.pooled:
            wires = self.layers[index].wires
            self.unsafe.append((np.arange(wires.start, wires.stop), reason))

    def lose_views(self, flow: Flow, event: str) -> None:
        for view in flow.views:
            self.strays.setdefault(view.path, event)
            if not flow.sources:
                self.unread.add(view.path)

    def escape(self, flow: Flow, event: str) -> None:
        """Gives up on all that `flow` holds. `event` continues "it ...", as "reaches an output"."""
        self.refuse(flow, f"{'a sum over its units' if flow.pooled else 'it'} {event}")
        self.lose_views(flow, event)
