"""Stochastic rounding, with noise that depends on the step count and the leaf alone.

So replicas agree, a resumed run has the same bits, and no key is kept. kernels/formats.h does the
same arithmetic.
"""

import math
import zlib
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike


class Dither(NamedTuple):
    """The source of one leaf's noise in one step. The salt is never zero."""

    count: jax.Array  # type: ignore[assignment]
    salt: ArrayLike

    @classmethod
    def of(cls, count: jax.Array, path: str) -> Self:
        return cls(count, np.uint32(zlib.crc32(path.encode()) or 1))

    def noise(self, like: jax.Array, stream: int = 0) -> jax.Array:
        """32 bits for each entry, of which the upper ones are good. Each slot has its own stream.

        A line of random slope and offset makes any two entries independent (Dietzfelbinger, 1996),
        which is all that the mean and variance of a sum of rounding errors depend on.
        """
        seed = scramble(scramble(self.count.astype(jnp.uint32)) + self.salt) + 2 * stream
        slope, offset = scramble(seed + jnp.arange(2, dtype=jnp.uint32))
        return sum(axis_steps(like.shape), jnp.zeros_like(like, jnp.uint32)) * (slope | 1) + offset


def scramble(x: jax.Array) -> jax.Array:
    """A hash of uint32, with the constants of MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> shift) * jnp.uint32(factor)
    return x ^ x >> 16


def axis_steps(shape: tuple[int, ...]) -> list[jax.Array]:
    """An array for each axis. Their sum is each entry's place in memory, and fuses on a mesh."""
    steps = []
    for axis, length in enumerate(shape):
        stride = jnp.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        along = [length if other == axis else 1 for other in range(len(shape))]
        steps.append((jnp.arange(length, dtype=jnp.uint32) * stride).reshape(along))
    return steps


def rounded(x: jax.Array, dtype: DTypeLike, dither: Dither | None, stream: int = 0) -> jax.Array:
    """`x` in `dtype`. With a dither, bfloat16 is right on average."""
    if dither is None or dtype != jnp.bfloat16 or x.dtype == dtype:
        return x.astype(dtype)
    return _to_bfloat16(x.astype(jnp.float32), dither.noise(x, stream))


@jax.custom_jvp
def _to_bfloat16(x: jax.Array, noise: jax.Array) -> jax.Array:
    # Adding to a NaN's bits could carry into its sign.
    bits = jnp.where(jnp.isnan(x), jnp.uint32(0x7FC00000), x.view(jnp.uint32) + (noise >> 16))
    return (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)


@_to_bfloat16.defjvp
def _as_a_cast(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple:
    return _to_bfloat16(*primals), tangents[0].astype(jnp.bfloat16)
