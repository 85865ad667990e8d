"""A flax `TrainState` on the tuned route. Unlike the rest of cbopt, this imports flax."""

from typing import Any, Self

from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from cbopt._core import stepping

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """flax's `TrainState`, whose `apply_gradients` uses `cbopt.step` and takes `activations`.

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
        extra = {} if activations is None else {"activations": activations}
        if OVERWRITE_WITH_GRADIENT in grads:  # fp8's scales, whose gradients are their new values
            own = self.params["params"], self.opt_state, grads["params"]
            trained, state = stepping.step(self.tx, *own, **extra)
            params = {"params": trained, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = stepping.step(self.tx, self.params, self.opt_state, grads, **extra)
        return self.replace(
            **{"step": self.step + 1, "params": params, "opt_state": state, **kwargs}
        )
