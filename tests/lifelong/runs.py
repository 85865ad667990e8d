"""Loops and small problems that the tests of `lifelong` share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.suite.networks import MLP

KEY = jax.random.key(0)
NETWORK = MLP((6, 16, 1))
needs_kernels = pytest.mark.skipif(not cbopt.cpu_kernels(), reason="the CPU kernels are not in use")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def stacked_like(tree, steps, seed=1):
    """A tree of `steps` random gradients."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=(steps, *x.shape)).astype(np.float32), tree)


def follow(tx, params, gradients, route=cbopt.step, state=None):
    """The parameters and state after gradients that are stacked along their first axis."""

    @jax.jit
    def run(params, state, gradients):
        step = lambda carry, grads: (route(tx, *carry, grads), None)  # noqa: E731
        return jax.lax.scan(step, (params, tx.init(params) if state is None else state), gradients)[
            0
        ]

    return run(params, state, gradients)


def learn(tx, loss, params, *batches, state=None):
    """The parameters, the state, and each batch's loss before it was learnt."""

    def step(carry, batch):
        value, grads = jax.value_and_grad(loss)(carry[0], *batch)
        return cbopt.step(optax.with_extra_args_support(tx), *carry, grads), value

    state = tx.init(params) if state is None else state
    (params, state), losses = jax.lax.scan(step, (params, state), batches)
    return params, state, losses


def squared_error(params, x, y):
    return jnp.mean((NETWORK.apply(params, x)[0][:, 0] - y) ** 2)


def regression(steps, noise=0.3, seed=0):
    x = normal(steps, 8, 6, seed=seed)
    return x, np.sin(x[..., 0]) + x[..., 1] * x[..., 2] / 2 + noise * normal(
        steps, 8, seed=seed + 1
    )


def learnt(state, name="rate"):
    return cbopt.diagnostics.summary(state=state)[f"lifelong/{name}"]
