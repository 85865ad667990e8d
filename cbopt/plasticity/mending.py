"""Mends an optimizer's state where weights were reset."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.validation import check_choice
from cbopt.plasticity.shards import Shard, put
from cbopt.plasticity.state_map import Slot
from cbopt.plasticity.state_roles import Role

RESTARTED = (Role.ANCHOR, Role.FRESH, Role.HISTORY)


class Region(NamedTuple):
    """Reset entries of one tensor. Both masks broadcast against it.

    Attributes:
        reset: the entries that were reset.
        peers: the entries whose mean is typical.
        axes: the axes along which that mean is taken.
    """

    reset: jax.Array
    peers: jax.Array
    axes: tuple[int, ...]


def check_moments(moments: str) -> None:
    check_choice(("typical", "zero", "keep"), moments=moments)


def mend(slot: Slot, leaf: jax.Array, regions: Sequence[Region], shard: Shard) -> jax.Array:
    """Clears a first moment, or makes a second moment typical."""
    if slot.role is Role.FIRST:
        return put(_union(regions), 0, leaf)
    moment = leaf.reshape(slot.shape)
    for region in regions:
        # A factor that is shared by units, or by the copies in a stack, is not one unit's own.
        if all(n in (1, own) for n, own in zip(region.reset.shape, slot.shape, strict=True)):
            moment = _typical(moment, region, shard)
    return moment.reshape(leaf.shape)


def restart(
    slot: Slot, leaf: jax.Array, initial: jax.Array, regions: Sequence[Region], happened: jax.Array
) -> jax.Array:
    """Takes the reset entries, or a history as a whole, from the optimizer's initial state."""
    mask = happened if slot.role is Role.HISTORY else _union(regions)
    return put(mask, initial, leaf)


def _union(regions: Sequence[Region]) -> jax.Array:
    return functools.reduce(jnp.logical_or, (region.reset for region in regions))


def _typical(moment: jax.Array, region: Region, shard: Shard) -> jax.Array:
    wide = moment.astype(jnp.promote_types(moment.dtype, jnp.float32))
    total = shard.sum(put(~region.peers, 0, wide), region.axes)
    count = shard.sum(region.peers.astype(wide.dtype), region.axes)
    # With no peers left the old values are the best guess there is.
    return put(region.reset & (count > 0), total / jnp.maximum(count, 1), moment)
