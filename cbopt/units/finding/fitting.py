"""From tables of who owns each slice to the `Axis` descriptions that say exactly the same."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from cbopt.units.declare import Axis, Units
from cbopt.units.finding import reasons
from cbopt.units.finding.grouping import Table
from cbopt.units.finding.wiring import Role
from cbopt.units.program import grids

Shape = tuple[int, ...]


def fit(tables: Sequence[Table], shapes: Mapping[str, Shape]) -> tuple[Units, Shape] | str:
    """The group that the tables describe and its shape, or why `Axis` cannot express it."""
    tables = sorted(tables, key=lambda table: table.path)
    reference = grids.compact(next(t.units for t in tables if t.role == "incoming"))
    for axis in sorted(grids.varying(reference), reverse=True):
        order = _order(reference, axis)
        if order is not None and (units := _fit_in_order(tables, order)):
            return _for_each_expert(units, order.shape, tables, shapes)
    return reasons.SINGLE if len(grids.distinct(reference)) == 1 else reasons.NO_FIT


def _for_each_expert(
    units: Units, shape: Shape, tables: Sequence[Table], shapes: Mapping[str, Shape]
) -> tuple[Units, Shape]:
    """Makes a stack of the experts, if the one that computes a feature always reads it too.

    Otherwise a unit is one neuron of every expert.
    """
    axis = {(t.role, t.path): t.experts for t in tables}
    length = {key: None if a is None else shapes[key[1]][a] for key, a in axis.items()}
    needed = {count for (role, _), count in length.items() if role != "attached"}
    if len(needed) > 1 or (count := needed.pop()) is None:
        return units, shape

    def stacked(role: Role) -> list[Axis]:
        return [
            dataclasses.replace(span, stack=(*span.stack, experts))
            for span in getattr(units, role)
            if (experts := axis[role, span.path]) is not None and length[role, span.path] == count
        ]

    roles = stacked("incoming"), stacked("outgoing"), stacked("attached")
    return Units(*roles, size=units.size), (*shape[:-1], count, shape[-1])


def _order(reference: np.ndarray, axis: int) -> np.ndarray | None:
    """The units as `stack + (size,)`, if `axis` counts them and the other axes stack them."""
    stack = [n for a, n in enumerate(reference.shape) if a != axis and n > 1]
    rows = np.moveaxis(reference, axis, -1).reshape(*stack, -1)
    names, starts = np.unique(rows[(0,) * len(stack)], return_index=True)
    order = rows[..., np.sort(starts[names != 0])]
    is_distinct = order.all() and len(grids.distinct(order)) == order.size
    return order if is_distinct and order.shape[-1] > 1 else None


def _fit_in_order(tables: Sequence[Table], order: np.ndarray) -> Units | None:
    roles: dict[str, list[Axis]] = {"incoming": [], "outgoing": [], "attached": []}
    for table in tables:
        axes = _axes(table, order)
        if not axes and table.role != "attached":
            return None
        # Units are what a layer sums over. Ensemble members are not, so they are the stack.
        if table.role == "outgoing" and axes[0].axis not in table.summed:
            return None
        roles[table.role] += axes
    # A recurrent weight computes and reads its units along different axes. Tied weights do not.
    if {(a.path, a.axis) for a in roles["incoming"]} & {
        (a.path, a.axis) for a in roles["outgoing"]
    }:
        return None
    return Units(roles["incoming"], roles["outgoing"], roles["attached"], size=order.shape[-1])


def _axes(table: Table, order: np.ndarray) -> list[Axis]:
    """The spans that hold exactly the table's slices, or none if there are no such spans."""
    units = grids.compact(table.units)
    by_name = np.argsort(order, axis=None)
    rank = np.searchsorted(order.ravel(), units, sorter=by_name).clip(max=order.size - 1)
    owned = order.ravel()[by_name[rank]] == units
    if (owned != (units != 0)).any():
        return []
    # Counted from 1, each index of a unit's place in `order` must follow one axis of the table.
    *copies, index = (
        np.where(owned, i + 1, 0) for i in np.unravel_index(by_name[rank], order.shape)
    )
    index = grids.compact(index)
    if len(grids.varying(index)) != 1:
        return []
    (axis,) = grids.varying(index)
    stack = []
    for copy, length in zip(copies, order.shape[:-1], strict=True):
        along = grids.collapse(copy, [axis])
        along = None if along is None else grids.compact(along)
        if along is None or len(grids.varying(along)) != 1:
            return []
        if along.ravel().tolist() != list(range(1, length + 1)):
            return []
        stack += [table.axes[a] for a in grids.varying(along)]
    return [
        Axis(table.path, table.axes[axis], block=block, start=start, stop=stop, stack=(*stack,))
        for block, start, stop in _spans(index.ravel(), order.shape[-1])
    ]


def _spans(index: np.ndarray, size: int) -> list[tuple[int, int, int | None]]:
    """Reads `index` as runs through 1, ..., size in blocks, with zeros between the runs."""
    spans: list[tuple[int, int, int]] = []
    position = 0
    while index[position:].any():
        position += int(np.argmax(index[position:] != 0))
        block = int(np.argmax(index[position:] != 1))
        run = np.arange(1, size + 1).repeat(block)
        if not block or not np.array_equal(index[position : position + len(run)], run):
            return []
        continues = spans and (spans[-1][0], spans[-1][2]) == (block, position)
        start = spans.pop()[1] if continues else position
        position += len(run)
        spans.append((block, start, position))
    return [(block, start, None if stop == len(index) else stop) for block, start, stop in spans]
