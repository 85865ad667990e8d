"""A method of your own with `cbopt.extend`: now and then, restart the weights that grew large."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import cbopt


class TrimState(NamedTuple):
    count: jax.Array
    inner_state: optax.OptState


class Trim(cbopt.extend.Method):
    state_type, resets = TrimState, "entries"

    def init(self, params):
        return TrimState(jnp.zeros((), jnp.int32), inner_state=None)

    def weights(self, step, state):
        def trim(step, state):  # `reset` brings every moment and anchor along
            return step.reset(
                {path: (abs(w) > 1, 0.1 * w) for path, w in step.weights.items()}
            ), state

        state = state._replace(count=(state.count + 1) % 10)
        return step.when(state.count == 0, trim, state)


tx = cbopt.l2_init(cbopt.extend.wrap(optax.adam(0.1), Trim()), strength=1e-3)
params = {"w": jnp.array([0.9, -0.9])}
state, step = tx.init(params), jax.jit(lambda *args: cbopt.step(tx, *args))
for _ in range(10):
    params, state = step(params, state, {"w": jnp.array([-1.0, -1.0])})
print("weights", params["w"], "anchors", state.anchor["w"])
