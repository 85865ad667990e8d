"""An NNX `Optimizer` on the tuned route. Unlike the rest of cbopt, this imports flax."""

from typing import Any

from flax import nnx

from cbopt.training_step import step

__all__ = ["Optimizer"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, with the same state, whose `update` goes through `cbopt.step`.

    Examples:
        >>> import cbopt, cbopt.nnx, jax.numpy as jnp
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 2, rngs=nnx.Rngs(0))
        >>> optimizer = cbopt.nnx.Optimizer(model, cbopt.sgd(0.5), wrt=nnx.Param)
        >>> optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(1)).sum())(model))
        >>> model.bias[...].tolist()
        [-0.5, -0.5]
    """

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> None:
        """Steps `model` in place, and passes keywords on. No updates are made, or returned."""
        params, grads = (nnx.state(x, self.wrt, graph=self.graph) for x in (model, grads))
        params, state, grads, kwargs = nnx.as_pure((params, self.opt_state, grads, kwargs))
        params, state = step(self.tx, params, state, grads, **kwargs)
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
