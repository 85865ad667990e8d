"""Tells cbopt what an optimizer's state means, where its behaviour does not show it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import cbopt


class GainState(NamedTuple):
    gains: (
        optax.Params
    )  # a step size for each weight, which grows while its gradient keeps its sign
    signs: optax.Params


def init(params):
    return GainState(optax.tree.full_like(params, 0.01), optax.tree.zeros_like(params))


def update(grads, state, params=None):
    signs = jax.tree.map(jnp.sign, grads)
    gains = jax.tree.map(lambda g, a, b: g * (1 + 0.1 * a * b), state.gains, signs, state.signs)
    return jax.tree.map(lambda g, sign: -g * sign, gains, signs), GainState(gains, signs)


# Without this line cbopt refuses the optimizer, since `gains` is no moment.
cbopt.extend.register_state(GainState, gains="initial", signs="first_moment")

params = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
inner = optax.GradientTransformation(init, update)
tx = cbopt.redo(inner, units, key=jax.random.key(0), replace_every=5)
state, step = tx.init(params), jax.jit(lambda *args, **kw: cbopt.step(tx, *args, **kw))
for _ in range(5):
    params, state = step(params, state, params, activations={"hidden": jnp.array([[1.0, 0, 1]])})
print("gains, of which the replaced unit's starts again:", state.inner_state.gains["w2"].ravel())
