"""The manual's average of the weights, under resets."""

import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt
from tests.plasticity.networks import KEY, loss, mlp

PAGE = Path(__file__).resolve().parents[2] / "docs/keeping.md"


def test_the_average_never_blends_a_unit_with_the_one_that_replaced_it():
    names = {"cbopt": cbopt, "jnp": jnp, "optax": optax}
    exec(re.search(r"^def averaged\([^`]*", PAGE.read_text(), re.MULTILINE)[0], names)
    params, units = mlp((4, 6, 3))
    tx = cbopt.continual_backprop(
        optax.adam(0.05), units, key=KEY, replacement_rate=0.05, maturity_steps=2
    )

    def step(carry, given):
        (params, state, average), (x, count) = carry, given
        grads, hidden = jax.grad(loss, has_aux=True)(params, x)
        params, state = cbopt.step(tx, params, state, grads, activations=hidden)
        average = names["averaged"](average, params, state, units, count, horizon=8)
        return (params, state, average), (params, cbopt.report(state)["h0"].reset)

    given = jax.random.normal(KEY, (20, 4, 4)), jnp.arange(1, 21)
    (*_, average), history = jax.lax.scan(step, (params, tx.init(params), params), given)
    (path, resets), expected = jax.device_get(history), dict.fromkeys(params, 0.0)
    assert resets.sum() > 2
    for t, reset in enumerate(resets):
        for name, is_new in {"w0": reset, "b0": reset, "w1": reset[:, None], "b1": False}.items():
            share = np.where(is_new, 1, 1 / min(t + 1, 8))
            expected[name] = (1 - share) * expected[name] + share * path[name][t]
    chex.assert_trees_all_close(average, expected, atol=1e-5)
