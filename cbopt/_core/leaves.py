"""`Leaf`: one parameter in one step, as the kernels and the jax.numpy rules both take it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.blocks import Blocks
from cbopt._core.rounding import Dither

Scalar = float | jax.Array
Stored = jax.Array | Blocks


class Adjustment(NamedTuple):
    """A change to a gradient that a kernel makes on its way: g ← scale·g + pull·(θ − anchor).

    A method's `gradient` may give one in place of an array, which saves a pass over the weights.

    Attributes:
        scale: the factor of the loss's gradient, or `None` for 1.
        pull: the strength of the pull, or `None` for none.
        anchor: the weights to pull towards. It goes with `pull`.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> halve = cbopt.extend.Adjustment(scale=0.5)
        >>> halve.of(param=jnp.zeros(1), grad=jnp.ones(1)).tolist()
        [0.5]
    """

    scale: Scalar | None = None
    pull: Scalar | None = None
    anchor: jax.Array | None = None

    def scaled(self, factor: Scalar) -> "Adjustment":
        """This change, and then a scaling."""
        dtype = working_dtype(factor, self.scale, self.pull)

        def times(x: Scalar) -> jax.Array:
            return jnp.asarray(factor, dtype) * jnp.asarray(x, dtype)

        scale = factor if self.scale is None else times(self.scale)
        return Adjustment(scale, None if self.pull is None else times(self.pull), self.anchor)

    def of(self, param: jax.Array, grad: jax.Array) -> jax.Array:
        """The changed gradient, in at least float32."""
        dtype = working_dtype(param, grad)
        grad = jnp.asarray(grad, dtype)
        if self.scale is not None:
            grad = jnp.asarray(self.scale, dtype) * grad
        if self.pull is not None:
            grad = grad + jnp.asarray(self.pull, dtype) * self._distance(param, dtype)
        return grad

    def written(self, param: jax.Array, grad: jax.Array) -> jax.Array:
        """`of`, for a transformation that is not cbopt's."""
        dtype = jnp.result_type(grad) if self.pull is None else wider_dtype(param, grad)
        return self.of(param, grad).astype(dtype)

    def _distance(self, param: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return jnp.asarray(param, dtype) - jnp.asarray(self.anchor, dtype)


class Leaf(NamedTuple):
    """A parameter, its gradient, and its state by field. Without a dither it rounds to nearest.

    `after` is an array that a kernel waits for, and does not read. If this is one device's part of
    a leaf, `places` says where each of its equal runs of entries starts in the whole.
    """

    param: jax.Array
    grad: jax.Array
    slots: dict[str, Stored]
    adjustment: Adjustment = Adjustment()
    dither: Dither | None = None
    after: jax.Array | None = None
    places: jax.Array | None = None

    @property
    def dtype(self) -> jnp.dtype:
        """That of the arithmetic."""
        return working_dtype(self.param, self.grad, self.slots)

    @property
    def rounds(self) -> bool:
        """Whether the new parameter is rounded by chance."""
        return self.dither is not None and self.param.dtype.itemsize <= 2

    def update_to(self, new: jax.Array) -> jax.Array:
        """The update that leads exactly to this rounded weight, and so survives `apply_updates`."""
        difference = new.astype(self.dtype) - self.param.astype(self.dtype)
        return difference.astype(wider_dtype(self.param, self.grad))


class Stepped(NamedTuple):
    """A leaf's new parameter or its update, and its new state."""

    result: jax.Array
    slots: dict[str, Stored]


def wider_dtype(param: jax.Array, grad: jax.Array) -> jnp.dtype:
    """That of a gradient with a penalty. Added to a narrower gradient, a small one would vanish."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(param, grad)


def working_dtype(*trees: Any) -> jnp.dtype:
    """The dtype for arithmetic on these arrays: the widest of theirs, and at least float32."""
    # Not by promotion, which `jax_numpy_dtype_promotion="strict"` forbids.
    is_wide = any(jnp.result_type(x) == jnp.float64 for x in jax.tree.leaves(trees))
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)
