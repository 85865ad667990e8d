"""`lifelong` among the library's methods and tools."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt._core.paths import leaves_by_path
from tests.adoption.states import FORMS
from tests.contract import ROUTES, assert_close, stepper
from tests.lifelong.runs import KEY, NETWORK, follow, learn, regression, squared_error, stacked_like
from tests.marks import chosen
from tests.plasticity.methods import METHODS, acting
from tests.plasticity.networks import eager

TX, START, UNITS = cbopt.lifelong(), NETWORK.init(KEY), NETWORK.units()


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["1", "0"])
def test_vmap_over_seeds(kernels, monkeypatch):
    monkeypatch.setenv("CBOPT_CPU_KERNELS", kernels)
    params = jax.vmap(NETWORK.init)(jax.random.split(KEY, 2))
    gradients = stacked_like(params, 10)
    together = jax.vmap(lambda *run: follow(TX, *run)[0], (0, 1))(params, gradients)
    own = jax.tree.map(lambda x: x[1], params), jax.tree.map(lambda x: x[:, 1], gradients)
    assert_close(jax.tree.map(lambda x: x[1], together), follow(TX, *own)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", chosen(METHODS, "continual_backprop", "plastic", "l2_init"))
def test_inside_every_method(name):
    x, y = (part[0] for part in regression(1))
    tx = acting(name, TX, UNITS)
    grads, stats = jax.grad(squared_error)(START, x, y), NETWORK.apply(START, x)[1]
    results = []
    for route in ROUTES.values():
        step, run = stepper(tx, {"activations": stats}, route), (START, tx.init(START))
        results.append(step(*step(*run, grads), grads)[0])
    assert_close(*results)
    assert np.any(results[0][0]["bias"])


def test_a_reset_clears_the_trail_and_gives_usual_energies():
    gradients = stacked_like(START, 4)
    gradients[0]["kernel"][..., 3] *= 1e-3
    gradients[1]["kernel"][:, 3] *= 1e-3
    lowest = lambda gradient: gradient * 0 + (jnp.arange(16) != 3)  # noqa: E731
    tx = eager(TX, UNITS, utility=lowest, replacement_rate=1 / 64, replace_every=4)
    (_, plain), (_, state) = follow(TX, START, gradients), follow(tx, START, gradients)
    assert cbopt.report(state)["hidden0"].replacements == 1
    mended, is_other = state.inner_state, np.arange(16) != 3
    np.testing.assert_allclose(mended.trail[0]["kernel"], plain.trail[0]["kernel"] * is_other)
    np.testing.assert_allclose(mended.trail[1]["kernel"].T, plain.trail[1]["kernel"].T * is_other)
    for field, path in [("output_energy", "0/kernel"), ("input_energy", "1/kernel")]:
        before, after = (getattr(x, field)[path].ravel() for x in (plain, mended))
        np.testing.assert_allclose(after, np.where(is_other, before, before[is_other].mean()), 1e-5)


@pytest.mark.parametrize("form", [name for name in FORMS if name != "leaves"])
@pytest.mark.parametrize("adam", [optax.adamw, cbopt.adamw])
def test_a_running_adam_job_switches(adam, form):
    def around(inner):
        return cbopt.l2_init(inner, strength=1e-6)

    old = around(adam(optax.linear_schedule(1e-2, 1e-3, 500)))
    params, saved, before = learn(old, squared_error, START, *regression(500))
    tx = around(cbopt.lifelong(factor=lambda count: count >= 500))
    state = cbopt.adopt_state(tx, params, FORMS[form](saved))
    chex.assert_trees_all_equal(state.anchor, START)
    _, _, after = learn(tx, squared_error, params, *regression(500, seed=4), state=state)
    assert state.inner_state.count == 500 and after.mean() < before[-250:].mean()


def test_other_optimizers_are_not_given_up_unasked():
    with pytest.raises(ValueError, match="would be lost"):
        cbopt.adopt_state(TX, START, cbopt.lion(0.1).init(START))


@pytest.mark.parametrize("change", ["grown", "reordered"])
def test_an_edited_tensor_starts_afresh_and_the_rest_go_on(change):
    params, saved = follow(TX, START, stacked_like(START, 10))
    origins = {"0/kernel": {0: [5, 4, 3, 2, 1, 0]}} if change == "reordered" else None
    params[0]["kernel"] = jnp.ones((6 if origins else 9, 16))
    state = leaves_by_path(cbopt.adopt_state(TX, params, saved, origins=origins))
    fresh, old = leaves_by_path(TX.init(params)), leaves_by_path(saved)
    chex.assert_trees_all_equal(state, {p: (fresh if "0/kernel" in p else old)[p] for p in state})
