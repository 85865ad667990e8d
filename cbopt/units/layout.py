"""Declared units, checked against a parameter tree and with every size made explicit."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt.units.declare import Axis, Kind, Units


@dataclasses.dataclass(frozen=True)
class Span:
    """An `Axis` on a tensor of known shape. All its axes are nonnegative."""

    path: str
    shape: tuple[int, ...]
    axis: int
    block: int
    start: int
    stop: int
    stack: tuple[int, ...]
    size: int
    init: jax.nn.initializers.Initializer | None = None
    multiplies: bool = False

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.stack)

    @property
    def repeats(self) -> int:
        """How many times the span runs through all the units."""
        return (self.stop - self.start) // (self.block * self.size)


@dataclasses.dataclass(frozen=True)
class Group:
    """A `Units` on a known tree."""

    name: str
    incoming: tuple[Span, ...]
    outgoing: tuple[Span, ...]
    attached: tuple[Span, ...]
    kind: Kind = "neuron"

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.incoming + self.attached + self.outgoing

    @property
    def size(self) -> int:
        return self.incoming[0].size

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with one entry for each unit: the stack, then the units."""
        return (*self.incoming[0].stack_shape, self.size)


def check_units(units: Mapping[str, Units]) -> None:
    """Checks all that can be checked without the parameters."""
    if not isinstance(units, Mapping) or not units:
        raise ValueError(
            "units must be a non-empty mapping from names to cbopt.Units, such as "
            f"{{'hidden': cbopt.Units(...)}} or the result of cbopt.find_units; got {units!r}."
        )
    for name, group in units.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(
                f"The group name {name!r} becomes a checkpoint key, so it must be a non-empty "
                "string without dots. Use '/' or '_' to separate its parts."
            )
        if not isinstance(group, Units):
            raise ValueError(f"units[{name!r}] must be a cbopt.Units; got {group!r}.")


def resolve(units: Mapping[str, Units], params: PyTree) -> dict[str, Group]:
    """The groups in order of name. Needs only the shapes and dtypes of `params`."""
    check_units(units)
    leaves = leaves_by_path(params)
    return {name: _group(name, units[name], leaves) for name in sorted(units)}


def _group(name: str, units: Units, leaves: Mapping[str, Any]) -> Group:
    roles = [
        [_span(name, axis, leaves) for axis in axes]
        for axes in (units.incoming, units.outgoing, units.attached)
    ]
    # At least 1, so that a block wider than its span is reported as not dividing it.
    size = units.size or max(1, min(span.repeats for spans in roles for span in spans))
    incoming, outgoing, attached = (
        tuple(dataclasses.replace(span, size=size) for span in spans) for spans in roles
    )
    group = Group(name, incoming, outgoing, attached, units.kind)
    for span in group.spans:
        if (span.stop - span.start) % (span.block * size):
            raise ValueError(
                f"Group {name!r} has {size} units, but axis {span.axis} of {span.path!r} (shape "
                f"{span.shape}) spans {span.stop - span.start} entries, which is no multiple of "
                f"block × size = {span.block} × {size}. Check the axis of each tensor, and block, "
                "start, stop and size."
            )
        if span.stack_shape != group.shape[:-1]:
            raise ValueError(
                f"Group {name!r}: {span.path!r} is stacked as {span.stack_shape}, but "
                f"{group.incoming[0].path!r} as {group.shape[:-1]}. Give every Axis of a group "
                "stack axes of the same lengths."
            )
    for first, second in itertools.combinations(group.spans, 2):
        if _overlap(first, second):
            raise ValueError(
                f"Group {name!r} names axis {first.axis} of {first.path!r} twice. If it is both "
                "incoming and outgoing (tied weights), it cannot be both redrawn and zeroed: "
                "leave the group out. Otherwise remove one of the two."
            )
    return group


def _overlap(a: Span, b: Span) -> bool:
    return (a.path, a.axis) == (b.path, b.axis) and a.start < b.stop and b.start < a.stop


def _span(name: str, axis: Axis, leaves: Mapping[str, Any]) -> Span:
    """The span of `axis`, as that of a group with one unit."""
    if axis.path not in leaves:
        raise ValueError(
            f"Group {name!r}: the parameters have no leaf {axis.path!r}. The nearest paths are "
            f"{nearest(axis.path, leaves)}. The optimizer, and the first argument of find_units' "
            "and observe's function, must be the same tree. If the tensor is not trained, drop the "
            "group. If optax.masked or optax.partition hides it, put that in the inner optimizer."
        )
    leaf = leaves[axis.path]
    where = f"Group {name!r}: {axis.path!r}"
    if not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.floating):
        kind = getattr(leaf, "dtype", type(leaf).__name__)
        raise ValueError(f"{where} must be an array of real floats, not {kind}. Leave it out.")
    shape = tuple(leaf.shape)
    if 0 in shape:
        raise ValueError(f"{where} is empty, with shape {shape}. Leave it out.")
    for index in (axis.axis, *axis.stack):
        if not -len(shape) <= index < len(shape):
            raise ValueError(
                f"{where} has shape {shape}, so it has no axis {index}. "
                f"Use an axis from {-len(shape)} to {len(shape) - 1}."
            )
    unit_axis, *stack = (index % len(shape) for index in (axis.axis, *axis.stack))
    if len({unit_axis, *stack}) <= len(stack):
        raise ValueError(
            f"{where} has axis={axis.axis} and stack={axis.stack}. Name each axis only once."
        )
    stop = shape[unit_axis] if axis.stop is None else axis.stop
    if not axis.start < stop <= shape[unit_axis]:
        raise ValueError(
            f"{where} has {shape[unit_axis]} entries along axis {unit_axis}, so it has no span "
            f"from start={axis.start} to stop={stop}. Correct start and stop."
        )
    return Span(
        axis.path,
        shape,
        unit_axis,
        axis.block,
        axis.start,
        stop,
        (*stack,),
        1,
        axis.init,
        axis.multiplies,
    )
