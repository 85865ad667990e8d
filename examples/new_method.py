"""A method of your own with `cbopt.extend`: now and then, redraw the weights that learn least."""

import jax
import jax.numpy as jnp
import optax

import cbopt


def init(weights):
    return {
        "counter": jnp.int32(0),
        "key": jax.random.key(0),
        "use": optax.tree.zeros_like(weights),
    }


def propose(step, state):
    counter, due = step.tick(state["counter"], 10)
    use = {path: 0.9 * x + 0.1 * abs(step.grads[path]) for path, x in state["use"].items()}
    key, next_key = jax.random.split(state["key"])
    redraw = cbopt.extend.Edit(
        lambda weights: optax.tree.scale(0.1, optax.tree.random_like(key, weights)),
        when=due,
        # Only these entries change, and the optimizer's moments and l2_init's anchor follow them.
        afresh={path: x < x.mean() / 10 for path, x in use.items()},
        then=lambda state: state | {"key": next_key},
    )
    return redraw, state | {"counter": counter, "use": use}


redrawing = cbopt.extend.with_edits(optax.adam(0.1), init, propose, resets=True)
tx = cbopt.l2_init(redrawing, strength=1e-3)
params = {"layer": {"w": jnp.array([0.9, -0.9])}}
state, step = tx.init(params), jax.jit(lambda *args: cbopt.step(tx, *args))
for _ in range(10):
    params, state = step(params, state, {"layer": {"w": jnp.array([-1.0, 0.0])}})
print("weights", params["layer"]["w"], "anchors", state.anchor["layer"]["w"])
