"""A flax `TrainState` on the tuned route. Unlike the rest of cbopt, this imports flax."""

import dataclasses
from typing import Any, Self

from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from cbopt.training_step import step

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """flax's `TrainState`, whose `apply_gradients` uses `cbopt.step` and passes keywords on.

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

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Takes a step. A keyword that names a field replaces it, as in flax.

        The others, such as `activations` and `task`, go to the optimizer.
        """
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: x for name, x in kwargs.items() if name in names}
        extra = {name: x for name, x in kwargs.items() if name not in names and x is not None}
        if OVERWRITE_WITH_GRADIENT in grads:  # fp8's scales, whose gradients are their new values
            own = self.params["params"], self.opt_state, grads["params"]
            trained, state = step(self.tx, *own, **extra)
            params = {"params": trained, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = step(self.tx, self.params, self.opt_state, grads, **extra)
        return self.replace(
            **{"step": self.step + 1, "params": params, "opt_state": state, **fields}
        )
