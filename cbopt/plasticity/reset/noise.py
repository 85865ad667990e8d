"""Random tensors whose entries are a hash of a seed and their own position.

XLA fuses the hash into whatever consumes it, so a draw needs no memory, and each device computes
its own part. `jax.random` on a CPU writes several temporaries of the tensor's size.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.rounding import axis_steps, scramble
from cbopt.plasticity.shards import Shard


def check_key(key: jax.Array) -> None:
    dtype, shape = getattr(key, "dtype", None), jnp.shape(key)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (dtype == jnp.uint32 and len(shape) == 1):
        raise ValueError(
            f"key must be one JAX random key, such as jax.random.key(0); got {key!r}. One will "
            "do for a vmap over networks. If they start alike, build it all inside the vmap."
        )


def seed_from(key: jax.Array) -> jax.Array:
    """Two uint32 words: unlike a typed key, they suit every checkpoint format."""
    return jax.random.bits(key, (2,), jnp.uint32)


def seed_for(key: jax.Array, params: PyTree) -> jax.Array:
    """A seed of this network's own, so that runs which share a key do not share their draws.

    It goes by the weights' signs, which neither their dtype nor their sharding changes.
    """
    seed = seed_from(key)
    for weight in filter(trees.is_trainable, leaves_by_path(params).values()):
        seed = _with_signs(seed, weight)
    return seed


@jax.jit
def _with_signs(seed: jax.Array, weight: jax.Array) -> jax.Array:
    codes = scramble(_positions(weight) + seed[1])
    return seed + jnp.where(weight < 0, codes, jnp.uint32(0)).sum(dtype=jnp.uint32)


def as_key(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def split(seed: jax.Array, count: int) -> jax.Array:
    """`count` independent seeds, as rows."""
    return jax.random.key_data(jax.random.split(as_key(seed), count))


def reseeded(state: Any) -> Any:
    """A state whose `seed` is the first of `split`. Draws take the later ones."""
    return state._replace(seed=split(state.seed, 1)[0])


def uniform(seed: jax.Array, like: jax.Array, shard: Shard | None = None) -> jax.Array:
    """Float32 values in (-1, 1), with the shape and sharding of `like`."""
    bits = scramble(scramble(_positions(like, shard) ^ seed[0]) + seed[1])
    odd = (bits >> 8 | 1).astype(jnp.int32)  # so that the values are symmetric and never ±1
    return odd.astype(jnp.float32) * 2.0**-23 - 1


def normal(seed: jax.Array, like: jax.Array, shard: Shard | None = None) -> jax.Array:
    return math.sqrt(2) * jax.lax.erf_inv(uniform(seed, like, shard))


def _positions(like: jax.Array, shard: Shard | None = None) -> jax.Array:
    position = jnp.zeros_like(like, jnp.uint32)
    for steps in axis_steps(like.shape if shard is None else shard.whole_shape):
        position += steps if shard is None else shard.local(steps)
    return position
