"""What a unit is compared with: a mean that a few odd values cannot raise."""

import math

import jax
import jax.numpy as jnp

_ODD_SHARE = 1 / 32
_ODD_RATIO = 10


def ceiling(values: jax.Array) -> jax.Array:
    """The bound above which a value is odd, along the last axis, which keeps length 1.

    It is ten times the largest value outside the top few. A median would not do: where most units
    are nearly dead, the live ones must still set the standard.
    """
    size = values.shape[-1]
    few = min(math.ceil(size * _ODD_SHARE), size - 1)
    ratio = _ODD_RATIO if size > 3 else _ODD_RATIO**4  # One of three is no small minority.
    # Not by slicing, which XLA would merge with `top_k` into a sort of all values.
    return ratio * jnp.nanmin(jax.lax.top_k(jnp.abs(values), few + 1)[0], -1, keepdims=True)


def typical(values: jax.Array, known: jax.Array | bool = True) -> jax.Array:
    """The mean of the known values along the last axis, without the odd ones. It is 0 of none."""
    known = known & jnp.isfinite(values)
    values = jnp.where(known, values, 0)
    usual = known & (values <= ceiling(values))
    count = usual.sum(-1, values.dtype, keepdims=True)
    return values.sum(-1, keepdims=True, where=usual) / jnp.maximum(count, 1)


def relative(utility: jax.Array, known: jax.Array | bool) -> tuple[jax.Array, jax.Array]:
    """Each utility over its group's typical one, and which of those are known."""
    known = known & jnp.isfinite(utility)
    return utility / jnp.maximum(typical(utility, known), 1e-30), known
