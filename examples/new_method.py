"""A method of your own with `cbopt.extend`: now and then, restart the weights that grew large."""

import jax
import jax.numpy as jnp
import optax

import cbopt


def init(params):
    return jnp.zeros((), jnp.int32)


def propose(step, phase):
    phase, due = step.tick(phase, 10)
    trim = cbopt.extend.Edit(
        lambda weights: optax.tree.scale(0.1, weights),
        when=due,
        # Every moment and anchor of these entries follows.
        afresh=lambda weights: jax.tree.map(lambda w: abs(w) > 1, weights),
    )
    return trim, phase


trimmed = cbopt.extend.with_edits(optax.adam(0.1), init, propose, resets=True)
tx = cbopt.l2_init(trimmed, strength=1e-3)
params = {"w": jnp.array([0.9, -0.9])}
state, step = tx.init(params), jax.jit(lambda *args: cbopt.step(tx, *args))
for _ in range(10):
    params, state = step(params, state, {"w": jnp.array([-1.0, -1.0])})
print("weights", params["w"], "anchors", state.anchor["w"])
