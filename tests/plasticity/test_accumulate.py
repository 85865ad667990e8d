"""Micro-batches: `accumulate` sums what methods read, and a bare `MultiSteps` does no harm."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.marks import few
from tests.plasticity.networks import KEY, eager, mlp, resets, stepper

PARAMS, UNITS = mlp((4, 6, 3))
STILL = optax.sgd(0.0)
REDO = cbopt.redo(STILL, UNITS, key=KEY, replace_every=1)
GIVEN = {"activations": {"h0": jnp.ones((1, 6))}}


@pytest.mark.parametrize(
    ("method", "wrapper", "route"),
    few(
        [
            (REDO, lambda tx: tx, "update"),
            (REDO, lambda tx: tx, "step"),
            (REDO, lambda tx: optax.apply_if_finite(optax.chain(optax.clip(9.0), tx), 1), "update"),
            (
                eager(cbopt.snr(STILL, UNITS, key=KEY), UNITS, replacement_rate=0.2),
                lambda tx: tx._replace(update=jax.jit(tx.update)),
                "step",
            ),
        ]
    ),
)
def test_micro_batches_count_as_one_batch(method, wrapper, route):
    """Each of five units fires in one micro-batch alone, and the sixth in none."""
    batches = np.float32([np.eye(5, 6), np.eye(5, 6)[::-1] * [1, 0, 2, 1, 1, 1]])
    tx = optax.chain(cbopt.accumulate(wrapper(method), 5))
    whole, split = (PARAMS, method.init(PARAMS)), (PARAMS, tx.init(PARAMS))
    step, micro_step = stepper(method, route), stepper(tx, route)
    for batch in batches:
        whole = step(*whole, PARAMS, activations={"h0": batch})
        for row in batch:
            split = micro_step(*split, PARAMS, activations={"h0": row[None]})
        chex.assert_trees_all_close(*((p, cbopt.report(s)) for p, s in (split, whole)), atol=1e-6)
    assert cbopt.report(split[1])["h0"].replacements > 0


def test_under_multi_steps_the_default_redo_spares_units_that_fire_now_and_then():
    """It sees every second row. Each of those has one live unit, and the second round lacks 4."""
    tx = optax.MultiSteps(cbopt.redo(STILL, UNITS, key=KEY, replace_every=5), 2)
    rows = np.eye(6, dtype="f4")[np.repeat([0, 1, 2, 3, 4, 0, 1, 2, 3, 5], 2)]

    def step(run, row):
        run = cbopt.step(tx, *run, PARAMS, activations={"h0": row[None]})
        return run, resets(run[1])["h0"]

    _, masks = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), rows)
    assert np.argwhere(masks).tolist() == [[9, 5], [19, 4]]


def test_a_state_is_the_same_under_multi_steps_and_is_left_as_it_was():
    tx = optax.MultiSteps(REDO, 4)
    state = tx.init(PARAMS)
    chex.assert_trees_all_equal(state.inner_opt_state, REDO.init(PARAMS))
    with jax.disable_jit():  # Then `cond` hands on the caller's own containers.
        jax.eval_shape(lambda: tx.update(PARAMS, state, PARAMS, **GIVEN))
    chex.assert_trees_all_equal(state, tx.init(PARAMS))


@pytest.mark.parametrize("wrapper", [optax.chain, lambda tx: optax.apply_if_finite(tx, 1)])
def test_keywords_that_get_lost_are_refused_and_the_remedy_keeps_them(wrapper):
    def traced(method, **extra):
        tx = wrapper(optax.MultiSteps(method, 2))
        jax.eval_shape(lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS, **extra))

    held, params = cbopt.consolidate(STILL), jnp.ones(2)
    for method, extra in ((REDO, GIVEN), (held, {"task": 0})):
        with pytest.raises(ValueError, match=r"cbopt\.accumulate for optax\.MultiSteps"):
            traced(method, **extra)
    tx = wrapper(cbopt.accumulate(held, 2))
    step = lambda state, task: (tx.update(params, state, params, task=task)[1], None)  # noqa: E731
    state, _ = jax.lax.scan(step, tx.init(params), jnp.repeat(jnp.arange(3), 2))
    assert optax.tree.get(state, "ended") == 2


def test_a_micro_batch_that_is_not_finite_spoils_only_its_own_step():
    tx, params = cbopt.accumulate(optax.apply_if_finite(optax.sgd(1.0), 9), 2), jnp.zeros(())
    step = lambda run, grad: (cbopt.step(tx, *run, grad), None)  # noqa: E731
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), jnp.array([np.nan, 1, 2, 4]))
    assert params == -3


def test_bad_input():
    with pytest.raises(ValueError, match="steps must be an integer of at least 1"):
        cbopt.accumulate(STILL, 0)
    tx = cbopt.accumulate(REDO, 2)
    with pytest.raises(ValueError, match="adopt_state"):
        tx.update(PARAMS, optax.MultiSteps(REDO, 2).init(PARAMS), PARAMS, **GIVEN)
    with pytest.raises(ValueError, match=r"'h0'.*6 units last"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, activations={"h0": jnp.ones((6, 1))})
