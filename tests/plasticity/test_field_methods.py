"""The methods that the field compares with, each against its rule in float64 numpy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import cbopt
from tests.marks import few
from tests.plasticity.networks import KEY, eager, loss, mlp, noise_like, resets, stepper

PARAMS, UNITS = mlp((4, 6, 3))
FRESH = noise_like(PARAMS, np.random.default_rng(1), 0.3)
pytestmark = pytest.mark.parametrize("route", few(["update", "step"]))


def wide(tree):
    return jax.tree.map(lambda x: np.array(x, float), tree)


@pytest.mark.parametrize("moments", ["typical", "zero", "restart"])
def test_reset_layers_blends_with_fresh_weights_on_schedule(route, moments):
    adam, rng = optax.adam(0.01), np.random.default_rng(0)
    options = {"every": 4, "at": [1], "keep": 0.4, "fresh_scale": 0.1, "moments": moments}
    tx = cbopt.reset_layers(adam, "?1", key=KEY, fresh=lambda key: FRESH, **options)
    step, plain_step, params, state = stepper(tx, route), stepper(adam), PARAMS, tx.init(PARAMS)
    for count in range(1, 10):
        grads = noise_like(PARAMS, rng)
        expected, (moved, _) = plain_step(params, state.inner_state, grads)
        params, state = step(params, state, grads)
        if count in (1, 4, 8):
            expected |= {p: 0.4 * expected[p] + 0.1 * FRESH[p] for p in ("w1", "b1")}
            zeros = {p: 0 * PARAMS[p] for p in ("w1", "b1")}
            nu = moved.nu | zeros if moments == "zero" else moved.nu
            moved = moved._replace(mu=moved.mu | zeros, nu=nu)
            moved = adam.init(PARAMS)[0] if moments == "restart" else moved
        chex.assert_trees_all_close((params, state.inner_state[0]), (expected, moved), atol=1e-6)


def test_reset_layers_draws_anew_each_time_at_the_initial_scale(route):
    params = {"w": 0.1 * jax.random.normal(KEY, (200, 100))}
    tx = cbopt.reset_layers(optax.sgd(1.0), key=KEY, every=1)
    first = stepper(tx, route)(params, tx.init(params), params)
    draws = [run[0]["w"].ravel() for run in (first, stepper(tx, route)(*first, params))]
    np.testing.assert_allclose(np.std(draws, 1), 0.1, rtol=0.02)
    assert abs(np.corrcoef(draws)[0, 1]) < 0.03


def test_a_partial_reset_moves_an_anchor_likewise(route):
    inner = cbopt.l2_init(optax.sgd(0.1), strength=0.1)
    tx = cbopt.reset_layers(inner, key=KEY, every=1, keep=0.8, fresh=FRESH)
    _, state = stepper(tx, route)(PARAMS, tx.init(PARAMS), PARAMS)
    expected = {p: 0.8 * PARAMS[p] + 0.2 * FRESH[p] for p in PARAMS}
    chex.assert_trees_all_close(state.inner_state.anchor, expected, atol=1e-6)


def test_snr_replaces_units_whose_silence_is_improbable(route):
    rng, tx = np.random.default_rng(0), cbopt.snr(optax.sgd(0.0), UNITS, key=KEY, threshold=0.2)
    step, run = stepper(tx, route), (PARAMS, tx.init(PARAMS))
    silence, gap, total = [0] * 6, [None] * 6, 0
    for _ in range(300):
        fires = rng.uniform(size=6) < [0.0, 0.05, 0.1, 0.3, 0.6, 1.0]
        run = step(*run, PARAMS, activations={"h0": np.float32([fires, *np.zeros((11, 6))])})
        for unit in range(6):
            if fires[unit] and silence[unit]:
                gap[unit] = 0.9 * (gap[unit] or silence[unit]) + 0.1 * silence[unit]
            silence[unit] = 0 if fires[unit] else silence[unit] + 1
            a, mean = silence[unit], gap[unit]
            chance = (1 - 1 / mean) ** max(a - 1, 0) if mean else np.exp(-12 * a / 8000)
            is_reset = a > 6 and 12 * a > 100 and chance <= 0.2
            assert resets(run[1])["h0"][unit] == is_reset
            if is_reset:
                silence[unit], gap[unit], total = 0, None, total + 1
    assert cbopt.report(run[1])["h0"].replacements == total > 5


def test_trac_follows_the_paper(route):
    x = np.random.default_rng(0).normal(size=(16, 4)).astype("f4")
    tx, gradient = cbopt.trac(optax.sgd(0.01)), jax.jit(jax.grad(lambda p: loss(p, x)[0]))
    step, params, state = stepper(tx, route), PARAMS, tx.init(PARAMS)
    start, betas = wide(PARAMS), 1 - 10.0 ** -np.arange(1, 7)
    offset, v, sigma, scale, scales = wide(optax.tree.zeros_like(PARAMS)), 0, 1e-8, 0, []
    for _ in range(60):
        grads = gradient(params)
        params, state = step(params, state, grads)
        delta = {p: offset[p] / (scale + 1e-8) for p in start}
        h = sum(np.vdot(grads[p], delta[p]) for p in start)
        v, sigma = betas**2 * v + h**2, betas * sigma - h
        scale = np.sum(
            1e-8 * special.erfi(sigma / (np.sqrt(2 * v) + 1e-8)) / special.erfi(0.5**0.5)
        )
        offset = {p: max(scale, 0) * (delta[p] - 0.01 * wide(grads[p])) for p in start}
        scales.append(scale)
        np.testing.assert_allclose(state.scale, scale, rtol=2e-3)
    chex.assert_trees_all_close(params, optax.tree.add(start, offset), atol=2e-4)
    assert scales[:2] == pytest.approx([1.008e-7, 6.0e-8], rel=0.01)  # from the authors' logs
    assert scale > 0.01


def test_trac_does_not_scale_a_reset_in_either_order(route):
    hidden, options = {"h0": jnp.arange(6.0)[None]}, {"replacement_rate": 0.2, "maturity_steps": 1}
    outer = cbopt.trac(eager(optax.sgd(0.1), UNITS, fresh=FRESH, **options))
    for tx in (outer, eager(cbopt.trac(optax.sgd(0.1)), UNITS, fresh=FRESH, **options)):
        params, state = stepper(tx, route)(PARAMS, tx.init(PARAMS), PARAMS, activations=hidden)
        np.testing.assert_allclose(params["w0"][:, 0], FRESH["w0"][:, 0], atol=1e-6)
        assert not params["w1"][0].any() and not optax.tree.get(state, "direction")["w1"][0].any()


def test_normalize_and_project_holds_each_hidden_matrix_of_a_stack(route):
    rng, shapes = np.random.default_rng(0), {"stack": (3, 4, 5), "head": (5, 2), "bias": (3, 5)}
    params = noise_like({name: np.zeros(shape, "f4") for name, shape in shapes.items()}, rng)
    matrices = {"stack": cbopt.Matrix(1, 2, stack=0), "head": cbopt.Matrix(0, 1, role="head")}
    tx = cbopt.normalize_and_project(optax.sgd(1.0), every=2, matrices=matrices)
    step, grads = stepper(tx, route), noise_like(params, rng)
    new, _ = step(*step(params, tx.init(params), grads), grads)
    expected = {name: params[name] - 2 * grads[name] for name in params}
    for layer, initial in zip(expected["stack"], params["stack"], strict=True):
        layer *= np.linalg.norm(initial) / np.linalg.norm(layer)
    chex.assert_trees_all_close(new, expected, atol=1e-5)


def test_regularize_spectrum_converges_to_the_gradient_of_the_penalty(route):
    rng, shapes = np.random.default_rng(0), {"conv": (2, 2, 3, 5), "bias": (5,), "scale": (5,)}
    params = noise_like({name: np.zeros(shape, "f4") for name, shape in shapes.items()}, rng)
    tx = cbopt.regularize_spectrum(optax.sgd(1.0), key=KEY, strength=1e-3)
    step, state = stepper(tx, route), tx.init(params | {"scale": jnp.ones(5)})
    for _ in range(100):
        new, state = step(params, state, optax.tree.zeros_like(params))
    u, s, v = np.linalg.svd(wide(params["conv"]).reshape(12, 5))
    b, scale = wide(params["bias"]), wide(params["scale"])
    slopes = {
        "conv": 4 * (s[0] ** 2 - 1) * s[0] * np.outer(u[:, 0], v[0]).reshape(2, 2, 3, 5),
        "bias": 4 * (b @ b) * b,
        "scale": 4 * (scale**2 - 1) * scale,
    }
    chex.assert_trees_all_close(new, optax.tree.add_scale(params, -1e-3, slopes), atol=1e-5)


def test_soft_resets_move_each_unit_by_its_share(route):
    options = {"replacement_rate": 0.05, "replace_every": 2, "soft": 4.0, "utility": "activation"}
    tx = eager(optax.sgd(0.0), UNITS, fresh=FRESH, **options)
    step, h = stepper(tx, route), np.float32([[0.1, 0.5, 1.0, 1.2, 1.5, 3.0]])
    once = step(PARAMS, tx.init(PARAMS), PARAMS, activations={"h0": h})
    chex.assert_trees_all_equal(once[0], PARAMS)
    share = 0.1 * np.minimum(1, 2 * special.expit(-4 * (h[0] / h.mean() - 1)))
    expected = PARAMS | {
        "w0": (1 - share) * PARAMS["w0"] + share * FRESH["w0"],
        "w1": (1 - share[:, None]) * PARAMS["w1"],
    }
    chex.assert_trees_all_close(step(*once, PARAMS, activations={"h0": h})[0], expected, atol=1e-6)


def test_the_outgoing_gradient_is_the_slope_of_the_loss_in_a_units_gain(route):
    x = np.random.default_rng(0).normal(size=(16, 4)).astype("f4")

    def gated(params, gains):
        return jnp.mean((gains * jnp.tanh(x @ params["w0"] + params["b0"]) @ params["w1"]) ** 2)

    grads, slopes = jax.grad(gated, (0, 1))(PARAMS, jnp.ones(6))
    tx = eager(optax.sgd(1.0), UNITS, utility="outgoing_gradient")
    _, state = stepper(tx, route)(PARAMS, tx.init(PARAMS), grads)
    np.testing.assert_allclose(cbopt.report(state)["h0"].utility, np.abs(slopes), rtol=1e-4)
