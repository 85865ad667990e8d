"""With their defaults, the methods spare what is healthy or merely not in use, and still act."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Axis, Units
from tests.lifelong.runs import needs_kernels
from tests.marks import few
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import KEY, ROUTES, eager, mlp, noise_like, resets, stepper

PARAMS, UNITS = mlp((4, 16, 1))
ONES, STILL = optax.tree.ones_like(PARAMS), optax.sgd(0.0)


def replaced(state, name="h0"):
    return np.flatnonzero(resets(state)[name]).tolist()


def scanned(tx, params, inputs, state=None):
    """The run after a step for each of the stacked gradients and activations in `inputs`."""

    def step(run, given):
        return cbopt.step(tx, *run, given[0], activations=given[1]), None

    return jax.lax.scan(step, (params, tx.init(params) if state is None else state), inputs)[0]


@pytest.mark.slow
def test_continual_backprop_replaces_a_saturated_unit_before_a_healthy_one():
    h = np.tanh(np.random.default_rng(0).normal(size=(32, 16)) + 20 * (np.arange(16) == 9))
    tx = cbopt.continual_backprop(STILL, UNITS, key=KEY, replacement_rate=1 / 16, maturity_steps=1)
    _, state = stepper(tx)(PARAMS, tx.init(PARAMS), ONES, activations={"h0": h})
    assert replaced(state) == [9]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "weakest", "expected"),
    [(0.25, 0.5, []), (0.25, 0.01, [2]), ({"head": 0.25}, 0.5, [2])],
)
def test_a_head_goes_only_if_it_is_of_little_use_or_its_rate_is_named(rate, weakest, expected):
    params = {"in": jnp.ones((3, 4)), "out": jnp.ones((4, 3))}
    units = {"h0": Units([Axis("in", 1)], [Axis("out", 0)], kind="head")}
    tx = eager(STILL, units, replacement_rate=rate, maturity_steps=1)
    h = np.float32([[1], [-1]]) * np.float32([1, 1, weakest, 1])
    _, state = stepper(tx)(params, tx.init(params), params, activations={"h0": h})
    assert replaced(state) == expected


@pytest.mark.parametrize(("robust", "expected"), [(True, [5]), (False, [*range(1, 16)])])
def test_one_odd_activation_condemns_no_other_unit(robust, expected):
    tx = cbopt.redo(STILL, UNITS, key=KEY, replace_every=1, robust=robust)
    h = jnp.ones((1, 16)).at[0, 0].set(1e6).at[0, 5].set(0.01)
    assert (
        replaced(stepper(tx)(PARAMS, tx.init(PARAMS), ONES, activations={"h0": h})[1]) == expected
    )


def test_a_few_live_units_still_set_the_standard():
    tx = cbopt.redo(STILL, UNITS, key=KEY, replace_every=1)
    h = jnp.full((1, 16), 1e-4).at[0, :2].set(1)
    _, state = stepper(tx)(PARAMS, tx.init(PARAMS), ONES, activations={"h0": h})
    assert replaced(state) == [*range(2, 16)]


@pytest.mark.slow
def test_one_tiny_outgoing_weight_condemns_no_other_unit():
    params = PARAMS | {"w1": jnp.ones((16, 1)).at[0].set(1e-7)}
    grads = ONES | {"w0": ONES["w0"].at[:, 5].set(0)}
    tx = cbopt.redo(STILL, UNITS, key=KEY, replace_every=1, utility="response", threshold=0.01)
    assert replaced(stepper(tx)(params, tx.init(params), grads)[1]) == [5]


@pytest.mark.parametrize("decay", few([0.0, 0.9]))
@pytest.mark.parametrize(("lasts", "expected"), [(1, [15]), (60, [*range(8, 16)])])
def test_a_wild_batch_condemns_no_unit_but_a_lasting_change_does(decay, lasts, expected):
    h = np.ones((4 + lasts, 1, 16), "f4") * (np.arange(16) < 15)
    h[4:, :, :8] = 1e4
    tx = cbopt.redo(STILL, UNITS, key=KEY, replace_every=len(h), utility_decay=decay)
    grads = jax.tree.map(lambda x: jnp.stack([x] * len(h)), ONES)
    assert replaced(scanned(tx, PARAMS, (grads, {"h0": h}))[1]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "expected"), [(0.0, []), (1e-14, [5])])
def test_redo_by_gradient_spares_an_idle_group_whatever_the_scale_of_the_loss(scale, expected):
    tx = cbopt.redo(STILL, UNITS, key=KEY, replace_every=1, utility="gradient")
    grads = optax.tree.scale(scale, ONES | {"w0": ONES["w0"].at[:, 5].set(0)})
    assert replaced(stepper(tx)(PARAMS, tx.init(PARAMS), grads)[1]) == expected


def test_one_odd_unit_does_not_deepen_the_soft_resets_of_the_others():
    tx = eager(STILL, UNITS, soft=16.0, utility="activation", maturity_steps=1)
    h = jnp.ones((1, 16)).at[0, 8:].set(3).at[0, 0].set(1e6)
    new, _ = stepper(tx)(PARAMS, tx.init(PARAMS), ONES, activations={"h0": h})
    np.testing.assert_allclose(new["w1"][8:], PARAMS["w1"][8:], rtol=1e-3)
    np.testing.assert_allclose(new["w1"][1:8], PARAMS["w1"][1:8] * 15 / 16, rtol=1e-5)


@pytest.mark.parametrize("route", few(ROUTES))
@pytest.mark.parametrize("options", few([{}, {"soft": 4.0}]))
def test_a_group_without_a_gradient_sits_the_step_out(route, options):
    params, units = mlp((4, 8, 8, 1))
    tx = eager(cbopt.adam(0.01), units, replacement_rate=0.5, maturity_steps=1, **options)
    hidden = dict.fromkeys(units, np.random.default_rng(0).normal(size=(4, 8)))
    params, state = stepper(tx, route)(params, tx.init(params), params, activations=hidden)
    idle = dict.fromkeys(("w0", "b0"))

    def step(params, state):
        if route == "step":
            return cbopt.step(tx, params, state, params | idle, activations=hidden)
        updates, state = tx.update(params | idle, state, params, activations=hidden)
        return {p: x if updates[p] is None else x + updates[p] for p, x in params.items()}, state

    new, after = jax.jit(step)(params, state)
    chex.assert_trees_all_equal(*({p: run[p] for p in idle} for run in (new, params)))
    chex.assert_trees_all_equal(after.groups["h0"][1:], state.groups["h0"][1:])
    assert replaced(after) == [] and after.groups["h0"].age.max() == 1
    assert (jnp.abs(new["w2"]) < 0.6 * jnp.abs(params["w2"]) + 0.02).sum() >= 3


@pytest.mark.slow
def test_fresh_weights_are_not_as_large_as_trained_ones():
    params, units = mlp((2000, 16, 1))
    rng = np.random.default_rng(0)
    trained = params | {"w0": 10 * params["w0"], "b0": jnp.float32(rng.normal(-3, 1, 16))}
    for options, std, is_zero in (({}, 1, True), ({"initial": trained}, 10, False)):
        tx = eager(
            STILL, units, replacement_rate=1.0, maturity_steps=1, utility="weight", **options
        )
        new, _ = stepper(tx)(trained, tx.init(trained), trained)
        assert new["w0"].std() == pytest.approx(std / 2000**0.5, rel=0.03)
        assert (new["b0"] == 0).all() == is_zero


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        cbopt.reset_layers(STILL, key=KEY, every=1),
        cbopt.selective_reinit(STILL, key=KEY, fraction=1.0, every=1),
    ],
)
def test_a_trained_layer_is_redrawn_small_and_an_embedding_as_it_was(tx):
    shapes = {
        "dense": {"kernel": np.zeros((100, 50), "f4")},
        "embedding": np.zeros((100, 50), "f4"),
    }
    params = noise_like(shapes, np.random.default_rng(0))
    new, _ = stepper(tx)(params, tx.init(params), params)
    assert new["dense"]["kernel"].std() == pytest.approx(0.1, rel=0.05)
    assert new["embedding"].std() == pytest.approx(1, rel=0.05)


@pytest.mark.slow
def test_selective_reinit_keeps_rows_that_are_looked_up_rarely_or_never():
    table = noise_like(np.zeros((12, 8), "f4"), np.random.default_rng(0))
    grads = np.zeros((6, 12, 8), "f4")
    grads[range(6), range(6)] = 1
    for robust, kept in ((True, [*range(12)]), (False, [5])):
        tx = cbopt.selective_reinit(STILL, key=KEY, threshold=1e-5, every=6, robust=robust)
        new, _ = scanned(tx, jnp.asarray(table), (grads, None))
        assert np.flatnonzero((new == table).all(1)).tolist() == kept


@pytest.mark.parametrize("layout", few([lambda x: x, lambda x: x.T]))
@pytest.mark.parametrize("options", few([{"threshold": 1e-5}, {"fraction": 1 / 16}]))
def test_selective_reinit_redraws_a_dead_unit_but_no_idle_input_or_head(layout, options):
    params = PARAMS | {"b0": jnp.linspace(1, 2, 16), "idle": PARAMS["w1"]}
    alive = jnp.arange(16.0) != 5
    grads = {"w0": ONES["w0"].at[2].set(0) * alive, "b0": 1.0 * alive, "w1": 1.0 * alive[:, None]}
    grads |= {"b1": ONES["b1"], "idle": 0 * ONES["w1"]}
    params, grads = jax.tree.map(layout, (params, grads))
    tx = cbopt.selective_reinit(STILL, key=KEY, every=1, **options)
    new, _ = stepper(tx)(params, tx.init(params), grads)
    changed = {path: layout(new[path] != params[path]) for path in params}
    assert changed["w0"][:3, 5].all() and changed["b0"][5] and changed["w1"][5, 0]
    assert not changed["w0"][:, alive].any() and not changed["idle"].any()


@pytest.mark.parametrize("utility", ["gradient", "magnitude"])
def test_one_odd_weight_does_not_get_the_others_redrawn(utility):
    weights = jnp.ones((8, 8)).at[0, 0].set(1e9).at[3, 3].set(1e-3)
    tx = cbopt.selective_reinit(STILL, key=KEY, threshold=0.01, every=1, utility=utility)
    new, _ = stepper(tx)(weights, tx.init(0 * weights), jnp.ones((8, 8)))
    assert np.argwhere(new != weights).tolist() == [[3, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "first", "later"), [(1, 20_206, 101), (64, 316, 7)])
def test_snr_waits_for_enough_examples(batch, first, later):
    """Unit 0 never fires: 8,000 × ln(1 / 0.08) examples. Unit 1 fires once, in the second step."""
    tx = cbopt.snr(STILL, UNITS, key=KEY)

    def step(run, index):
        h = jnp.ones((batch, 16)).at[:, 0].set(0).at[:, 1].set(index == 1)
        run = cbopt.step(tx, *run, ONES, activations={"h0": h})
        return run, resets(run[1])["h0"]

    masks = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), jnp.arange(first))[1]
    assert (masks[:, :2].argmax(0) + 1).tolist() == [first, 2 + later]
    assert not masks[:, 2:].any()


def test_trac_learns_on_every_seed():
    tx = cbopt.trac(optax.adam(1e-2))

    def error(batches):
        def step(run, batch):
            x, noise = batch[:, :8], batch[:, 8]
            run = cbopt.step(tx, *run, x.T @ (x @ (run[0] - 1) - noise))
            return run, (jnp.sum((run[0] - 1) ** 2), run[1].scale)

        errors, scales = jax.lax.scan(step, (jnp.zeros(8), tx.init(jnp.zeros(8))), batches)[1]
        return errors[-100:].mean(), scales.min()

    batches = np.random.default_rng(0).normal(size=(32, 600, 4, 9)).astype("f4")
    errors, lowest = jax.jit(jax.vmap(error))(batches)
    assert (lowest < 0).any(), "no seed met the point at which the authors' rule stalls"
    assert errors.max() < 2  # A seed that stalls stays at 8.


@pytest.mark.parametrize(
    "name", few(["shrink_and_perturb", "reset_layers", "selective_reinit", "redo"])
)
def test_networks_that_share_a_key_get_draws_of_their_own(name):
    tx, other = METHODS[name](STILL, UNITS), mlp((4, 16, 1), seed=1)[0]
    together = jax.vmap(tx.init)(jax.tree.map(lambda *x: jnp.stack(x), PARAMS, other, PARAMS))
    first, second, again = together.seed.tolist()
    assert first == again != second
    assert tx.init(optax.tree.cast(other, jnp.bfloat16)).seed.tolist() == second


@pytest.mark.parametrize(("rate", "every"), few([(1e-9, 1), (2e-10, 4), (3e-7, 1)]))
def test_a_tiny_rate_still_fills_the_budget(rate, every):
    """Near 1, float32 drops whatever is under 3e-8, and 16 units earn 1.6e-8 at a rate of 1e-9."""
    steps, start = 60_000, 0.5
    tx = eager(
        STILL, UNITS, replacement_rate=rate, maturity_steps=1, replace_every=every, utility="weight"
    )
    state = tx.init(PARAMS)
    stacks = {k: x._replace(budget=x.budget + start) for k, x in state.stacks.items()}
    run = PARAMS, state._replace(stacks=stacks)
    _, state = jax.lax.fori_loop(0, steps, lambda _, run: cbopt.step(tx, *run, ONES), run)
    assert state.groups["h0"].budget - start == pytest.approx(rate * 16 * steps, abs=5e-5)


REMEDY = r"not finite.*cbopt.step"


@pytest.mark.parametrize("odd", few([np.nan, np.inf]))
def test_a_weight_that_is_not_finite_is_reset_by_step_and_refused_by_update(odd):
    tx = cbopt.reset_layers(STILL, "w1", key=KEY, every=1, fresh=PARAMS)
    broken, state = PARAMS | {"w1": PARAMS["w1"].at[3].set(odd)}, tx.init(PARAMS)
    with pytest.raises(ValueError, match=r"'w1' that is not finite.*cbopt.step"):
        tx.update(ONES, state, broken)
    if cbopt.cpu_kernels():
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=REMEDY):
            jax.block_until_ready(jax.jit(tx.update)(ONES, state, broken))
    chex.assert_trees_all_equal(stepper(tx)(broken, state, ONES)[0], PARAMS)
    diverged = broken | {"w0": PARAMS["w0"] * odd}
    assert not np.isfinite(
        optax.apply_updates(diverged, tx.update(ONES, state, diverged)[0])["w1"][3]
    )


@needs_kernels
@pytest.mark.parametrize("dtype", few([jnp.float32, jnp.bfloat16, jnp.float16]))
@pytest.mark.parametrize("width", few([8, 200], rest=pytest.mark.slow))
def test_a_compiled_update_refuses_only_where_step_would_mend_the_run(width, dtype):
    """The broken weight lies where two replaced units cross. One seed of two has it."""
    params, units = mlp((4, width, width, 1))
    params = {x: p.at[2].set(0) if x in ("w1", "w2") else p for x, p in params.items()}
    params = optax.tree.cast(params, dtype)
    tx = eager(STILL, units, replacement_rate=1 / width, maturity_steps=1, utility="weight")
    state, still = tx.init(params), optax.tree.zeros_like(params)
    broken = params | {"w1": params["w1"].at[2, 2].set(np.nan)}
    update = jax.jit(jax.vmap(lambda own: tx.update(still, state, own)[0]))

    def beside_a_sound_seed(own):
        return jax.block_until_ready(update(jax.tree.map(lambda *x: jnp.stack(x), params, own)))

    assert np.isfinite(stepper(tx)(broken, state, still)[0]["w1"].astype(np.float32)).all()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=REMEDY):
        beside_a_sound_seed(broken)
    updates = beside_a_sound_seed(broken | {"b2": params["b2"] * np.nan})
    assert updates["w0"][0, :, 2].all()


def test_a_jitted_update_does_not_turn_a_harmless_infinity_into_nan():
    tx = cbopt.reset_layers(STILL, "b0", key=KEY, every=1, fresh=PARAMS)
    silenced = PARAMS | {"b0": jnp.zeros(16).at[3].set(-np.inf)}
    new, _ = stepper(tx, "update")(silenced, tx.init(PARAMS), ONES)
    np.testing.assert_array_equal(new["b0"], PARAMS["b0"].at[3].set(-np.inf))
