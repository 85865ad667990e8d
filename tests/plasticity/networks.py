"""A small network, and loops that drive a transformation on it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import cbopt
from cbopt import Axis, Units
from tests.contract import ROUTES

KEY = jax.random.key(0)


def mlp(widths=(5, 8, 8, 3), seed=0):
    """Parameters and units."""
    rng, params = np.random.default_rng(seed), {}
    for layer, shape in enumerate(itertools.pairwise(widths)):
        params[f"w{layer}"] = jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
        params[f"b{layer}"] = jnp.full(shape[1], 0.1, jnp.float32)
    units = {
        f"h{i}": Units([Axis(f"w{i}", -1)], [Axis(f"w{i + 1}", 0)], [Axis(f"b{i}", 0)])
        for i in range(len(widths) - 2)
    }
    return params, units


def forward(params, x):
    hidden, last = {}, len(params) // 2 - 1
    for i in range(last):
        x = hidden[f"h{i}"] = jax.nn.relu(x @ params[f"w{i}"] + params[f"b{i}"])
    return x @ params[f"w{last}"] + params[f"b{last}"], hidden


def loss(params, x):
    output, hidden = forward(params, x)
    return jnp.mean((output - jnp.sin(x[:, :1])) ** 2), hidden


def noise_like(tree, rng, scale=1.0):
    return jax.tree.map(lambda x: (scale * rng.normal(size=x.shape)).astype(x.dtype), tree)


def random_activations(params, rng, batch=4):
    sizes = [len(params[f"b{i}"]) for i in range(len(params) // 2 - 1)]
    return {
        f"h{i}": rng.normal(0.5, size=(batch, n)).astype(np.float32) for i, n in enumerate(sizes)
    }


def stepper(tx, route="step"):
    """A jitted `(params, state, grads, **extra) -> (params, state)`."""
    return jax.jit(functools.partial(ROUTES[route], tx))


def train(tx, params, steps, state=None, route="step"):
    """Trains in a scan, and also returns each step's reset masks."""
    step = stepper(tx, route)

    def body(carry, x):
        grads, hidden = jax.grad(loss, has_aux=True)(carry[0], x)
        carry = step(*carry, grads, activations=hidden)
        return carry, resets(carry[1])

    xs = np.random.default_rng(1).normal(size=(steps, 4, params["w0"].shape[0])).astype(np.float32)
    (params, state), masks = jax.lax.scan(
        body, (params, tx.init(params) if state is None else state), xs
    )
    return params, state, masks


def resets(state):
    return {name: group.reset for name, group in cbopt.report(state).items()}


def eager(inner, units, **options):
    """Continual backprop that replaces often enough for a short test."""
    defaults = {"key": KEY, "replacement_rate": 1 / 16, "maturity_steps": 2}
    return cbopt.continual_backprop(inner, units, **defaults | options)
