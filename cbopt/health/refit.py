"""The direct test of plasticity: how well a network fits new random targets (Lyle et al., 2023)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree
from cbopt._core.rounding import is_narrow
from cbopt._core.storage import widen
from cbopt.health import batches
from cbopt.health.sums import is_masked, predictions
from cbopt.units.program.parameters import parameters

STEPS = 500
EXAMPLES = 128
MOST_BATCHES = 8


def unfitted(
    fn: Callable[..., Any],
    model: PyTree,
    args: tuple[Any, ...],
    optimizer: optax.GradientTransformation,
    is_divisible: bool,
) -> jax.Array:
    """The share of the targets' variance that is left after `STEPS` steps.

    There is a target for each output of one batch. Fewer would be easier to fit, so the place of a
    masked output goes to the first later batch in which that output is not masked.
    """
    stored, merge = parameters(model)
    # Adam's steps would be rounded away in half precision.
    params = jax.tree.map(lambda x: widen(x) if is_narrow(x) else x, stored)
    args = jax.tree.map(_without_gaps, args)
    count = min(batches.length(args) // EXAMPLES, MOST_BATCHES) if is_divisible else 1

    def predict(params: PyTree, index: jax.Array) -> list[jax.Array]:
        batch = batches.piece(args, index, EXAMPLES) if is_divisible else args
        outputs = fn(merge(optax.tree.cast_like(params, stored)), *batch)
        return [y.astype(jnp.float32) for y in predictions(jax.tree.leaves(outputs))]

    # Around the network's own outputs, so that what it has learnt so far is no handicap.
    starts = jax.lax.map(functools.partial(predict, params), jnp.arange(count))
    keys = jax.random.split(jax.random.key(0), len(starts))
    draws = [jax.random.normal(key, y.shape[1:]) for key, y in zip(keys, starts, strict=True)]
    free = [~jax.vmap(is_masked)(y) for y in starts]
    counts = [x & (x.cumsum(0) == 1) for x in free]
    is_used = functools.reduce(jnp.logical_or, (x.reshape(count, -1).any(1) for x in counts))
    needed = count - jnp.argmax(is_used[::-1])
    variance = sum(jnp.sum(x**2, where=used.any(0)) for x, used in zip(draws, counts, strict=True))

    def loss(params: PyTree, index: jax.Array) -> jax.Array:
        each = zip(predict(params, index), starts, draws, counts, strict=True)
        errors = [jnp.where(used[index], y - y0[index] - x, 0) for y, y0, x, used in each]
        return optax.tree.norm(errors, squared=True) / variance

    def step(run: Any, _: None) -> tuple[Any, jax.Array]:
        def add(index: jax.Array, sums: Any) -> Any:
            return optax.tree.add(sums, jax.value_and_grad(loss)(run[0], index))

        zeros = jnp.float32(0), optax.tree.zeros_like(run[0])
        value, grads = jax.lax.fori_loop(0, needed, add, zeros)
        updates, state = optimizer.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), value

    return jnp.nanmin(jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[1])


def _without_gaps(x: Any) -> Any:
    """An input with zeros for NaN and +∞, which would reach every gradient. −∞ may be a mask."""
    is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.where(x < jnp.inf, x, 0) if is_float else x
