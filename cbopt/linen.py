"""A flax `TrainState` that can pass activations. Unlike the rest of cbopt, this imports flax."""

import functools
from typing import Any, Self

import optax
from flax.training import train_state

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """flax's `TrainState`, whose `apply_gradients` also takes `activations`.

    Examples:
        >>> import cbopt, cbopt.linen, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.continual_backprop(optax.sgd(0.1), units, key=jax.random.key(0))
        >>> state = cbopt.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
        >>> state = state.apply_gradients(grads=params, activations={"hidden": jnp.ones((8, 3))})
        >>> cbopt.report(state)["hidden"].age.tolist()
        [1, 1, 1]
    """

    def apply_gradients(self, *, grads: Any, activations: Any = None, **kwargs: Any) -> Self:
        """Takes a step. `activations` go to the optimizer; other keywords replace fields."""
        tx = self.tx
        if activations is not None:
            update = functools.partial(tx.update, activations=activations)
            tx = optax.GradientTransformation(tx.init, update)
        stepped = train_state.TrainState.apply_gradients(self.replace(tx=tx), grads=grads)
        return stepped.replace(**{"tx": self.tx, **kwargs})
