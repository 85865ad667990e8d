"""How numbers are kept in a dtype narrower than the one that they are computed in."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from cbopt._core.rounding import Dither, rounded

_SMALLEST_NORMAL, _SPACING = 2.0**-14, 2.0**-24  # of float16, and its spacing below that
_SMALL_SCALE = 2.0**30


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32. Not by promotion, which strict dtype promotion forbids."""
    return x if jnp.result_type(x) == jnp.float64 else jnp.asarray(x, jnp.float32)


def scaled(factor: ArrayLike, x: jax.Array) -> jax.Array:
    """factor·x in the dtype of `x`."""
    return jnp.asarray(factor, x.dtype) * x


def pack(
    x: jax.Array, dtype: DTypeLike, dither: Dither | None = None, stream: int = 0
) -> jax.Array:
    """A running average in `dtype`. Rounded to nearest, float16's smallest would never decay."""
    if dtype == jnp.float16 and dither is None:
        x = jnp.where(jnp.abs(x) < _SMALLEST_NORMAL, jnp.trunc(x / _SPACING) * _SPACING, x)
    return rounded(x, dtype, dither, stream)


def pack_squares(
    x: jax.Array, dtype: DTypeLike, dither: Dither | None = None, stream: int = 0
) -> jax.Array:
    """A second moment in `dtype`.

    The squares of ordinary gradients vanish in float16, and the step that they divide explodes.
    A square has no use for its sign, so there a negative number stands for a small one, scaled up.
    """
    if dtype == jnp.float16:
        is_small = (x > 0) & (x < _SMALLEST_NORMAL * (1 - 2.0**-11))
        x = jnp.where(is_small, -jnp.maximum(x * _SMALL_SCALE, _SPACING), x)
    return rounded(x, dtype, dither, stream)


def unpack_squares(stored: jax.Array) -> jax.Array:
    x = widen(stored)
    return jnp.where(x < 0, -x / _SMALL_SCALE, x) if stored.dtype == jnp.float16 else x
