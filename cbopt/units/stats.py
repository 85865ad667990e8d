"""Activations, reduced to a few sums for each unit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core.validation import check_static_int

DORMANT = 0.025
"""The share of its layer's mean activity at or below which a unit is dormant (Sokar et al.)."""


class ActivationStats(NamedTuple):
    """Sums over a batch, one float32 entry for each unit.

    All fields add up, so `jax.lax.psum` merges devices and `optax.tree.add` merges micro-batches.

    Attributes:
        count: how many values were summed.
        sum: the sum of the values.
        abs_sum: the sum of their magnitudes.
        square_sum: the sum of their squares.
        active: how many of them were not zero.
    """

    count: jax.Array  # type: ignore[assignment]
    sum: jax.Array
    abs_sum: jax.Array
    square_sum: jax.Array
    active: jax.Array


def activation_stats(
    h: ArrayLike,
    axis: int = -1,
    where: ArrayLike | None = None,
    *,
    block: int = 1,
    size: int | None = None,
    stack: Sequence[int] = (),
) -> ActivationStats:
    """Reduces activations to per-unit sums. No gradient flows through them.

    Args:
        h: the activations. Every axis but `axis` and `stack` is summed over.
        axis: the axis that counts the units.
        where: a mask of the entries that count, such as a padding mask. It has the rank of `h`
            and broadcasts to it.
        block: as in `Axis`: entry `i` belongs to unit `(i // block) % size`.
        size: the number of units. The default is the length of `axis` over `block`.
        stack: the axes of independent copies. They lead in the result, in this order.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> stats = cbopt.activation_stats(jnp.array([[1.0, 0.0], [-3.0, 0.0]]))
        >>> stats.abs_sum.tolist(), stats.active.tolist()
        ([4.0, 0.0], [2.0, 0.0])
    """
    values = jnp.asarray(h)
    named = (*stack, axis)
    kept = [a % values.ndim for a in named if -values.ndim <= a < values.ndim]
    if len(set(kept)) != len(named):
        raise ValueError(
            f"axis={axis} and stack={tuple(stack)} must be different axes of the activations, "
            f"whose shape is {values.shape}."
        )
    check_static_int(1, block=block)
    length = values.shape[axis]
    size = max(1, length // block) if size is None else size
    check_static_int(1, size=size)
    if length % (block * size):
        raise ValueError(
            f"Axis {axis} of the activations has {length} entries, which is no multiple of "
            f"block × size = {block} × {size}. Correct axis, block or size."
        )
    order = [sorted(kept).index(a) for a in kept]

    def per_unit(x: jax.Array) -> jax.Array:
        x = x.transpose(order)
        return x if length == size else x.reshape(*x.shape[:-1], -1, size, block).sum((-3, -1))

    mask = None if where is None else _checked_mask(where, values.shape)
    return jax.tree.map(per_unit, feature_sums(values, kept, mask))


def feature_sums(h: jax.Array, kept: Sequence[int], mask: jax.Array | None) -> ActivationStats:
    """Sums over all axes but `kept`. Each field stands alone, so XLA drops the unused ones."""
    values = jax.lax.stop_gradient(h).astype(jnp.float32)
    summed = tuple(axis for axis in range(h.ndim) if axis not in kept)
    count: ArrayLike = math.prod(h.shape[axis] for axis in summed)
    if mask is not None:
        values = jnp.where(mask, values, 0.0)
        copies = math.prod(h.shape[axis] for axis in summed if mask.shape[axis] == 1)
        count = mask.sum(summed, dtype=jnp.float32) * float(copies)
    active = (values != 0).astype(jnp.float32)
    sums = [x.sum(summed) for x in (values, jnp.abs(values), jnp.square(values), active)]
    return ActivationStats(jnp.zeros_like(sums[0]) + jnp.asarray(count, jnp.float32), *sums)


def _checked_mask(where: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    # Equal rank is required: a (batch, time) mask would broadcast against (time, units).
    mask = jnp.asarray(where).astype(bool)
    if mask.ndim != len(shape) or any(
        m not in (1, n) for m, n in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"where has shape {mask.shape}, but the activations {shape}. Give it the same rank, "
            "with length 1 where it does not vary, such as mask[..., None]."
        )
    return mask
