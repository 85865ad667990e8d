"""Mends one leaf of a state, where its parameter was reset."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core import blocks, storage
from cbopt._core.blocks import Blocks
from cbopt._core.leaves import Stored
from cbopt._core.storage import widen
from cbopt.plasticity import stacking
from cbopt.plasticity.conditionals import when
from cbopt.plasticity.moments.roles import Role
from cbopt.plasticity.moments.slots import Slot
from cbopt.plasticity.shards import Shard, Window, put

_OUTLIER_RATIO = 1e10  # A second moment this far above most of its peers is not typical.


class Region(NamedTuple):
    """Reset entries of one tensor. Both masks broadcast against it.

    Attributes:
        reset: the entries that were reset.
        peers: the entries whose mean is typical.
        axes: the axes along which that mean is taken.
        window: a range that holds all reset entries, if the rest should not be touched.
    """

    reset: jax.Array
    peers: jax.Array
    axes: tuple[int, ...]
    window: Window | None = None

    def cut(self, x: Any) -> Any:
        return x if self.window is None else self.window.cut(x)

    def put(self, new: Any, old: jax.Array, only: jax.Array | bool = True) -> jax.Array:
        """`old`, with `new` in the reset entries that `only` marks."""
        part = put(self.cut(self.reset) & self.cut(only), self.cut(new), self.cut(old))
        if self.window is None or part.shape == old.shape:
            return part
        return jax.lax.dynamic_update_slice_in_dim(old, part, self.window.start, self.window.axis)


def union(regions: Sequence[Region]) -> jax.Array:
    return functools.reduce(jnp.logical_or, (region.reset for region in regions))


def _put_all(regions: Sequence[Region], new: Any, old: jax.Array) -> jax.Array:
    return functools.reduce(lambda old, region: region.put(new, old), regions, old)


def mend(
    slot: Slot,
    leaf: Stored,
    regions: Sequence[Region],
    shard: Shard,
    weights: tuple[jax.Array, jax.Array],
    keep: ArrayLike | None,
) -> Stored:
    """`weights` are the tensor before and after the reset, which kept the share `keep` of it."""
    if isinstance(leaf, Blocks):
        mended = mend(slot, blocks.decode(leaf), regions, shard, weights, keep)
        return blocks.encode(jnp.asarray(mended), leaf.codes.dtype)
    if slot.role in (Role.WEIGHTS, Role.ANCHOR):
        before, after = map(widen, weights)
        value = after if keep is None else after + keep * (widen(leaf) - before)
        return _put_all(regions, value, leaf)
    if slot.role is Role.OFFSET and keep is not None:
        return _put_all(regions, keep * widen(leaf), leaf)
    if slot.role in (Role.FIRST, Role.OFFSET):
        return _put_all(regions, 0, leaf)
    is_packed = slot.role is Role.PACKED
    moment = (storage.unpack_squares if is_packed else widen)(leaf).reshape(slot.shape)
    for region in regions:
        # A factor that is shared by units, or by the copies in a stack, is not one unit's own.
        if all(n in (1, own) for n, own in zip(region.reset.shape, slot.shape, strict=True)):
            typical, count = _typical(moment, region, shard)
            # With no peers left the old values are the best guess there is.
            moment = region.put(typical, moment, count > 0)
    moment = moment.reshape(leaf.shape)
    if jnp.issubdtype(leaf.dtype, jnp.integer):
        moment = jnp.ceil(moment)  # Too small a second moment is the greater harm.
    return storage.pack_squares(moment, leaf.dtype) if is_packed else moment.astype(leaf.dtype)


def _typical(moment: jax.Array, region: Region, shard: Shard) -> tuple[jax.Array, jax.Array]:
    """The mean over the peers, and their number."""
    # For a small tensor, a conditional takes longer to compile than the passes that it saves.
    if stacking.is_small(moment, shard):
        return _without_outliers(moment, region, shard)
    number = shard.sum(region.peers.astype(moment.dtype), region.axes)
    if region.window and moment.ndim == 2:  # A product needs no masked copy of the matrix.
        flags, axes = region.peers.astype(moment.dtype).ravel(), ((region.axes, (0,)), ((), ()))
        total = jax.lax.dot_general(moment, flags, axes, precision="highest")
        total = jnp.expand_dims(total, region.axes)
    else:
        total = shard.sum(put(~region.peers, 0, moment), region.axes)
    plain = total / jnp.maximum(number, 1), jnp.zeros_like(total) + number
    return when(~(plain[0] < 1), lambda _: _without_outliers(moment, region, shard), plain)


def _without_outliers(
    moment: jax.Array, region: Region, shard: Shard
) -> tuple[jax.Array, jax.Array]:
    """One spike in a gradient would freeze every later unit. Only a mean over 1 can hide one."""
    finite = region.peers & jnp.isfinite(moment)
    small = finite & (moment < shard.max(put(~finite, 0, moment), region.axes) / _OUTLIER_RATIO)
    votes = jnp.where(small & (moment > 0), 1, jnp.where(finite, -3, 0)).astype(moment.dtype)
    excess, votes = _sums([put(~region.peers, 0, moment - 1), votes], region.axes, shard)
    are_outliers = ~(excess < 0) & (votes >= 0)  # Three quarters are small.
    kept = small | (finite & ~are_outliers)
    total, number = _sums([put(~kept, 0, moment), kept.astype(moment.dtype)], region.axes, shard)
    return total / jnp.maximum(number, 1), number


def _sums(terms: list[jax.Array], axes: tuple[int, ...], shard: Shard) -> list[jax.Array]:
    if not stacking.is_small(terms[0], shard):
        return [shard.sum(x, axes) for x in terms]
    # One loop for all compiles faster, though it does not vectorise.
    zeros = [x.dtype.type(0) for x in terms]
    sums = jax.lax.reduce(terms, zeros, lambda a, b: [*map(jnp.add, a, b)], axes)
    return [jnp.expand_dims(x, axes) for x in sums]
