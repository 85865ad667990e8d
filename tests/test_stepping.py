"""When `step` takes a tuned route, and when it must not."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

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


PARAMS = {"w": jnp.ones(2), "index": jnp.arange(2)}


@pytest.mark.parametrize("tx", [optax.sgd(0.5), optax.adam(0.5), cbopt.adam(0.5)])
@pytest.mark.parametrize("of_index", [None, np.zeros(2, jax.dtypes.float0)])
def test_a_swap_is_refused_if_the_trees_show_it_and_keywords_work(tx, of_index):
    state, grads = tx.init({"w": PARAMS["w"], "index": None}), PARAMS | {"index": of_index}
    with pytest.raises(ValueError, match=r"The order is cbopt.step\(tx, params, state, grads\)"):
        cbopt.step(tx, grads, state, PARAMS)
    params, grads = (PARAMS | {"index": None},) * 2
    for swapped in ((tx, state, params, grads), (tx, params, grads, state), (params, tx, state, 0)):
        with pytest.raises(ValueError, match="The order is"):
            cbopt.step(*swapped)
    new, _ = cbopt.step(tx, grads=grads, state=state, params=params)
    np.testing.assert_allclose(new["w"], 0.5, rtol=1e-4)


@pytest.mark.parametrize(
    "tx",
    [
        cbopt.adamw(0.1, state_dtype=jnp.int8),
        cbopt.adafactor(),
        cbopt.muon(0.1),
        cbopt.lbfgs(),
        cbopt.by_path({"*": cbopt.lion(0.1), "b": optax.adam(0.1)}),
        cbopt.clip_weights(cbopt.adagrad(0.1, initial_accumulator_value=0.5), kappa=1.0),
    ],
)
def test_init_takes_shapes(tx):
    params = {"w": jnp.ones((64, 64)), "b": jnp.ones(64)}
    chex.assert_trees_all_equal(tx.init(jax.eval_shape(lambda: params)), tx.init(params))


def test_an_anchor_from_shapes_is_a_shape():
    shape = jax.ShapeDtypeStruct((3,), jnp.float32)
    state = cbopt.l2_init(cbopt.adam(0.1), strength=0.1).init(shape)
    (anchor,) = jax.tree.leaves(state._replace(inner_state=None))
    assert isinstance(anchor, jax.ShapeDtypeStruct) and anchor.shape == (3,)
    assert state.inner_state.mu.tolist() == [0, 0, 0]
