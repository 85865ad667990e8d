"""Stochastic rounding, with noise that depends on the step count and the leaf alone.

So replicas agree, a resumed run has the same bits, and no key is kept. kernels/formats.h does the
same arithmetic.
"""

import functools
import math
import zlib
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves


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


def is_narrow(x: object) -> bool:
    """Whether `x` is an array of floats with fewer than 32 bits."""
    dtype = getattr(x, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def rounded(x: jax.Array, dtype: DTypeLike, dither: Dither | None, stream: int = 0) -> jax.Array:
    """`x` in `dtype`. With a dither, a narrow one is right on average."""
    if dither is None or jnp.dtype(dtype).itemsize >= 4 or x.dtype == dtype:
        return x.astype(dtype)
    return _by_chance(jnp.dtype(dtype), x.astype(jnp.float32), dither.noise(x, stream))


def clock(params: PyTree, states: PyTree) -> jax.Array | None:
    """The counts and seeds in any `states`, as one number. None if no parameter is narrow.

    It is empty if there are none.
    """
    if not any(map(is_narrow, jax.tree.leaves(params))):
        return None
    total = jnp.zeros(0, jnp.uint32)
    for keys, leaf in jax.tree.leaves_with_path(states):
        is_named = bool(keys) and getattr(keys[-1], "name", None) in ("count", "seed")
        if is_named and jnp.issubdtype(jnp.result_type(leaf), jnp.integer) and np.size(leaf) <= 2:
            total = scramble(_checksum(total) + _checksum(leaf))
    return total


def moved(before: jax.Array, value: jax.Array, time: jax.Array | None, path: str) -> jax.Array:
    """`value` in the dtype of the weights that it replaces. With a `clock`, without bias."""
    if time is None or not is_narrow(before):
        return value.astype(before.dtype)
    if not time.size:  # Only the weights tell one step from the next.
        time = _checksum(jax.lax.stop_gradient(before).view(f"u{before.dtype.itemsize}"))
    return rounded(value, before.dtype, Dither.of(time, f"~{path}"))


def _checksum(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x).astype(jnp.uint32).sum(dtype=jnp.uint32)


def exact_updates(params: PyTree, updates: PyTree, states: PyTree) -> PyTree:
    """`updates` that lead exactly to weights rounded without bias, and so survive being added."""
    time, weights, exact = clock(params, states), leaves_by_path(params), {}
    for path, update in leaves_by_path(updates).items():
        if is_narrow(weights.get(path)):
            wide = weights[path].astype(jnp.float32)
            new = moved(weights[path], wide + update.astype(jnp.float32), time, f"+{path}")
            exact[path] = (new.astype(jnp.float32) - wide).astype(update.dtype)
    return replace_leaves(updates, exact)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_chance(dtype: jnp.dtype, x: jax.Array, noise: jax.Array) -> jax.Array:
    bits = x.view(jnp.uint32)
    if dtype == jnp.bfloat16:
        # Adding to a NaN's bits could carry into its sign.
        bits = jnp.where(jnp.isnan(x), jnp.uint32(0x7FC00000), bits + (noise >> 16))
        return (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)
    # Other formats have fewer exponents than float32, and a fixed spacing below those.
    info, power = jnp.finfo(dtype), (bits & 0x7F800000).view(jnp.float32)
    spacing = jnp.maximum(power, float(info.tiny)) * float(info.eps)
    lower = jnp.floor(x / spacing)
    goes_up = (noise >> 8).astype(jnp.float32) < (x / spacing - lower) * 2.0**24
    chosen = jnp.where(goes_up, lower + 1, lower) * spacing
    return jnp.where(jnp.abs(x) < float(info.max), chosen, x).astype(dtype)


@_by_chance.defjvp
def _as_a_cast(
    dtype: jnp.dtype, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _by_chance(dtype, *primals), tangents[0].astype(dtype)
