"""Equal layers as one stack, so that a program grows with their kinds and not with their number.

XLA compiles every operation on its own, and a CPU pays for each on every call, even in a branch
that is not taken.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.meshes import may_shard_unseen
from cbopt._core.paths import PyTree
from cbopt.plasticity.shards import Shard

T = TypeVar("T")
MOST_ENTRIES = 1 << 14
"""Stacking copies. Beyond this size of a tensor, the copy costs more than its operations."""


def sorts(items: Iterable[T], likeness: Callable[[T], Hashable]) -> list[list[T]]:
    """`items` in lists of equal likeness, in their order."""
    found = collections.defaultdict(list)
    for item in items:
        found[likeness(item)].append(item)
    return list(found.values())


def signature(tree: PyTree) -> Hashable:
    """Equal for trees that can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(jax.typeof, leaves)


def is_whole(tensor: jax.Array, shard: Shard) -> bool:
    """Whether it is surely not split. A stack would hand one member's sharding to all."""
    is_split = shard.mesh_axes or any(jax.typeof(tensor).sharding.spec)
    return not is_split and not may_shard_unseen()


def is_small(tensor: jax.Array, shard: Shard) -> bool:
    return math.prod(shard.shape) <= MOST_ENTRIES and is_whole(tensor, shard)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """One tree with a new leading axis. A single tree stays as it is."""
    return trees[0] if len(trees) == 1 else jax.tree.map(_stacked, *trees)


def _stacked(*leaves: Any) -> Any:
    if all(isinstance(leaf, np.generic) for leaf in leaves):
        return np.stack(leaves)
    if all(leaf is leaves[0] for leaf in leaves):
        return jax.lax.broadcast(leaves[0], (len(leaves),))
    return jnp.stack(leaves)


def indices(count: int) -> list[jax.Array]:
    """0, 1, ... for `unstack`. Let both branches of a condition return them.

    XLA then does not know their values, and compiles one slice for all and not one for each.
    """
    return [jnp.uint32(index) for index in range(count)]


def unstack(tree: PyTree, at: Sequence[jax.Array]) -> list[PyTree]:
    return [_member(tree, index) for index in at]


@jax.jit
def _member(tree: PyTree, index: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tree)
