"""Tells the weights of dead units from those that the data merely did not call on.

Neither kind gets a gradient. But a dead unit is idle on two sides, in the tensor that computes it
and in the one that reads it, and a row of an embedding or a class of a head on one side only.
"""

import collections
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from cbopt._core.meshes import replicated
from cbopt.plasticity.shards import put


def of_dead_units(used: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """By path, a mask of the dead units' entries, from a mask of those that got a gradient."""
    by_length = collections.defaultdict(list)
    for path, mask in used.items():
        for axis, length in enumerate(mask.shape):
            idle = ~replicated(mask.any(_all_but(axis, mask.ndim)))
            # A tensor that is idle as a whole is out of use, like another task's head.
            by_length[length].append((path, axis, idle & ~idle.all()))
    dead = {path: jnp.zeros_like(mask) for path, mask in used.items()}
    for entries in by_length.values():
        paths, axes, patterns = zip(*entries, strict=True)
        ranks = jnp.array([used[path].ndim for path in paths])
        sides, idle = jnp.array(axes) - ranks, jnp.stack(patterns)
        same = (idle[:, None] == idle[None]).all(-1)
        is_matrix = (ranks > 1)[None]
        paired = (same & (sides[:, None] != sides[None]) & is_matrix & is_matrix.T).any(1)
        found = (same & paired[None]).any(1, keepdims=True) & idle  # with biases and scales
        for path, axis, units in zip(paths, axes, found, strict=True):
            entries_of_units = jnp.expand_dims(units, _all_but(axis, used[path].ndim))
            dead[path] = put(entries_of_units, True, dead[path])
    return dead


def _all_but(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(other for other in range(rank) if other != axis)
