import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Axis, Units
from tests.marks import few
from tests.plasticity import reference
from tests.plasticity.networks import (
    KEY,
    ROUTES,
    eager,
    mlp,
    noise_like,
    random_activations,
    resets,
    stepper,
    train,
)

INT32_MAX = 2**31 - 1
PARAMS, UNITS = mlp()
ZERO_GRADS = optax.tree.zeros_like(PARAMS)


@pytest.mark.parametrize(
    ("utility", "track_weights", "moments", "route"),
    few(
        [
            ("contribution", False, "typical", "step"),
            ("contribution", False, "typical", "update"),
            ("contribution", True, "keep", "step"),
            ("zero_contribution", False, "zero", "update"),
            ("adaptable_contribution", True, "typical", "update"),
            ("feature_by_input", False, "keep", "step"),
            ("weight", True, "zero", "step"),
            ("adaptation", False, "typical", "step"),
            ("activation", True, "typical", "step"),
            ("gradient", False, "typical", "update"),
        ],
        2,
        pytest.mark.slow,
    ),
)
def test_agrees_with_numpy_at_every_step(utility, track_weights, moments, route):
    rng = np.random.default_rng(0)
    params, fresh = PARAMS, noise_like(PARAMS, rng, 0.3)
    shared = {"utility": utility, "track_weights": track_weights, "moments": moments}
    expected = reference.Chain(params, fresh, rate=5 / 32, maturity=3, decay=0.9, **shared)
    options = {"replacement_rate": 5 / 32, "maturity_steps": 3, "utility_decay": 0.9}
    tx = eager(cbopt.adam(0.01), UNITS, fresh=fresh, **options, **shared)
    step, state, total = stepper(tx, route), tx.init(params), 0
    for _ in range(60):
        grads, hidden = noise_like(params, rng), random_activations(params, rng)
        params, state = step(params, state, grads, activations=hidden)
        chosen = expected.step(grads, list(hidden.values()), 0.01)
        assert [np.flatnonzero(mask).tolist() for mask in resets(state).values()] == chosen
        chex.assert_trees_all_close(params, expected.params, atol=2e-6, rtol=1e-5)
        chex.assert_trees_all_close(state.inner_state.nu, expected.adam.v, rtol=1e-4)
        total += len(chosen[0])
    assert cbopt.report(state)["h0"].replacements == total > 40
    np.testing.assert_array_equal(cbopt.report(state)["h1"].age, expected.age[1])


@pytest.mark.parametrize("route", few(ROUTES))
@pytest.mark.parametrize("dtype", few([jnp.float32, jnp.bfloat16, jnp.float16], 2))
@pytest.mark.slow
def test_outgoing_weights_are_exactly_zero_and_all_else_is_untouched(route, dtype):
    rng, params = np.random.default_rng(0), optax.tree.cast(PARAMS, dtype)
    inner = cbopt.adamw(0.01)
    tx = eager(inner, UNITS, replacement_rate=0.25, maturity_steps=1)
    grads, hidden = noise_like(params, rng), random_activations(params, rng)
    new, state = stepper(tx, route)(params, tx.init(params), grads, activations=hidden)
    plain, _ = stepper(inner, route)(params, inner.init(params), grads)
    drawn, zeroed = reference.reset_entries(UNITS, params, resets(state))
    assert zeroed["w1"].sum() == 2 * 8
    chex.assert_trees_all_equal_dtypes(new, params)
    for path, value in jax.device_get(new).items():
        untouched = ~drawn[path] & ~zeroed[path]
        assert (value[zeroed[path]] == 0).all()
        assert (value != plain[path])[drawn[path]].all()
        np.testing.assert_allclose(
            value[untouched].astype(float), plain[path][untouched].astype(float), atol=1e-7
        )


@pytest.mark.parametrize("replace_every", [1, 50])
@pytest.mark.slow
def test_long_run_replacements_equal_the_rate(replace_every):
    params, units = mlp((3, 40, 2))
    options = {"replacement_rate": 1e-3, "maturity_steps": 1, "replace_every": replace_every}
    _, state, masks = train(eager(optax.sgd(0.01), units, **options), params, 10_000)
    assert masks["h0"].sum() == cbopt.report(state)["h0"].replacements
    assert 399 <= masks["h0"].sum() <= 400
    assert not ((np.flatnonzero(masks["h0"].any(1)) + 1) % replace_every).any()


def test_rates_by_group_and_by_schedule():
    rates = {"h0": 0.0, "h1": optax.piecewise_constant_schedule(1 / 8, {10: 2.0})}
    tx = eager(optax.sgd(0.01), UNITS, replacement_rate=rates, maturity_steps=1)
    _, _, masks = train(tx, PARAMS, 20)
    assert not masks["h0"].any()
    assert masks["h1"].sum(1).tolist() == [1] * 10 + [2] * 10


def test_ties_go_to_the_lower_index_so_centered_recycles_the_first_relu_units():
    tx = eager(optax.sgd(0.01), UNITS, utility="centered", maturity_steps=1)
    _, state, masks = train(tx, PARAMS, 20)
    assert not cbopt.report(state)["h0"].utility.any()
    assert masks["h0"].sum(0).tolist() == [10] + [0] * 7


@pytest.mark.slow
def test_random_utility_spreads_replacements_evenly():
    tx = eager(optax.sgd(0.01), UNITS, utility="random", replacement_rate=1 / 8, maturity_steps=1)
    counts = train(tx, PARAMS, 800)[2]["h0"].sum(0)
    assert np.abs(counts - 100).max() < 4 * 9.4  # four binomial standard deviations


def test_a_function_reads_the_signals_it_names():
    tx = eager(
        optax.sgd(0.0), UNITS, utility=lambda active, mean, incoming: active - mean * incoming
    )
    hidden = jax.tree.map(jax.nn.relu, random_activations(PARAMS, np.random.default_rng(0)))
    _, state = stepper(tx)(PARAMS, tx.init(PARAMS), ZERO_GRADS, activations=hidden)
    h = np.asarray(hidden["h0"])
    expected = (h != 0).mean(0) - h.mean(0) * np.abs(PARAMS["w0"]).sum(0)
    np.testing.assert_allclose(cbopt.report(state)["h0"].utility, expected, atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_and_empty_statistics_are_skipped(bad):
    tx = eager(optax.sgd(0.0), UNITS, utility="activation", replacement_rate=0.0)
    step, ones = stepper(tx), jnp.ones((2, 8))
    stats = cbopt.activation_stats
    _, state = step(
        PARAMS, tx.init(PARAMS), ZERO_GRADS, activations={"h0": stats(ones), "h1": stats(ones)}
    )
    spoiled = {"h0": stats((3 * ones).at[0, 0].set(bad)), "h1": stats(ones, where=ones < 0)}
    _, state = step(PARAMS, state, ZERO_GRADS, activations=spoiled)
    report = cbopt.report(state)
    np.testing.assert_allclose(report["h0"].utility, [1] + [(0.99 + 3) / 1.99] * 7, rtol=1e-5)
    np.testing.assert_allclose(report["h1"].utility, 1, rtol=1e-5)


def test_a_unit_with_no_reading_yet_is_taken_last():
    options = {"replacement_rate": 1 / 8, "maturity_steps": 1}
    tx = eager(optax.sgd(0.0), UNITS, **options)
    hidden = dict.fromkeys(UNITS, jnp.ones((1, 8)).at[0, 0].set(jnp.nan).at[0, 5].set(0))
    _, state = stepper(tx)(PARAMS, tx.init(PARAMS), ZERO_GRADS, activations=hidden)
    assert np.flatnonzero(resets(state)["h0"]).tolist() == [5]


def test_counters_at_their_limit_still_behave():
    tx = eager(optax.adam(0.01), UNITS, replace_every=2, sample_every=3, maturity_steps=1)
    state = tx.init(PARAMS)
    full = lambda x: jnp.full_like(x, INT32_MAX - 1)  # noqa: E731
    stacks = {
        name: g._replace(age=full(g.age), replacements=full(g.replacements))
        for name, g in state.stacks.items()
    }
    params, end, masks = train(
        tx, PARAMS, 12, state._replace(count=full(state.count), stacks=stacks)
    )
    assert masks["h0"].sum(1).tolist() == [0, 1] * 6
    report = cbopt.report(end)["h0"]
    assert end.count == report.replacements == report.age.max() == INT32_MAX
    assert report.age.min() == 0
    assert (end.seed != state.seed).any()
    chex.assert_tree_all_finite(params)


@pytest.mark.slow
def test_vmap_over_seeds_and_hyperparameters_equals_separate_runs():
    @jax.jit
    def run(seed, rate, decay, maturity):
        options = {"replacement_rate": rate, "utility_decay": decay, "maturity_steps": maturity}
        return train(
            eager(cbopt.adam(0.01), UNITS, key=jax.random.key(seed), **options), PARAMS, 25
        )

    settings = [(0, 1 / 16, 0.9, 2), (1, 1 / 16, 0.9, 2), (2, 3 / 32, 0.5, 5), (3, 0.0, 0.9, 1)]
    together = jax.vmap(run)(*map(jnp.array, zip(*settings, strict=True)))
    for index, setting in enumerate(settings):
        member = jax.tree.map(lambda x, index=index: x[index], together)
        chex.assert_trees_all_close(member, run(*setting), atol=1e-5, rtol=1e-4)
    assert not np.allclose(together[0]["w0"][0], together[0]["w0"][1])
    chex.assert_trees_all_equal(resets(together[1]), jax.tree.map(lambda m: m[:, -1], together[2]))


@pytest.mark.slow
def test_vmap_keeps_the_reset_behind_a_condition_and_nothing_calls_the_host():
    def run(seed):
        return train(eager(optax.sgd(0.01), UNITS, key=jax.random.key(seed)), PARAMS, 3)

    program = str(jax.make_jaxpr(jax.vmap(run))(jnp.arange(2)))
    assert "cond[" in program
    assert "callback" not in program


@pytest.mark.slow
def test_training_can_be_differentiated():
    """In float64, so that the difference is short enough to cross no kink of a ReLU."""

    def final_size(learning_rate):
        params = optax.tree.cast(PARAMS, jnp.float64)
        return optax.tree.norm(train(eager(cbopt.sgd(learning_rate), UNITS), params, 6)[0])

    with jax.enable_x64():
        value_and_slope = jax.jit(jax.value_and_grad(final_size))
        difference = (value_and_slope(0.02001)[0] - value_and_slope(0.01999)[0]) / 2e-5
        np.testing.assert_allclose(value_and_slope(0.02)[1], difference, rtol=1e-3)


def replace_everything(params, units, **options):
    options |= {"replacement_rate": 1.0, "maturity_steps": 1, "utility": "weight"}
    tx = eager(optax.sgd(1.0), units, **options)
    step, grads = stepper(tx), jax.tree.map(jnp.ones_like, params)
    first, state = step(params, tx.init(params), grads)
    return first, step(first, state, grads)[0]


@pytest.mark.slow
def test_fresh_weights_have_the_initial_mean_and_variance_and_are_independent():
    scales = np.array([0.1, 2.0])[:, None, None]
    w = jnp.asarray(np.random.default_rng(0).normal(3 * scales, scales, (2, 200, 300)), jnp.float32)
    params = {"w": w, "scale": jnp.full((2, 300), 0.7), "out": jnp.ones((2, 300, 1))}
    axes = [Axis(path, axis, stack=(0,)) for path, axis in (("w", 2), ("out", 1), ("scale", 1))]
    first, second = replace_everything(params, {"h": Units(*axes)})
    np.testing.assert_array_equal(first["scale"], params["scale"])
    a, b = ((np.asarray(p["w"]) - 3 * scales) / scales for p in (first, second))
    np.testing.assert_allclose(a.mean((1, 2)), 0, atol=0.02)
    np.testing.assert_allclose(a.std((1, 2)), 1, atol=0.02)
    assert np.abs(a).max() < 1.02 * 3**0.5
    for x, y in ((a, b), (a[0], a[1]), (a[:, 1:], a[:, :-1]), (a[..., 1:], a[..., :-1])):
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 0.015
    # Marchenko and Pastur's edge for independent entries; any structure would show above it.
    assert np.linalg.norm(a[0], 2) < 1.05 * (200**0.5 + 300**0.5)


def test_an_initializer_sees_the_fans_of_one_whole_copy():
    params = {"w": jnp.zeros((50, 3, 400)), "out": jnp.ones((3, 400))}
    incoming = Axis("w", -1, stack=(1,), init=jax.nn.initializers.he_normal())
    new, _ = replace_everything(params, {"h": Units([incoming], [Axis("out", 1, stack=(0,))])})
    np.testing.assert_allclose(new["w"].std((0, 2)), (2 / 50) ** 0.5, rtol=0.02)
    assert (new["w"][:, 0] != new["w"][:, 1]).any()


@pytest.mark.parametrize("key", [jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")])
def test_any_kind_of_key_gives_raw_words(key):
    seed = eager(optax.sgd(0.1), UNITS, key=key).init(PARAMS).seed
    assert (seed.shape, seed.dtype) == ((2,), jnp.uint32)


def test_own_state_grows_with_units_and_not_with_weights():
    def own_size(widths):
        params, units = mlp(widths)
        return optax.tree.size(
            cbopt.continual_backprop(optax.sgd(0.1), units, key=KEY).init(params)
        )

    assert own_size((5, 8, 3)) == own_size((500, 8, 300))


@pytest.mark.parametrize("options", few([{}, {"replacement_rate": 0.5, "max_replacements": 1}], 1))
def test_update_equals_step_for_a_stateless_optimizer(options):
    """With one unit a round and no state to mend, `update` patches single slices."""
    tx = eager(cbopt.sgd(0.05), UNITS, **options)
    by_update, by_step = (train(tx, PARAMS, 40, route=route) for route in ROUTES)
    masks = by_step[2]
    assert (masks["h0"].any(1) & masks["h1"].any(1)).sum() > 10  # slices cross in w1
    chex.assert_trees_all_equal(by_update[2], masks)
    chex.assert_trees_all_close(by_update[:2], by_step[:2], atol=1e-5, rtol=1e-4)
    chex.assert_trees_all_equal(*(jax.tree.map(jnp.sign, run[0]) for run in (by_update, by_step)))
