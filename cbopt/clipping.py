"""The gradient clipping that optax lacks, and clipping by norms without writing gradients out."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt import kernels
from cbopt._core.leaves import Adjustment, Leaf, working_dtype
from cbopt._core.paths import PyTree
from cbopt._core.validation import POSITIVE, check
from cbopt.optimizers.numerics import sqrt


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


# Every transformation that one of these functions returns has the same code.
_GLOBAL = optax.clip_by_global_norm(1.0).update.__code__
_BY_TENSOR = clip_by_tensor_norm(1.0).update.__code__


def only_scales(tx: optax.GradientTransformation) -> bool:
    """Whether `tx` is one of the two clips by norm."""
    code = getattr(tx.update, "__code__", None)
    return code is _GLOBAL or code is _BY_TENSOR


def as_adjustments(
    clip: optax.GradientTransformation, leaves: Mapping[str, Leaf]
) -> dict[str, Adjustment]:
    """The leaves' adjustments, each followed by its factor from a clip that `only_scales`."""

    def factor(squares: jax.Array) -> jax.Array:
        # The clip treats a single number as it treats a tree with that norm.
        norm = sqrt(squares)
        finite = sqrt(jnp.minimum(squares, jnp.finfo(squares.dtype).max / 2))
        limit, _ = clip.update(finite, optax.EmptyState())
        return jnp.where(limit >= finite, 1, limit / jnp.where(norm == 0, 1, norm))

    squares = {p: kernels.squared_norm(x.param, x.grad, x.adjustment) for p, x in leaves.items()}
    if clip.update.__code__ is _BY_TENSOR:
        factors = {path: jnp.where(jnp.isnan(x), 1, factor(x)) for path, x in squares.items()}
        return {path: leaves[path].adjustment.scaled(x) for path, x in factors.items()}
    dtype = working_dtype(squares)
    shared = factor(jnp.asarray(sum(x.astype(dtype) for x in squares.values())))
    return {path: leaf.adjustment.scaled(shared) for path, leaf in leaves.items()}
