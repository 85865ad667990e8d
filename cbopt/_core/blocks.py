"""State in eight bits: a code for each entry, and a scale for each block of 64.

A magnitude's *level* is its float32 exponent and three more bits, so levels are 6 to 12% apart.
A block's scale is its highest finite level, and a code counts down from there: 126 levels with a
sign in int8, or 254 levels of squares in uint8. Either spans gradients that differ 50,000-fold.
Code 0 is zero, and the highest code is an infinity, which so leaves its block alone.

Since levels do not depend on the scale, an entry keeps its value when its neighbours change.
kernels/formats.h does the same arithmetic.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from cbopt._core.meshes import replicated

BLOCK = 64
LEAST_ENTRIES = 4096
"""Smaller tensors, such as biases and scales, keep float32 state. It costs next to nothing."""

_DROPPED_BITS, _INFINITE = 20, 255 << 3


class Int8State(NamedTuple):
    """The state of an optimizer with `state_dtype=jnp.int8`.

    Attributes:
        codes: the optimizer's usual state, with codes in the place of each large tensor.
        scales: by field and then by path, their blocks' scales. They are kept apart, since flax
            and optax would give them their parameter's sharding. None if no tensor is large.
    """

    codes: Any
    scales: dict[str, dict[str, jax.Array]] | None


class Blocks(NamedTuple):
    """One tensor in eight bits. The codes have its shape."""

    codes: jax.Array
    scales: jax.Array


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks are runs in memory. They keep as many leading axes as they can, to shard on them."""
    for axis in reversed(range(len(shape))):
        if math.prod(shape[axis:]) % BLOCK == 0:
            return (*shape[:axis], math.prod(shape[axis:]) // BLOCK)
    return (-(-math.prod(shape) // BLOCK),)


def encode(x: jax.Array, dtype: DTypeLike, noise: jax.Array | None = None) -> Blocks:
    """`x` as int8 codes, or as uint8 ones if it holds squares. Without noise, to nearest."""
    bits = _without_slope(x.astype(jnp.float32)).view(jnp.uint32)
    addend = 1 << _DROPPED_BITS - 1 if noise is None else noise >> 32 - _DROPPED_BITS
    levels = _blocked((((bits & 0x7FFFFFFF) + addend) >> _DROPPED_BITS).astype(jnp.int32))
    scales = jnp.where(levels < _INFINITE, levels, 0).max(-1, keepdims=True)
    # Too small for the block, a mean becomes zero and a square the least one: both shorten a step.
    least, largest = int(dtype == jnp.uint8), _largest_code(dtype)
    codes = jnp.where(levels == 0, 0, jnp.clip(levels - scales + largest, least, largest + 1))
    codes = _unblocked(codes, x)
    codes = codes if dtype == jnp.uint8 else jnp.where(bits >> 31 == 1, -codes, codes)
    return Blocks(codes.astype(dtype), scales[..., 0].astype(jnp.int16))


def full_like(like: jax.Array, value: ArrayLike, dtype: DTypeLike) -> Blocks:
    """One value throughout. No device waits for another, which eager calls on CPUs can hang on."""
    one = encode(jnp.full(BLOCK, value, jnp.float32), dtype)
    codes = jnp.full_like(like, one.codes[0], dtype)
    return Blocks(codes, jnp.full_like(_blocked(codes)[..., 0], one.scales[0], jnp.int16))


def decode(blocks: Blocks) -> jax.Array:
    """The values, in float32."""
    codes, largest = blocks.codes.astype(jnp.int32), _largest_code(blocks.codes.dtype)
    sizes = _blocked(jnp.abs(codes))
    levels = jnp.where(sizes == 0, 0, sizes - largest + blocks.scales.astype(jnp.int32)[..., None])
    levels = _unblocked(jnp.where(sizes > largest, _INFINITE, levels), codes)
    magnitudes = (levels << _DROPPED_BITS).view(jnp.float32)
    return jnp.where(codes < 0, -magnitudes, magnitudes)


def _largest_code(dtype: DTypeLike) -> int:
    return jnp.iinfo(dtype).max - 1


@jax.custom_jvp
def _without_slope(x: jax.Array) -> jax.Array:
    return x


@_without_slope.defjvp
def _refuse(*_: Any) -> Any:
    raise ValueError(
        "int8 state has no derivative, so a gradient through the optimizer's steps would be "
        "wrong. Use a floating-point state_dtype."
    )


def _blocked(x: jax.Array) -> jax.Array:
    """`x` with a row for each block. An Explicit mesh must be told where those go."""
    shape, sharding = (*scales_shape(x.shape), BLOCK), jax.typeof(x).sharding
    if x.size % BLOCK:
        return jnp.pad(replicated(x).ravel(), (0, -x.size % BLOCK)).reshape(shape)
    if not any(sharding.spec):
        return x.reshape(shape)

    def fits(names: Any, length: int) -> bool:
        names = (names,) if isinstance(names, str) else names or ()
        return length % math.prod(sharding.mesh.shape[name] for name in names) == 0

    kept = (
        n if fits(n, length) else None for n, length in zip(sharding.spec, shape[:-1], strict=False)
    )
    return x.reshape(shape, out_sharding=sharding.update(spec=PartitionSpec(*kept)))


def _unblocked(x: jax.Array, like: jax.Array) -> jax.Array:
    sharding = jax.typeof(like).sharding
    x = x.ravel()[: like.size] if like.size % BLOCK else x
    return x.reshape(like.shape, out_sharding=sharding if any(sharding.spec) else None)
