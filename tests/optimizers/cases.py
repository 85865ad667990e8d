"""The optimizers under test, and a small driver for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbopt
from tests.contract import ROUTES, random_like, stepper
from tests.marks import chosen_values

# Each with all of its optional state switched on.
RULES = {
    "sgd": functools.partial(cbopt.sgd, momentum=0.9, dampening=0.1),
    "adagrad": cbopt.adagrad,
    "adam": functools.partial(cbopt.adam, amsgrad=True),
    "adamw": cbopt.adamw,
    "adan": cbopt.adan,
    "rmsprop": functools.partial(cbopt.rmsprop, momentum=0.9, centered=True),
    "lion": cbopt.lion,
    "lamb": cbopt.lamb,
    "adafactor": cbopt.adafactor,
    "muon": cbopt.muon,
}
ALL = {**RULES, "lbfgs": functools.partial(cbopt.lbfgs, linesearch=False, memory_size=3)}
# Shared checks pass a learning rate. A hundredth stands for a factor of 1, at which it learns.
ALL["lifelong"] = lambda learning_rate, rounding=None: cbopt.lifelong(
    factor=100 * learning_rate, rounding=rounding
)
WITH_RATES = {name: make for name, make in ALL.items() if name != "lifelong"}

each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)
each_optimizer = pytest.mark.parametrize("make", ALL.values(), ids=ALL)
# For what the driver does alike for every rule.
one_rule = pytest.mark.parametrize("make", chosen_values(RULES, "adamw"))
# L-BFGS and `lifelong` do without the driver.
few_optimizers = pytest.mark.parametrize("make", chosen_values(ALL, "adamw", "lbfgs", "lifelong"))
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def layer(dtype=jnp.float32):
    return random_like({"kernel": np.zeros((4, 6), dtype), "bias": np.zeros(6, dtype)}, seed=99)


def run(tx, params, gradients, route=cbopt.step):
    """The parameters and state after one jitted step for each of `gradients`."""
    step, state = stepper(tx, {}, route), jax.jit(tx.init)(params)
    for grads in gradients:
        params, state = step(params, state, grads)
    return params, state
