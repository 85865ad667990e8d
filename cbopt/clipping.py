"""The gradient clipping that optax lacks. By value or by global norm, use optax's."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree
from cbopt._core.validation import POSITIVE, check


def clip_by_tensor_norm(max_norm: float | jax.Array) -> optax.GradientTransformationExtraArgs:
    """Scales each gradient tensor on its own, down to an L2 norm of at most `max_norm`.

    The rule is g ← g·min(1, c / ‖g‖), as in Burn. The norm is taken in at least float32, and
    the gradient keeps its dtype. Integer leaves pass unchanged.

    Args:
        max_norm: c.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, grads = cbopt.clip_by_tensor_norm(2.5), [jnp.array([3.0, 4.0]), jnp.array([1.0])]
        >>> [x.tolist() for x in tx.update(grads, tx.init(grads))[0]]
        [[1.5, 2.0], [1.0]]

    Reference:
        Pascanu et al., On the difficulty of training recurrent neural networks, 2013.
    """
    check(POSITIVE, max_norm=max_norm)

    def clip(grad: jax.Array) -> jax.Array:
        dtype = jnp.result_type(grad)
        if not jnp.issubdtype(dtype, jnp.inexact):
            return grad
        wide = jnp.asarray(grad, jnp.float32 if dtype.itemsize < 4 else dtype)
        squares = jnp.sum(jnp.square(jnp.abs(wide)))
        limit = jnp.asarray(max_norm, squares.dtype)
        # The root never sees a zero, whose slope would make a meta-gradient NaN.
        exceeds = squares > jnp.square(limit)
        scale = jnp.where(exceeds, limit / jnp.sqrt(jnp.where(exceeds, squares, 1)), 1)
        return (wide * scale).astype(dtype)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        return jax.tree.map(clip, updates), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
