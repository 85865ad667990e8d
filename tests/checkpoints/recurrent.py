"""A model in which find_units now finds more groups than it did in the first release."""

import jax
import jax.numpy as jnp

import cbopt

SHAPES = {"a": (3, 4), "b": (4, 5), "loop": (5, 5), "out": (5, 1)}
PARAMS = {k: jnp.sin(jnp.arange(m * n)).reshape(m, n) / 2 for k, (m, n) in SHAPES.items()}


def loss(p):
    def cell(h, x):
        return jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"] + h @ p["loop"]), None

    return jnp.sum((jax.lax.scan(cell, jnp.zeros(5), jnp.eye(3))[0] @ p["out"] - 1) ** 2)


def method(units):
    options = {"replacement_rate": 0.1, "maturity_steps": 2, "utility": "gradient"}
    return cbopt.continual_backprop(cbopt.adam(0.01), units, key=jax.random.key(0), **options)


def train(tx, params, state):
    def step(run, _):
        return cbopt.step(tx, *run, jax.grad(loss)(run[0])), None

    return jax.lax.scan(step, (params, state), length=8)[0]
