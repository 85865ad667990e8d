"""The average is numpy's, follows resets, and gets batch statistics as the manual says."""

import re
from pathlib import Path

import chex
import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from tests.contract import ROUTES
from tests.marks import few
from tests.plasticity.networks import KEY, loss, mlp

PAGE = Path(__file__).resolve().parents[2] / "docs/keeping.md"
RNG = np.random.default_rng(0)
START = {"a": jnp.full(3, 2.0), "b": jnp.ones((2, 2))}
GRADS = {name: RNG.normal(size=(12, *x.shape)).astype("f4") for name, x in START.items()}
SGD = optax.sgd(0.1)


def trained(tx, params=START, route="step"):
    """The weights and the evaluation weights after each step, and the last state."""

    def step(carry, grads):
        params, state = ROUTES[route](tx, *carry, optax.tree.cast_like(grads, carry[0]))
        return (params, state), (params, cbopt.evaluation_params(state, params))

    (_, state), history = jax.lax.scan(step, (params, tx.init(params)), GRADS)
    return *jax.device_get(history), state


def running_means(path, horizon=5, resets=None):
    mean, means = 0.0, []
    for t, weights in enumerate(np.asarray(path, float)):
        share = np.where(False if resets is None else resets[t], 1, 1 / min(t + 1, horizon))
        means.append(mean := (1 - share) * mean + share * weights)
    return np.array(means)


def averaged(inner, **options):
    return cbopt.average(inner, horizon=5, **options)


def shrunk(inner):
    return cbopt.shrink_and_perturb(inner, key=KEY, shrink=0.5, noise_std=0.0, every=2)


@pytest.mark.parametrize(
    ("around", "route"),
    [
        (lambda average: average(SGD), "step"),
        (lambda average: optax.chain(average(optax.scale_by_adam()), optax.scale(-0.1)), "update"),
        (lambda average: shrunk(average(SGD)), "step"),
        (
            lambda average: optax.partition(
                dict.fromkeys("ab", average(SGD)), {x: x for x in "ab"}
            ),
            "update",
        ),
    ],
)
def test_it_is_the_mean_of_the_weights_that_really_arrive(around, route):
    path, served, _ = trained(around(averaged), route=route)
    chex.assert_trees_all_close(path, trained(around(lambda tx: tx))[0], atol=1e-6)
    chex.assert_trees_all_close(served, jax.tree.map(running_means, path), atol=1e-6)
    np.testing.assert_array_equal(served["a"][0], path["a"][0])


def test_micro_batches_count_as_one_step_and_a_mask_leaves_tensors_out():
    path, served, _ = trained(optax.MultiSteps(averaged(SGD, mask={"a": True, "b": False}), 2))
    np.testing.assert_allclose(served["a"][1::2], running_means(path["a"][1::2]), atol=1e-6)
    np.testing.assert_array_equal(served["a"][2::2], served["a"][1:-1:2])
    np.testing.assert_array_equal(served["b"], path["b"])


def test_narrow_weights_train_as_without_it_and_are_averaged_in_float32():
    params, inner = optax.tree.cast(START, jnp.bfloat16), cbopt.sgd(0.1)
    path, served, state = trained(averaged(inner), params)
    chex.assert_trees_all_equal(path, trained(inner, params)[0])
    np.testing.assert_allclose(state.earlier["a"], running_means(path["a"])[-2], rtol=1e-6)
    assert served["a"].dtype == jnp.bfloat16


def test_a_stack_of_runs_with_their_own_horizons():
    def run(horizon):
        tx, params = cbopt.average(SGD, horizon=horizon), START["a"]
        step = lambda carry, grads: (lambda new: (new, new[0]))(cbopt.step(tx, *carry, grads))  # noqa: E731
        return jax.lax.scan(step, (params, tx.init(params)), GRADS["a"])

    (params, state), paths = jax.vmap(run)(jnp.array([1, 3, 20]))
    expected = [running_means(*x)[-1] for x in zip(paths, (1, 3, 20), strict=True)]
    np.testing.assert_allclose(cbopt.evaluation_params(state, params), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_outside", few([True, False]))
def test_it_never_blends_a_unit_with_the_one_that_replaced_it(is_outside):
    def renewed(inner):
        return cbopt.continual_backprop(
            inner, units, key=KEY, replacement_rate=0.05, maturity_steps=2
        )

    params, units = mlp((4, 6, 3))
    tx = averaged(renewed(SGD)) if is_outside else renewed(averaged(SGD))

    def step(carry, x):
        grads, hidden = jax.grad(loss, has_aux=True)(carry[0], x)
        params, state = cbopt.step(tx, *carry, grads, activations=hidden)
        served = cbopt.evaluation_params(state, params)
        return (params, state), (params, served, cbopt.report(state)["h0"].reset)

    inputs = RNG.normal(size=(20, 4, 4))
    path, served, resets = jax.device_get(jax.lax.scan(step, (params, tx.init(params)), inputs)[1])
    assert resets.sum() > 2
    for name, masks in {"w0": resets, "b0": resets, "w1": resets[..., None], "b1": None}.items():
        np.testing.assert_allclose(served[name], running_means(path[name], 5, masks), atol=1e-5)


def test_schedule_free_weights_are_found_inside_wrappers_and_others_are_the_parameters():
    inner = optax.contrib.schedule_free_sgd(0.5)
    path, served, state = trained(optax.chain(optax.clip(1.0), shrunk(inner)))
    params, last = jax.tree.map(lambda x: x[-1], (path, served))
    expected = optax.contrib.schedule_free_eval_params(state[1].inner_state, params)
    chex.assert_trees_all_close(last, expected, atol=1e-6)
    assert not np.allclose(last["a"], params["a"], atol=1e-3)
    chex.assert_trees_all_equal(cbopt.evaluation_params(optax.adam(1).init(START), START), START)


@pytest.mark.slow
def test_it_joins_a_running_job_and_a_grown_model():
    tx, adam = averaged(optax.adam(0.1)), optax.adam(0.1)
    state = cbopt.adopt_state(tx, START, trained(adam)[2])
    chex.assert_trees_all_equal(cbopt.evaluation_params(state, START), START)
    path, served, state = trained(tx)
    grown = {"a": np.append(path["a"][-1], np.float32(7)), "b": path["b"][-1]}
    found = cbopt.evaluation_params(cbopt.adopt_state(tx, grown, state), grown)
    np.testing.assert_allclose(found["a"], [*served["a"][-1], 7], rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda state: cbopt.average(SGD, horizon=0.5), "horizon must be at least 1"),
        (lambda state: cbopt.evaluation_params(START, state), "The order is"),
        (lambda state: cbopt.evaluation_params(state, {"params": START}), "no such leaf"),
        (lambda state: cbopt.evaluation_params([state, state], START), "several optimizers"),
        (
            lambda state: cbopt.evaluation_params(flax.serialization.to_state_dict(state), START),
            "without a target",
        ),
    ],
)
def test_bad_input_is_refused(use, words):
    with pytest.raises(ValueError, match=words):
        use(averaged(SGD).init(START))


INPUTS = RNG.normal(2, size=(256, 2)).astype("f4")
SWINGING = cbopt.average(optax.sgd(1.0), horizon=100)


def swing(params, t):
    """Gradients that take the matrix alone to the identity plus and minus 2, in turn."""
    goal = jnp.eye(2) + 2 * (-1) ** t
    return jax.tree.map(lambda x: x - goal if x.ndim == 2 else 0 * x, params)


def in_linen(manual):
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(not train, momentum=0.5)(nn.Dense(2, use_bias=False)(x))

    def step(carry, t):
        params, state = cbopt.step(SWINGING, *carry[:2], swing(carry[0], t))
        return (
            params,
            state,
            manual["serve_linen"](Normed(), carry[2], state, params, INPUTS),
        ), None

    served = Normed().init(KEY, INPUTS, False)
    start = served["params"], SWINGING.init(served["params"]), served
    return Normed().apply(jax.lax.scan(step, start, jnp.arange(100))[0][2], INPUTS, False)


def in_nnx(manual):
    @nnx.jit
    def step(served, optimizer, model, t):
        optimizer.update(model, swing(nnx.state(model, nnx.Param), t))
        manual["serve_nnx"](served, optimizer, model, INPUTS)

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 2, use_bias=False, rngs=rngs), nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    served, optimizer = nnx.clone(model), nnx.Optimizer(model, SWINGING, wrt=nnx.Param)
    for t in range(100):
        step(served, optimizer, model, t)
    np.testing.assert_allclose(model.layers[0].kernel[...], np.eye(2) - 2, atol=1e-5)
    return served(INPUTS)


def in_equinox(manual):
    @eqx.filter_jit
    def step(model, state, statistics, t):
        model, state = cbopt.step(SWINGING, model, state, swing(eqx.filter(model, eqx.is_array), t))
        return model, state, *manual["serve_equinox"](statistics, state, model, INPUTS)

    def build():
        norm = eqx.nn.BatchNorm(2, "batch", momentum=0.5, mode="batch")
        return eqx.nn.Sequential([eqx.nn.Linear(2, 2, use_bias=False, key=KEY), norm])

    model, statistics = eqx.nn.make_with_state(build)()
    state = SWINGING.init(eqx.filter(model, eqx.is_array))
    for t in np.arange(100):
        model, state, served, statistics = step(model, state, statistics, t)
    return jax.vmap(served, (0, None), (0, None))(INPUTS, statistics)[0]


@pytest.mark.slow
@pytest.mark.parametrize("library", [in_linen, in_nnx, in_equinox])
def test_the_manuals_batch_statistics_fit_the_average(library):
    manual = {"cbopt": cbopt, "jax": jax}
    exec(re.search(r"^import equinox[^`]*", PAGE.read_text(), re.MULTILINE)[0], manual)
    expected = (INPUTS - INPUTS.mean(0)) / INPUTS.std(0)
    np.testing.assert_allclose(library(manual), expected, atol=0.06)
