"""Each alternative to continual backprop follows its published rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import cbopt
from tests.marks import few
from tests.plasticity import reference
from tests.plasticity.networks import KEY, ROUTES, mlp, noise_like, resets, stepper

PARAMS, UNITS = mlp()
pytestmark = pytest.mark.parametrize("route", few(ROUTES))


@pytest.mark.parametrize(("utility", "decay"), [("activation", None), ("gradient", 0.0)])
def test_redo_resets_units_below_a_share_of_the_mean_score(route, utility, decay):
    rng, params = np.random.default_rng(0), PARAMS
    options = {"threshold": 0.6, "replace_every": 3, "utility": utility, "fresh": PARAMS}
    tx = cbopt.redo(optax.sgd(0.1), UNITS, key=KEY, utility_decay=decay, **options)
    step, state, seen = stepper(tx, route), tx.init(params), {name: [] for name in UNITS}
    for count in range(1, 10):
        grads = {k: g * rng.uniform(size=g.shape[-1]) for k, g in noise_like(params, rng).items()}
        hidden = {name: rng.normal(size=(64, 8)) * rng.uniform(size=8) for name in UNITS}
        chosen = {}
        for name, h in hidden.items():
            seen[name].append(
                np.abs(h if utility == "activation" else grads[f"w{name[1]}"]).mean(0)
            )
            score = np.mean(seen[name][-3 if decay is None else -1 :], 0)
            chosen[name] = (score / (score.mean() + 1e-9) <= 0.6) & (count % 3 == 0)
        drawn, zeroed = reference.reset_entries(UNITS, params, chosen)
        expected = {
            k: np.where(drawn[k], PARAMS[k], params[k] - 0.1 * grads[k]) * ~zeroed[k]
            for k in params
        }
        params, state = step(params, state, grads, activations=hidden)
        chex.assert_trees_all_equal(resets(state), chosen)
        chex.assert_trees_all_close(params, expected, atol=1e-6)
    assert cbopt.report(state)["h0"].replacements > 0


def test_shrink_and_perturb_scales_and_adds_gaussian_noise(route):
    params = {"w": jnp.linspace(-3, 3, 40_000).reshape(200, 200), "spared": jnp.ones(3)}
    options = {"shrink": 0.6, "noise_std": 0.01, "every": 2, "mask": {"w": True, "spared": False}}
    tx = cbopt.shrink_and_perturb(optax.sgd(0.5), key=KEY, **options)
    step, state, grads, draws = (
        stepper(tx, route),
        tx.init(params),
        optax.tree.ones_like(params),
        [],
    )
    for count in range(1, 5):
        plain = params["w"] - 0.5
        params, state = step(params, state, grads)
        if count % 2:
            np.testing.assert_allclose(params["w"], plain, atol=1e-7)
        else:
            draws.append(np.ravel(params["w"] - 0.6 * plain) / 0.01)
    assert min(stats.kstest(draw, "norm").pvalue for draw in draws) > 0.01
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.02
    np.testing.assert_array_equal(params["spared"], -1)


def test_l2_init_equals_training_on_the_penalised_loss(route):
    def penalty(params):
        return 0.3 / 2 * sum(jnp.sum((params[k] - PARAMS[k]) ** 2) for k in ("w0", "w1", "w2"))

    adam, rng = optax.adam(0.1), np.random.default_rng(0)
    tx = cbopt.l2_init(adam, strength=0.3, mask=lambda p: {k: k[0] == "w" for k in p})
    ours, theirs = (PARAMS, tx.init(PARAMS)), (PARAMS, adam.init(PARAMS))
    step, plain_step = stepper(tx, route), stepper(adam)
    for _ in range(10):
        grads = noise_like(PARAMS, rng)
        ours = step(*ours, grads)
        theirs = plain_step(*theirs, optax.tree.add(grads, jax.grad(penalty)(theirs[0])))
    chex.assert_trees_all_close(ours[0], theirs[0], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    few(
        [{"threshold": 0.2}, {"threshold": 0.2, "utility": "magnitude"}, {"fraction": 0.25}],
        1,
        pytest.mark.slow,
    ),
)
def test_selective_reinit_redraws_the_least_useful_weights(route, options):
    rng = np.random.default_rng(0)
    initial = {"w": jnp.asarray(rng.normal(50, 2, (40, 50)), jnp.float32)}
    params, grads, adam = noise_like(initial, rng), noise_like(initial, rng), optax.adam(0.01)
    tx = cbopt.selective_reinit(adam, key=KEY, every=2, **options)
    step, plain_step = stepper(tx, route), stepper(adam)
    new, state = step(*step(params, tx.init(initial), grads), grads)
    plain, plain_state = plain_step(*plain_step(params, adam.init(params), grads), grads)
    score = np.abs(plain["w"] * (1 if "utility" in options else grads["w"]))
    chosen = score <= (0.2 * score.mean() if "threshold" in options else np.sort(score, None)[499])
    np.testing.assert_allclose(new["w"][~chosen], plain["w"][~chosen], atol=1e-6)
    assert new["w"][chosen].mean() == pytest.approx(50, abs=0.4)
    assert new["w"][chosen].std() == pytest.approx(2, rel=0.1)
    mu, nu = plain_state[0].mu["w"], plain_state[0].nu["w"]
    np.testing.assert_allclose(state.inner_state[0].mu["w"], mu * ~chosen, rtol=1e-5)
    expected_nu = np.where(chosen, nu[~chosen].mean(), nu)
    np.testing.assert_allclose(state.inner_state[0].nu["w"], expected_nu, rtol=1e-5)


def test_selective_reinit_rounds_its_count_at_random(route):
    def redrawn(seed):
        tx = cbopt.selective_reinit(
            optax.sgd(0.0), key=jax.random.key(seed), fraction=0.13, every=1
        )
        return (
            stepper(tx, route)(jnp.ones(10), tx.init(jnp.zeros(10)), jnp.ones(10))[0] == 0
        ).sum()

    counts = jax.vmap(redrawn)(jnp.arange(2000))
    assert set(counts.tolist()) == {1, 2}
    assert counts.mean() == pytest.approx(1.3, abs=0.04)


@pytest.mark.parametrize(
    ("options", "shapes", "fans"),
    [
        ({}, {"kernel": (9, 4), "bias": (4,)}, {"kernel": 9, "bias": 9}),
        ({}, {"kernel": (9, 1), "bias": (1,)}, {"kernel": 9, "bias": 9}),
        ({}, {"kernel": (3, 3, 4, 2), "bias": (2,)}, {"kernel": 36, "bias": 36}),
        (
            {"output_axis": 0},
            {"weight": (2, 4, 3, 3), "bias": (2, 1, 1)},
            {"weight": 36, "bias": 36},
        ),
        (
            {"fan_in": {"layer/kernel": 4}},
            {"kernel": (5, 4, 3), "bias": (3,)},
            {"kernel": 4, "bias": 4},
        ),
    ],
)
def test_clip_weights_bounds_a_layer_by_its_fan_in(route, options, shapes, fans):
    params = {"layer": {k: jnp.zeros(s) for k, s in shapes.items()}, "norm": {"scale": jnp.ones(4)}}
    grads = noise_like(params, np.random.default_rng(0))
    tx = cbopt.clip_weights(optax.sgd(1.0), kappa=2.0, **options)
    new, _ = stepper(tx, route)(params, tx.init(params), grads)
    for name, fan in fans.items():
        expected = np.clip(-grads["layer"][name], -2 / fan**0.5, 2 / fan**0.5)
        np.testing.assert_allclose(new["layer"][name], expected, rtol=1e-6)
    np.testing.assert_allclose(new["norm"]["scale"], 1 - grads["norm"]["scale"], rtol=1e-6)
