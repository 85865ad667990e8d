"""The direct test of plasticity: how well a network fits new random targets (Lyle et al., 2023)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree
from cbopt._core.rounding import is_narrow
from cbopt._core.storage import widen
from cbopt.health.sums import is_masked, predictions
from cbopt.units.program.parameters import parameters

STEPS = 500
EXAMPLES = 128


def unfitted(
    fn: Callable[..., Any],
    model: PyTree,
    args: tuple[Any, ...],
    optimizer: optax.GradientTransformation,
) -> jax.Array:
    """The share of the targets' variance that is left after `STEPS` steps."""
    stored, merge = parameters(model)
    # Adam's steps would be rounded away in half precision.
    params = jax.tree.map(lambda x: widen(x) if is_narrow(x) else x, stored)
    args = jax.tree.map(_without_gaps, args)

    def predict(params: PyTree) -> list[jax.Array]:
        outputs = fn(merge(optax.tree.cast_like(params, stored)), *args)
        return [y.astype(jnp.float32) for y in predictions(jax.tree.leaves(outputs))]

    # Around the network's own outputs, so that what it has learnt so far is no handicap.
    starts = predict(params)
    keys = jax.random.split(jax.random.key(0), len(starts))
    draws = [jax.random.normal(key, y.shape, y.dtype) for key, y in zip(keys, starts, strict=True)]
    targets, counts = optax.tree.add(starts, draws), [~is_masked(y) for y in starts]

    def squares(values: list[jax.Array]) -> jax.Array:
        kept = jax.tree.map(lambda where, x: jnp.where(where, x, 0), counts, values)
        return optax.tree.norm(kept, squared=True)

    def loss(params: PyTree) -> jax.Array:
        return squares(optax.tree.sub(predict(params), targets)) / squares(draws)

    def step(run: Any, _: None) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(run[0])
        updates, state = optimizer.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), value

    return jnp.nanmin(jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[1])


def _without_gaps(x: Any) -> Any:
    """An input with zeros for NaN and +∞, which would reach every gradient. −∞ may be a mask."""
    is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.where(x < jnp.inf, x, 0) if is_float else x
