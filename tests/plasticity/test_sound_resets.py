"""A new unit can learn, one bad number stays one, and reports and budgets tell the truth."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Axis, Units
from tests.marks import few
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import KEY, ROUTES, eager, mlp, resets, stepper, train
from tests.plasticity.test_mending import PARAMS, SILENT, UNIT, UNITS, resetting_at

LABELS = {path: "frozen" if path == "w1" else "trained" for path in PARAMS}
ADAM, IS_W1 = optax.adam(0.01), {path: path == "w1" for path in PARAMS}
FREEZERS = {
    "partition": optax.partition({"trained": ADAM, "frozen": optax.set_to_zero()}, LABELS),
    "by_path": cbopt.by_path({"*": ADAM, "w1": optax.set_to_zero()}),
    "last": optax.apply_if_finite(optax.chain(ADAM, optax.freeze(IS_W1)), 2),
    "first": optax.MultiSteps(
        optax.chain(optax.freeze(IS_W1), optax.clip_by_global_norm(1), ADAM), 2
    ),
}


@pytest.mark.parametrize("name", FREEZERS)
def test_units_with_a_frozen_tensor_are_refused(name):
    with pytest.raises(
        ValueError, match=r"'h0' resets 'w1', but the optimizer freezes it.*without"
    ):
        eager(FREEZERS[name], UNITS).init(PARAMS)


@pytest.mark.parametrize(
    "name", ["shrink_and_perturb", "selective_reinit", "clip_weights", "reset_layers", "nap"]
)
def test_the_other_methods_leave_a_frozen_tensor_alone(name):
    tx = METHODS[name](FREEZERS["partition"], UNITS)
    step, params = stepper(tx), optax.tree.scale(3, PARAMS)
    new, _ = step(*step(params, tx.init(PARAMS), PARAMS), PARAMS)
    np.testing.assert_array_equal(new["w1"], params["w1"])


@pytest.mark.slow
@pytest.mark.parametrize("source", [{}, {"fresh": optax.tree.zeros_like(PARAMS)}])
def test_incoming_weights_and_scales_that_began_at_zero_take_the_usual_start(source):
    params = {"w": jnp.zeros((400, 6)), "bias": jnp.zeros(6), "g": jnp.zeros(6), "out": jnp.ones(6)}
    attached = [Axis("bias", 0), Axis("g", 0, multiplies=True)]
    units = {"h0": Units([Axis("w", 1)], [Axis("out", 0)], attached)}
    tx = resetting_at(1, optax.sgd(0.0), units, **dict.fromkeys(source, params))
    new, _ = stepper(tx)(params, tx.init(params), params, activations=SILENT)
    assert new["w"][:, UNIT].std() == pytest.approx(400**-0.5, rel=0.1)
    assert (new["g"][UNIT], new["bias"][UNIT], new["out"][UNIT]) == (1, 0, 0)


@pytest.mark.parametrize("spike", few([1e20, 1e12]))
@pytest.mark.parametrize("adam", [cbopt.adam, optax.adam])
def test_a_spike_in_one_second_moment_does_not_reach_a_new_unit(adam, spike):
    tx, grads = resetting_at(1, adam(0.01)), optax.tree.ones_like(PARAMS)
    grads["w1"] = grads["w1"].at[0, 0].set(spike).at[1, 0].set(3)
    _, state = stepper(tx)(PARAMS, tx.init(PARAMS), grads, activations=SILENT)
    nu = optax.tree.get(state, "nu")["w1"]
    np.testing.assert_allclose(nu[UNIT], [0.003] + [0.001] * 4, rtol=1e-4)


def test_a_score_that_overflows_does_not_condemn_the_rest():
    params = PARAMS | {"w1": PARAMS["w1"].at[0].set(3e38)}
    tx = cbopt.redo(optax.sgd(0.0), UNITS, key=KEY, replace_every=1, utility="contribution")
    _, state = stepper(tx)(params, tx.init(PARAMS), PARAMS, activations=SILENT)
    assert np.flatnonzero(resets(state)["h0"]).tolist() == [UNIT]
    tx = cbopt.selective_reinit(optax.sgd(0.0), key=KEY, threshold=1e-3, every=1)
    weights = jnp.array([3e38, 1.0, 2.0])
    new, _ = stepper(tx)(weights, tx.init(jnp.zeros(3)), jnp.full(3, 9.0))
    np.testing.assert_array_equal(new, weights)


@pytest.mark.slow
def test_a_step_that_did_not_happen_reports_no_reset():
    inner = eager(optax.sgd(0.1), UNITS, replacement_rate=0.2, maturity_steps=1)
    skipping = optax.MultiSteps(inner, 1, should_skip_update_fn=optax.skip_not_finite)
    bad = optax.tree.scale(jnp.nan, PARAMS)
    for tx, gradients, expected in (
        (optax.MultiSteps(inner, 2), [PARAMS] * 4, [False, True, False, True]),
        (optax.apply_if_finite(inner, 5), [PARAMS, bad], [True, False]),
        (skipping, [PARAMS, bad], [True, False]),
    ):
        step, run, seen = stepper(tx), (PARAMS, tx.init(PARAMS)), []
        for grads in gradients:
            run = step(*run, grads, activations=SILENT)
            seen.append(bool(resets(run[1])["h0"].any()))
        assert seen == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"max_replacements": 2}, [2] * 6 + [0] * 6), ({"replace_every": 3}, [0, 0, 6] * 2 + [0] * 6)],
)
def test_what_cannot_be_spent_builds_no_debt(options, expected):
    rate = lambda count: jnp.where(count < 6, 1.0, 0.0)  # noqa: E731
    tx = eager(optax.sgd(0.01), UNITS, replacement_rate=rate, maturity_steps=1, **options)
    assert train(tx, PARAMS, 12)[2]["h0"].sum(1).tolist() == expected


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("lbfgs", [cbopt.lbfgs, optax.lbfgs])
@pytest.mark.slow
def test_l2_init_around_a_line_search_finds_the_penalised_minimum(lbfgs, route):
    curvature, target = jnp.array([1.0, 4.0, 0.25]), jnp.array([3.0, -1.0, 2.0])
    loss = lambda x: jnp.sum(curvature * (x - target) ** 2) / 2  # noqa: E731
    tx, x = cbopt.l2_init(lbfgs(), strength=0.5), jnp.zeros(3)

    def body(_, run):
        value, grad = optax.value_and_grad_from_state(loss)(run[0], state=run[1])
        return ROUTES[route](tx, *run, grad, value=value, grad=grad, value_fn=loss)

    end, _ = jax.lax.fori_loop(0, 15, body, (x, tx.init(x)))
    np.testing.assert_allclose(end, curvature * target / (curvature + 0.5), atol=2e-3)


def test_a_line_search_forgets_its_loss_when_the_weights_move():
    loss = lambda x: jnp.sum((x - 3) ** 2)  # noqa: E731
    tx = cbopt.shrink_and_perturb(cbopt.lbfgs(), key=KEY, shrink=0.5, noise_std=0.0)
    x = jnp.zeros(2)
    x, state = cbopt.step(tx, x, tx.init(x), jax.grad(loss)(x), value=loss(x), value_fn=loss)
    assert optax.value_and_grad_from_state(loss)(x, state=state)[0] == loss(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_conventions(name):
    """optax's keywords, and strict dtype promotion in mixed precision."""
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    tx = METHODS[name](cbopt.adam(0.01), UNITS)
    with jax.numpy_dtype_promotion("strict"):
        given = {"state": jax.eval_shape(tx.init, params), "params": params, "activations": SILENT}
        by_name = jax.eval_shape(tx.update, updates=params, **given)
        jax.eval_shape(lambda: cbopt.step(tx, params, tx.init(params), PARAMS, activations=SILENT))
    chex.assert_trees_all_equal_shapes_and_dtypes(by_name, (params, given["state"]))


HUGE = 2**40


@pytest.mark.parametrize(
    "build",
    [
        lambda: eager(ADAM, UNITS, replace_every=HUGE),
        lambda: eager(ADAM, UNITS, sample_every=HUGE),
        lambda: eager(ADAM, UNITS, max_replacements=HUGE),
        lambda: cbopt.selective_reinit(ADAM, key=KEY, fraction=0.1, every=HUGE),
        lambda: cbopt.shrink_and_perturb(ADAM, key=KEY, shrink=1, noise_std=0, every=HUGE),
        lambda: cbopt.reset_layers(ADAM, key=KEY, at=[HUGE]),
        lambda: cbopt.lbfgs(memory_size=HUGE),
    ],
)
def test_counts_beyond_int32_are_refused(build):
    with pytest.raises(ValueError, match="at most 2147483647"):
        build()


def test_other_large_integers_are_numbers():
    inner = cbopt.l2_init(cbopt.clip_weights(optax.sgd(0.0), kappa=HUGE), strength=HUGE)
    tx = eager(inner, UNITS, replacement_rate=1.0, maturity_steps=HUGE)
    chex.assert_trees_all_equal(train(tx, PARAMS, 2)[0], PARAMS)


@pytest.mark.slow
def test_heads_take_turns_across_layers_and_copies():
    params = {f"{name}{i}": jnp.ones((2, 4, 3)) for name in ("in", "out") for i in range(3)}
    units = {
        f"h{i}": Units([Axis(f"in{i}", 2, stack=0)], [Axis(f"out{i}", 2, stack=0)], kind="head")
        for i in range(3)
    }
    tx = eager(optax.sgd(0.0), units, replacement_rate=1 / 36, maturity_steps=1, utility="random")

    def body(run, _):
        run = cbopt.step(tx, *run, params)
        return run, jnp.stack(list(resets(run[1]).values())).sum(-1)

    counts = np.asarray(jax.lax.scan(body, (params, tx.init(params)), length=131)[1])
    assert counts.sum((1, 2)).max() == 1
    assert (counts.sum(0) == 10).all()  # one in 12 steps, after a first period of waiting


def test_rates_by_kind_and_by_pattern():
    params, units = mlp((3, 8, 8, 8, 2))
    units["h1"] = Units(units["h1"].incoming, units["h1"].outgoing, kind="channel")
    rates = {"h2": 3 / 8, "h*": 1 / 8, "channel": 2 / 8}
    masks = train(eager(optax.sgd(0.0), units, replacement_rate=rates, maturity_steps=1), params, 1)
    assert [int(mask.sum()) for mask in masks[2].values()] == [1, 2, 3]
    with pytest.raises(ValueError, match="by its name, its kind or a pattern"):
        eager(ADAM, units, replacement_rate={"*": 0.1, "g*": 0.2})


@pytest.mark.slow
@pytest.mark.parametrize("as_tree", [False, True])
def test_fresh_weights_take_their_scale_from_elsewhere(as_tree):
    params, units = mlp((2000, 6, 5))
    tree = params | {"w0": 0.5 * jax.random.normal(KEY, (2000, 6))}
    initial = tree if as_tree else jax.nn.initializers.normal(0.5)
    tx = resetting_at(1, optax.sgd(0.0), units, initial=initial)
    new, _ = stepper(tx)(params, tx.init(params), params, activations=SILENT)
    assert new["w0"][:, UNIT].std() == pytest.approx(0.5, rel=0.05)
    assert new["b0"][UNIT] == params["b0"][UNIT]
