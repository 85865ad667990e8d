"""`rewind` against a statement of its rule in numpy, and how users see and steer `plastic`."""

import functools
from unittest import mock

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
import cbopt.suite
from cbopt.plasticity import stacking
from tests.contract import ROUTES
from tests.marks import few
from tests.plasticity.networks import KEY, mlp

START = {"body": np.eye(3, 4, dtype=np.float32), "head": np.ones((4, 2), np.float32)}
LEARNT = {"body": 3.5 * START["body"], "head": 3 * START["head"]}


def stream(steps=200):
    """Noise, with a change of task at step 120, and of scale at 170."""
    rng = np.random.default_rng(0)
    grads = {p: rng.normal(size=(steps, *x.shape)).astype(np.float32) for p, x in START.items()}
    grads["head"][120:130] += 4
    grads["head"][170:] *= 30
    grads["body"][:, 2] = 0
    return grads


def trajectory(tx, grads, params=LEARNT, start=START, route="step"):
    """The weights and the summary after each step."""

    def body(carry, grads):
        carry = ROUTES[route](tx, *carry, grads)
        return carry, (carry[0], cbopt.diagnostics.summary(state=carry[1]))

    return jax.lax.scan(body, (params, tx.init(start)), grads)[1]


def rewind_in_numpy(grads, learning_rate):
    weights = {p: x.astype(float) for p, x in LEARNT.items()}
    square, trend, swing = None, 0.0, 0.0
    for t in range(1, len(grads["head"]) + 1):
        grad = {p: g[t - 1] for p, g in grads.items()}
        h = np.sum(grad["head"] * (weights["head"] - START["head"]))
        square = square or h * h
        z = np.clip(h / square**0.5, -4, 4) if t > 100 else 0
        square += (min(h * h, 16 * square) - square) / min(t, 100)
        trend = 0.75 * trend + 0.25 * z
        swing = max(0.999 * swing, -trend)
        evidence = min(z, trend) / max(swing, 1)
        steps = {p: -learning_rate * g / max(evidence / 1.5, 1) ** 2 for p, g in grad.items()}
        growth = np.linalg.norm(weights["body"]) / np.linalg.norm(START["body"])
        weights = {p: weights[p] + steps[p] for p in weights}
        for p in [p for p, least in (("head", 1.5), ("body", 3)) if growth > least]:
            share, bound = 0.2 * np.clip(evidence - 1.5, 0, 1), 30 * abs(steps[p])
            weights[p] += np.clip(share * (START[p] - weights[p]), -bound, bound)
        yield {p: x.copy() for p, x in weights.items()}


@pytest.mark.parametrize("route", ROUTES)
def test_rewind_follows_its_rule(route):
    found, said = trajectory(cbopt.rewind(optax.sgd(0.02)), stream(), route=route)
    expected = jax.tree.map(lambda *x: np.stack(x), *rewind_in_numpy(stream(), 0.02))
    chex.assert_trees_all_close(found, expected, atol=1e-4)
    # The hidden layer goes back until it is three times its first size, and the head goes on.
    assert 0 < said["plastic/total_hidden_pull"][-1] < said["plastic/total_pull"][-1]
    assert said["plastic/evidence"][124] > 1 > said["plastic/damping"][124]
    np.testing.assert_allclose(said["plastic/pull"].sum(), said["plastic/total_pull"][-1], 1e-5)


@pytest.mark.slow
def test_a_swing_the_other_way_raises_the_bar_for_a_while():
    """A critic's slope swings both ways, as its targets rise and fall."""

    def pulls(swing_at):
        grads = stream(4000)
        grads["head"] = np.random.default_rng(1).normal(size=(4000, 4, 2)).astype(np.float32)
        grads["head"][swing_at : swing_at + 10] = -2
        grads["head"][3900:3910] = 1.5
        found, said = trajectory(cbopt.rewind(optax.sgd(1e-3)), grads)
        assert said["plastic/evidence"][3900:3910].max() > 0.5
        return grads, found, said["plastic/pull"][3900:3910].sum()

    assert pulls(swing_at=3700)[2] == 0
    assert pulls(swing_at=1000)[2] > 0.5
    grads, found, partly = pulls(swing_at=3150)
    *_, expected = rewind_in_numpy(grads, 1e-3)
    assert 0 < partly < 0.5
    chex.assert_trees_all_close({p: x[-1] for p, x in found.items()}, expected, atol=1e-4)


def test_a_network_that_has_not_grown_is_only_damped():
    young = LEARNT | {"body": START["body"]}
    found, said = trajectory(cbopt.rewind(optax.sgd(0.02)), stream(), young)
    damped = said["plastic/damping"][:, None, None] * stream()["head"]
    np.testing.assert_allclose(found["head"], young["head"] - 0.02 * damped.cumsum(0), atol=1e-4)
    assert said["plastic/alarm_steps"][-1] > 5 and said["plastic/total_pull"][-1] == 0


def test_a_layer_that_began_tiny_may_grow_to_an_ordinary_size():
    tiny = START | {"body": 0.01 * START["body"]}
    _, said = trajectory(cbopt.rewind(optax.sgd(1e-3)), stream(), LEARNT | START, tiny)
    assert said["plastic/growth"].max() < 1.1 and said["plastic/total_pull"][-1] == 0


def test_growth_is_current_without_an_alarm():
    grads = {p: np.zeros((200, *x.shape), np.float32) for p, x in START.items()}
    grads["body"][:150] = -START["body"]
    _, said = trajectory(cbopt.rewind(optax.sgd(4 / 150)), grads, START)
    assert (
        said["plastic/growth"][-1] == pytest.approx(5, 1e-4) and not said["plastic/alarm_steps"][-1]
    )


def test_trained_weights_have_grown_already_and_large_fresh_ones_have_not():
    rng = np.random.default_rng(0)
    fresh = {"w1": rng.normal(size=(32, 64)), "w2": rng.normal(size=(64, 4))}
    fresh = jax.tree.map(np.float32, fresh | {"b1": np.zeros(64), "b2": np.ones(4)})
    trained = fresh | {"w1": fresh["w1"] * np.float32(np.arange(64) % 2)}  # Half have died.
    init = jax.jit(cbopt.rewind(optax.sgd(0.1)).init)
    chex.assert_trees_all_equal((init(fresh).anchor, init(fresh).growth), (fresh, 1))
    # He's initializer gives a mean square of 2 / fan-in.
    growth = {p: np.sqrt(np.mean(x**2) * len(x) / 2) for p, x in trained.items()}
    expected = trained | {"w2": trained["w2"] / growth["w2"]}, growth["w1"]
    chex.assert_trees_all_close((init(trained).anchor, init(trained).growth), expected, rtol=1e-5)
    normed = [init(fresh | {"scale": np.float32(x)}).growth for x in ([1, 1], [1, 1.2])]
    assert normed == pytest.approx([1, np.sqrt(np.mean(fresh["w1"] ** 2) * 16)], 1e-5)


def test_the_inner_optimizers_state_is_found_and_set_by_name():
    params, units = mlp()
    tx = cbopt.plastic(optax.inject_hyperparams(optax.adam)(0.5), units, key=KEY)
    state = optax.tree.set(jax.eval_shape(tx.init, params), learning_rate=0.25)
    assert optax.tree.get(state, "learning_rate") == 0.25
    chex.assert_trees_all_equal_shapes(optax.tree.get(state, "ScaleByAdamState").mu, params)


def collapsed():
    """Arguments of `trajectory` with which every rule of `plastic` acts, on nine dormant units."""
    params, units = mlp((3, 12, 2))
    rng = np.random.default_rng(0)
    grads = {p: rng.normal(size=(550, *x.shape)).astype(np.float32) for p, x in params.items()}
    grads["w0"][:, :, 3:] = grads["w1"][:, 3:] = 0
    grads["w1"][450:470, :3] += 4
    return units, (grads, {p: x + 3 for p, x in params.items()}, params)


@pytest.mark.slow
@pytest.mark.parametrize("scale", few([2.0**-70, 2.0**70], 1))
def test_the_scale_of_the_loss_does_not_matter(scale):
    units, (grads, *weights) = collapsed()
    (expected, _), (found, said) = (
        trajectory(
            cbopt.plastic(optax.sgd(0.01 / factor), units, key=KEY),
            optax.tree.scale(np.float32(factor), grads),
            *weights,
        )
        for factor in (1.0, scale)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-4)
    assert said["plastic/replacements"][-1] == 9 and said["plastic/total_pull"][-1] > 0.3


@functools.cache
def two_seeds(route, most_entries):
    """The second seed has no alarm. The last tensor is in no group of units."""
    units, (grads, params, start) = collapsed()
    grads, params, start = (x | {"scale": x["b1"]} for x in (grads, params, start))
    calm = grads | {"w1": np.abs(grads["w1"]) * (-1) ** np.arange(550)[:, None, None]}
    both = jax.tree.map(lambda *x: np.stack(x, dtype=np.float32), grads, calm)
    tx = cbopt.plastic(cbopt.adam(0.01), units, key=KEY)
    with mock.patch.object(stacking, "MOST_ENTRIES", most_entries):
        return jax.vmap(lambda own: trajectory(tx, own, params, start, route))(both)


@pytest.mark.slow
@pytest.mark.parametrize("route", few(ROUTES))
def test_large_tensors_take_a_cheaper_way_to_the_same_result(route):
    _, said = expected = two_seeds("step", stacking.MOST_ENTRIES)
    chex.assert_trees_all_close(two_seeds(route, 0), expected, atol=1e-5)
    assert said["plastic/replacements"][:, -1].tolist() == [9, 0]
    assert (said["plastic/total_hidden_pull"][:, -1] > 0).tolist() == [True, False]


def test_inactive_it_changes_nothing_and_says_what_it_would_do():
    units, run = collapsed()
    plain, _ = trajectory(optax.sgd(0.01), *run)

    @jax.jit
    def watched(active):
        return trajectory(cbopt.plastic(optax.sgd(0.01), units, key=KEY, active=active), *run)

    found, said = watched(False)
    chex.assert_trees_all_equal(found, plain)
    assert said["plastic/total_pull"][-1] > 0.3 and said["plastic/damping"].min() < 0.5
    assert (said["plastic/units_due"][-1], said["plastic/replacements"][-1]) == (9, 0)
    assert watched(True)[1]["plastic/replacements"][-1] == 9


def test_a_schedule_turns_it_on():
    tx = cbopt.rewind(optax.sgd(0.02), active=lambda count: count >= 124)
    (found, said), (plain, _) = (trajectory(x, stream()) for x in (tx, optax.sgd(0.02)))
    assert np.flatnonzero((found["head"] != plain["head"]).any((1, 2)))[0] == 124
    assert said["plastic/active"].tolist() == [0] * 124 + [1] * 76


@pytest.mark.slow
def test_switched_on_after_a_change_it_does_not_act_on_pulls_that_it_never_made():
    units, run = collapsed()
    tx = cbopt.plastic(optax.sgd(0.01), units, key=KEY, active=lambda count: count >= 490)
    (found, said), (plain, _) = (trajectory(x, *run) for x in (tx, optax.sgd(0.01)))
    assert said["plastic/total_pull"][489] > 1
    chex.assert_trees_all_close(found, plain, atol=1e-6)


@pytest.mark.slow
def test_a_mask_spares_tensors_and_their_units():
    units, run = collapsed()
    tx = cbopt.plastic(optax.sgd(0.01), units, key=KEY, mask=lambda p: {k: k != "b0" for k in p})
    (found, said), (plain, _) = (trajectory(x, *run) for x in (tx, optax.sgd(0.01)))
    np.testing.assert_array_equal(found["b0"], plain["b0"])
    assert said["plastic/replacements"][-1] == 0 < said["plastic/total_hidden_pull"][-1]


def test_each_optimizer_has_its_own_summary():
    state = cbopt.rewind(optax.sgd(0.1)).init(START)
    assert cbopt.report(state) == {}
    names = cbopt.diagnostics.summary(state={"actor": state, "critic": state})
    assert {"actor/plastic/pull", "critic/plastic/pull"} < names.keys()


def shapes(**sizes):
    return {name: jnp.zeros(shape) for name, shape in sizes.items()}


class Backwards(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.relu(nn.Dense(8)(x)))  # The output layer is Dense_0.


BLOCK = {"qkv": (16, 48), "merge": (16, 16), "up": (16, 64), "down": (64, 16)}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: Backwards().init(KEY, jnp.ones(5))["params"], {"Dense_0/kernel", "Dense_0/bias"}),
        (lambda: eqx.nn.MLP(5, 3, 8, 2, key=KEY), {"layers/2/weight", "layers/2/bias"}),
        (lambda: shapes(w1=(5, 8), policy=(8, 3), value=(8, 1)), {"policy", "value"}),
        (lambda: shapes(embed=(99, 16), wpe=(8, 16), **BLOCK), {"embed"}),
        (lambda: shapes(embed=(99, 16), last=(16, 99), **BLOCK), {"last"}),
        (lambda: shapes(w1=(8, 8), lm_head=(8, 8)), {"lm_head"}),
        (lambda: shapes(w1=(8, 8), w2=(8, 8)), set()),
    ],
)
def test_the_tree_shows_the_output_layer(build, expected):
    assert cbopt.diagnostics.output_layer(build()) == sorted(expected)


def test_units_show_the_output_layer_where_the_tree_does_not():
    params = shapes(a=(8, 8), b=(8, 8), c=(8, 8))
    found = cbopt.find_units(
        lambda p, x: jnp.tanh(jnp.tanh(x @ p["c"]) @ p["a"]) @ p["b"], params, jnp.ones(8)
    )
    for units in (found, [None, dict(found)]):
        assert cbopt.diagnostics.output_layer(params, units) == ["b"]


@pytest.mark.slow
def test_a_scalar_beside_the_network_is_trained_too():
    tx = cbopt.plastic(optax.sgd(0.5), mlp()[1], key=KEY)
    params = {"log_temperature": jnp.float32(1)}
    assert cbopt.step(tx, params, tx.init(params), params)[0] == {"log_temperature": 0.5}


@pytest.mark.slow
def test_each_seed_under_vmap_acts_on_its_own_evidence():
    tx = cbopt.rewind(optax.sgd(0.02))
    streams = stream(), jax.tree.map(lambda x: x[::-1], stream())
    both = jax.vmap(lambda g: trajectory(tx, g))(jax.tree.map(lambda *x: np.stack(x), *streams))
    for index, grads in enumerate(streams):
        own = jax.tree.map(lambda x, index=index: x[index], both)
        chex.assert_trees_all_close(own, trajectory(tx, grads), atol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda sgd: cbopt.rewind(sgd, rate=2), "rate must be"),
        (lambda sgd: cbopt.rewind(sgd, threshold=-1), "threshold must be"),
        (lambda sgd: cbopt.plastic(sgd, key=0), "key"),
        (lambda sgd: cbopt.plastic(sgd, {}, key=KEY), "units must be"),
        (lambda sgd: cbopt.plastic(sgd, key=KEY, initial=START), "needs units"),
        (lambda sgd: cbopt.plastic(sgd, key=KEY, active="no"), "active must be"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build(optax.sgd(0.1))


@pytest.mark.sweep
def test_plastic_keeps_fitting_random_labels(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "d.npz", x_train=rng.random((999, 8, 8)), y_train=np.arange(999) % 10)
    plain, cured = (
        cbopt.suite.run("random-labels", method, data=tmp_path, seeds=1, tasks=8)["score"]
        for method in (None, lambda inner, units, key: cbopt.plastic(inner, units, key=key))
    )
    assert plain < 30 and cured > 50


@pytest.mark.slow
def test_inside_sam_it_takes_every_second_gradient():
    units, (grads, params, start) = collapsed()
    tx = cbopt.plastic(optax.sgd(0.01), units, key=KEY)
    twice = jax.tree.map(lambda x: x.repeat(2, 0), grads)
    found, said = trajectory(optax.contrib.sam(tx, optax.sgd(0.1)), twice, params, start, "update")
    expected, _ = trajectory(tx, grads, params, start)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1::2], found), expected, atol=1e-4)
    assert said["plastic/replacements"][-1] > 0


@pytest.mark.sweep
def test_added_to_a_network_that_has_grown_it_restores_learning():
    params, units = mlp((8, 32, 32, 4))
    x = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
    labels = np.random.default_rng(1).integers(4, size=(12, 64)).repeat(500, 0)

    def loss(p, y):
        h = jax.nn.relu(jax.nn.relu(x @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"])
        return optax.softmax_cross_entropy_with_integer_labels(h @ p["w2"] + p["b2"], y).mean()

    def train(tx, params, labels):
        def step(run, y):
            value, grads = jax.value_and_grad(loss)(run[0], y)
            return cbopt.step(tx, *run, grads), value

        return jax.lax.scan(step, (params, tx.init(params)), labels)

    adam = optax.adam(0.03)
    (grown, _), _ = train(adam, params, labels[:2000])
    (_, plain), ((_, state), cured) = (
        train(tx, grown, labels[2000:]) for tx in (adam, cbopt.plastic(adam, units, key=KEY))
    )
    assert cbopt.diagnostics.summary(state=state)["plastic/total_pull"] > 1
    assert cured[2000:].mean() < 0.7 * plain[2000:].mean()
