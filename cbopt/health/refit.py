"""The direct test of plasticity: how well a network fits new random targets (Lyle et al., 2023)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree
from cbopt.health.sums import predictions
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
    params, merge = parameters(model)

    def predict(params: PyTree) -> list[jax.Array]:
        return [
            y.astype(jnp.float32) for y in predictions(jax.tree.leaves(fn(merge(params), *args)))
        ]

    # Around the network's own outputs, so that what it has learnt so far is no handicap.
    starts = predict(params)
    keys = jax.random.split(jax.random.key(0), len(starts))
    draws = [jax.random.normal(key, y.shape, y.dtype) for key, y in zip(keys, starts, strict=True)]
    targets = optax.tree.add(starts, draws)

    def loss(params: PyTree) -> jax.Array:
        errors = optax.tree.sub(predict(params), targets)
        return optax.tree.norm(errors, squared=True) / optax.tree.norm(draws, squared=True)

    def step(run: Any, _: None) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(run[0])
        updates, state = optimizer.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), value

    return jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[1].min()
