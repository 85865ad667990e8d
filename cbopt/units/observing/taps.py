"""Taps: the sums of what a weight reads, and how they add up to the statistics of a group."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.meshes import replicated
from cbopt.units.layout import Group
from cbopt.units.observing.marks import Factor, Mark, Picks
from cbopt.units.program import grids
from cbopt.units.program.grids import Grid
from cbopt.units.stats import ActivationStats, feature_sums


class Mask(NamedTuple):
    """The examples that count for one group.

    Attributes:
        values: None if all do.
        in_order: whether the activations still have their examples in the order of the mask.
        step: inside a scan over time, the mask of this step.
    """

    values: jax.Array | None
    in_order: bool = True
    step: jax.Array | None = None

    def by_step(self, length: int) -> jax.Array | None:
        """With time first, if it has a batch axis and a time axis, and their lengths tell which."""
        if self.values is None or self.values.ndim != 2 or self.values.shape.count(length) != 1:
            return None
        return jnp.moveaxis(self.values, self.values.shape.index(length), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tap:
    """Sums for each feature that a weight read. `mark.units` has their shape.

    Attributes:
        origin: the mark of that weight, by which a scan around it knows its own.
        misfit: why the mask did not fit, so that all examples were counted; or empty.
    """

    sums: ActivationStats
    mark: Mark
    origin: int = dataclasses.field(metadata={"static": True})
    misfit: str = dataclasses.field(metadata={"static": True})


def measure(h: jax.Array, mark: Mark, origin: int, features: set[int], mask: Mask) -> Tap:
    """Sums `h` over all the axes along which `mark` is constant. `features` are not examples."""
    units = mark.units
    if mark.factor is not None:
        h, units, features = _through(mark.factor, h, units, sorted(features))
    kept = sorted(grids.varying(units))
    examples = [axis for axis in range(h.ndim) if axis not in features and axis not in kept]
    where = _aligned(mask, h.shape, examples, mark)
    if mark.picks is None:
        sums, units = feature_sums(h, kept, where), units.squeeze()
    else:
        sums, units = _by_expert(mark.picks, h, kept, where), units.squeeze()
        units = np.where(units, np.add.outer(mark.picks.offsets, units), 0)
    misfit = _misfit(mask, h.shape, examples, mark) if where is None else ""
    return Tap(jax.tree.map(replicated, sums), Mark(mark.group, units), origin, misfit)


def _through(
    factor: Factor, x: jax.Array, rows: Grid, features: list[int]
) -> tuple[jax.Array, Grid, set[int]]:
    """What a merged adapter's second factor would read, with its units and feature axis."""
    rows = np.broadcast_to(rows, [n if a in features else 1 for a, n in enumerate(x.shape)])
    rows = rows.reshape([x.shape[axis] for axis in features])
    x, matrix = (jax.lax.stop_gradient(a).astype(jnp.float32) for a in (x, factor.matrix))
    first = jnp.pad(matrix, ((1, 0), (0, 0)))[rows]
    h = jnp.tensordot(x, first, (features, list(range(len(features)))))
    return h, grids.along(factor.units, h.ndim - 1, h.ndim), {h.ndim - 1}


def _by_expert(
    picks: Picks, h: jax.Array, kept: list[int], where: jax.Array | None
) -> ActivationStats:
    """`feature_sums` for each expert, over the examples that it was chosen for."""
    axes = sorted(grids.varying(picks.places) | set(kept))
    places = [axes.index(axis) for axis in axes if axis not in kept]
    chosen = picks.chosen
    if jax.sharding.get_abstract_mesh().explicit_axes:  # JAX gathers as if the mesh were Auto.
        chosen = jax.sharding.reshard(chosen, jax.P())
    experts = jnp.take(chosen, picks.places.ravel() - 1)

    def gathered(sums: jax.Array) -> jax.Array:
        rows = jnp.moveaxis(sums, places, range(len(places)))
        rows = rows.reshape(-1, *rows.shape[len(places) :])
        return _segment_sums(replicated(rows), experts, len(picks.offsets))

    return jax.tree.map(gathered, feature_sums(h, axes, where))


def _segment_sums(rows: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """By a product. On a GPU a scatter adds in any order, so replicas could disagree."""
    members, is_finite = jax.nn.one_hot(segments, count, dtype=rows.dtype), jnp.isfinite(rows)
    # A product would spread one value that is not finite to all segments.
    sums, gaps = (
        jnp.tensordot(members, x, (0, 0), precision="highest")
        for x in (jnp.where(is_finite, rows, 0), (~is_finite).astype(rows.dtype))
    )
    return jnp.where(gaps > 0, jnp.nan, sums)


def _aligned(
    mask: Mask, shape: tuple[int, ...], examples: list[int], mark: Mark
) -> jax.Array | None:
    """`mask` on the leading example axes of the activations, which may be flattened into one."""
    if mask.values is None:
        return None
    values, lengths = mask.values, tuple(shape[axis] for axis in examples)
    # A token that chose several experts has an axis for them after its own.
    flat = lengths if mark.picks is None else lengths[:1]
    if mask.in_order and (lengths[: values.ndim] == values.shape or flat == (values.size,)):
        covered = examples[: values.ndim if lengths[: values.ndim] == values.shape else 1]
        return values.reshape([n if axis in covered else 1 for axis, n in enumerate(shape)])
    if mask.in_order and mask.step is not None and lengths[:1] == mask.step.shape:
        return mask.step.reshape([n if axis == examples[0] else 1 for axis, n in enumerate(shape)])
    return None


def _misfit(mask: Mask, shape: tuple[int, ...], examples: list[int], mark: Mark) -> str:
    if mask.values is None:
        return ""
    values, lengths = mask.values, tuple(shape[axis] for axis in examples)
    order = "" if mask.in_order else " and sorted by expert"
    return (
        f"The mask has shape {values.shape}, but the activations of group {mark.group!r} have "
        f"shape {shape}, with examples along {lengths}{order}. A mask must match the first of "
        "those axes. Let `where` return a dict from group names to masks, with None for a group "
        "that needs none, such as one after pooling."
    )


def pool(group: Group, taps: Sequence[Tap]) -> ActivationStats:
    """Adds up the taps of one group, unit by unit."""
    count = math.prod(group.shape)
    units = np.concatenate([tap.mark.units.ravel() for tap in taps])

    def total(*sums: jax.Array) -> jax.Array:
        flat = jnp.concatenate([x.ravel() for x in sums])
        return _by_unit(flat, units, count).reshape(group.shape)

    return jax.tree.map(total, *(tap.sums for tap in taps))


def _by_unit(values: jax.Array, units: np.ndarray, count: int) -> jax.Array:
    # Nearly always the features run through the units in blocks, and a reshape beats a gather.
    block = max(1, int(np.argmax(units != units[0])))
    run = np.arange(1, count + 1).repeat(block)
    if len(units) % len(run) == 0 and (units.reshape(-1, len(run)) == run).all():
        return values.reshape(-1, count, block).sum((0, 2))
    # A row for each unit with the places of its features, and then the place of a zero.
    places = np.flatnonzero(units)
    places = places[np.argsort(units[places], kind="stable")]
    lengths = np.bincount(units[places] - 1, minlength=count)
    table = np.full((count, lengths.max()), len(units))
    table[np.arange(lengths.max()) < lengths[:, None]] = places
    return jnp.append(values, 0)[table].sum(1)
