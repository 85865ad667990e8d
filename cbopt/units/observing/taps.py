"""Taps: the sums of what a weight reads, and how they add up to the statistics of a group."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.meshes import replicated
from cbopt.units.layout import Group, Span
from cbopt.units.program import grids
from cbopt.units.program.grids import Grid
from cbopt.units.stats import ActivationStats, feature_sums


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """For each entry of an array, its unit in `group`: the flat index plus 1, or 0 for none.

    Inside scans over a stack, `units` is that of their first steps.
    """

    group: str
    units: Grid


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tap:
    """Sums for each feature that a weight read. `mark.units` has their shape.

    Attributes:
        origin: the mark of that weight, by which a scan around it knows its own.
    """

    sums: ActivationStats
    mark: Mark
    origin: int = dataclasses.field(metadata={"static": True})


def span_units(span: Span) -> Grid:
    """The units of the entries of a parameter, as in `Mark`."""
    ndim = len(span.shape)
    offset = np.arange(span.shape[span.axis]) - span.start
    inside = grids.along((offset >= 0) & (offset < span.stop - span.start), span.axis, ndim)
    copy = np.zeros((), int)
    for axis in span.stack:
        copy = copy * span.shape[axis] + grids.along(np.arange(span.shape[axis]), axis, ndim)
    unit = grids.along(offset // span.block % span.size, span.axis, ndim)
    return np.where(inside, copy * span.size + unit + 1, 0)


def measure(
    h: jax.Array, mark: Mark, origin: int, features: set[int], mask: jax.Array | None
) -> Tap:
    """Sums `h` over all the axes along which `mark` is constant. `features` are not examples."""
    kept = sorted(grids.varying(mark.units))
    examples = [axis for axis in range(h.ndim) if axis not in features and axis not in kept]
    where = None if mask is None else _aligned(mask, h.shape, examples, mark.group)
    sums = jax.tree.map(replicated, feature_sums(h, kept, where))
    return Tap(sums, Mark(mark.group, mark.units.squeeze()), origin)


def _aligned(mask: jax.Array, shape: tuple[int, ...], examples: list[int], name: str) -> jax.Array:
    """`mask` on the leading example axes of the activations, which may be flattened into one."""
    lengths = tuple(shape[axis] for axis in examples)
    if lengths[: mask.ndim] == mask.shape:
        covered = examples[: mask.ndim]
    elif lengths == (mask.size,):
        covered = examples
    else:
        raise ValueError(
            f"The mask has shape {mask.shape}, but the activations of group {name!r} have shape "
            f"{shape}, with examples along {lengths}. A mask must match the first of those axes. "
            "Let `where` return a dict from group names to masks, with None for a group that "
            "needs none, such as one after pooling."
        )
    return mask.reshape([n if axis in covered else 1 for axis, n in enumerate(shape)])


def pool(group: Group, taps: Sequence[Tap]) -> ActivationStats:
    """Adds up the taps of one group, unit by unit."""
    count = math.prod(group.shape)
    units = np.concatenate([tap.mark.units.ravel() for tap in taps])

    def total(*sums: jax.Array) -> jax.Array:
        flat = jnp.concatenate([x.ravel() for x in sums])
        return _by_unit(flat, units, count).reshape(group.shape)

    return jax.tree.map(total, *(tap.sums for tap in taps))


def _by_unit(values: jax.Array, units: np.ndarray, count: int) -> jax.Array:
    # Nearly always the features run through the units in blocks, and a reshape beats a scatter.
    block = max(1, int(np.argmax(units != units[0])))
    run = np.arange(1, count + 1).repeat(block)
    if len(units) % len(run) == 0 and (units.reshape(-1, len(run)) == run).all():
        return values.reshape(-1, count, block).sum((0, 2))
    return jax.ops.segment_sum(values, units, count + 1)[1:]
