"""When `step` takes a tuned route, and when it must not."""

import functools

import jax
import jax.numpy as jnp
import optax

import cbopt
from cbopt._core import stepping

ONE = jnp.ones(())


def marked():
    """A transformation whose routes can be told apart: update adds 1, and the tuned step 2."""
    return stepping.transformation(
        lambda params: (),
        lambda grads, state, params=None: (ONE, state),
        lambda params, state, grads: (params + 2, state),
    )


def test_the_tuned_route_survives_rebuilding_the_tuple():
    assert cbopt.step(jax.tree.map(lambda fn: fn, marked()), ONE, (), ONE)[0] == 3


def test_a_wrapper_is_not_bypassed():
    tx = marked()
    wrapper = functools.wraps(tx.update)(lambda *args: tx.update(*args))
    assert cbopt.step(tx._replace(update=wrapper), ONE, (), ONE)[0] == 2


def test_any_transformation_gets_its_keywords_and_may_skip_a_leaf():
    def update(grads, state, params, *, scale):
        return optax.tree.scale(scale, grads), state

    tx = optax.GradientTransformationExtraArgs(lambda params: (), update)
    assert cbopt.step(tx, [ONE, ONE], (), [ONE, None], scale=4.0)[0] == [5, 1]
