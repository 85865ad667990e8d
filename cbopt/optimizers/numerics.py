"""Arithmetic that several rules share."""

import math

import jax
import jax.numpy as jnp

from cbopt._core.leaves import Scalar


def bias_correction(decay: Scalar, t: jax.Array) -> jax.Array:
    """1 - decayᵗ, the total weight of a running average after t steps."""
    if isinstance(decay, float) and decay > 0:
        # In float32, 1 - 0.999 keeps four digits. The logarithm, taken in float64, keeps all.
        return -jnp.expm1(t * math.log(decay))
    return 1 - decay**t


def add_scaled(x: jax.Array, scale: Scalar | None, y: jax.Array) -> jax.Array:
    """x + scale·y. A scale of None does not read `y`."""
    return x if scale is None else x + scale * y


def times(x: Scalar | None, y: Scalar) -> Scalar | None:
    """x·y, or None if `x` is."""
    return None if x is None else x * y


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """√x with slope 0 at 0, so that one zero gradient does not turn meta-gradients into NaN."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = sqrt(primals[0])
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))


def norm(x: jax.Array) -> jax.Array:
    """The L2 norm of a whole tensor."""
    return sqrt(jnp.sum(jnp.square(x)))


def rms(x: jax.Array) -> jax.Array:
    """The root mean square of a whole tensor."""
    return sqrt(jnp.mean(jnp.square(x)))
