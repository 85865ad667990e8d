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
from cbopt.plasticity.need.outputs import output_paths
from tests.contract import ROUTES
from tests.marks import few
from tests.plasticity.networks import KEY, mlp

START = {"body": np.eye(3, 4, dtype=np.float32), "head": np.ones((4, 2), np.float32)}
LEARNT = {"body": 3.5 * START["body"], "head": 3 * START["head"]}


def stream(steps=200):
    """Noise, with a change of task at step 100, and of scale at 150."""
    rng = np.random.default_rng(0)
    grads = {p: rng.normal(size=(steps, *x.shape)).astype(np.float32) for p, x in START.items()}
    grads["head"][100:110] += 4
    grads["head"][150:] *= 30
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
    square, last, mean, usual, echo, owed = np.zeros(2), np.zeros(2), np.zeros(2), None, 0.0, 0.0
    swing, pulled_at = 0.0, -np.inf
    for t in range(1, len(grads["head"]) + 1):
        grad = {p: g[t - 1] for p, g in grads.items()}
        terms = grad["head"] * (weights["head"] - START["head"])
        size = np.abs(terms).sum()
        usual = usual or size
        excess = np.clip(size / usual, np.exp(-3), np.exp(3))
        h = terms.sum() / size * np.array([excess, 1])
        most = np.where(abs(last) >= 2, 10, 2)
        last = z = np.clip(h / square**0.5, -most, most) if t > 20 else np.zeros(2)
        counted = np.minimum(z * z, 16) * square if t > 20 else h * h
        square = square + (counted - square) / min(t, 1000)
        usual *= excess ** (1 if z[0] < -4 else 1 / min(t, 100))
        mean = 0.75 * mean + 0.25 * z
        evidence = min(z[0], mean[0]) * (mean[1] > 0.7)
        is_alarm = evidence > (1 if t - pulled_at <= 2000 else 3)
        steps = {p: -learning_rate * g / (z[0] if is_alarm else 1) ** 0.5 for p, g in grad.items()}
        growth = np.linalg.norm(weights["body"]) / np.linalg.norm(START["body"])
        weights = {p: weights[p] + steps[p] for p in weights}
        swing = max(0.999 * swing, -mean[0])
        bar = max(1.5, 3 * swing - 1.5)
        r, owed, echo = 0.1 * np.clip(evidence - bar, 0, 1), owed + echo, 0.9995 * echo
        if r > 0 or owed >= 0.002:
            for p in [p for p, least in (("head", 2), ("body", 3)) if growth > least]:
                bound = 30 * abs(steps[p])
                weights[p] += np.clip((r + owed) * (START[p] - weights[p]), -bound, bound)
            owed, echo = 0.0, echo + r * (growth > 2) / 2000
            pulled_at = t if r > 0 and growth > 2 else pulled_at
        yield {p: x.copy() for p, x in weights.items()}


@pytest.mark.parametrize("route", ROUTES)
def test_rewind_follows_its_rule(route):
    found, said = trajectory(cbopt.rewind(optax.sgd(0.02)), stream(), route=route)
    expected = jax.tree.map(lambda *x: np.stack(x), *rewind_in_numpy(stream(), 0.02))
    chex.assert_trees_all_close(found, expected, atol=1e-4)
    # The hidden layer goes back until it is three times its first size, and the head goes on.
    assert 0 < said["plastic/total_hidden_pull"][-1] < said["plastic/total_pull"][-1]
    assert said["plastic/evidence"][105] > 1 > said["plastic/damping"][105]
    np.testing.assert_allclose(said["plastic/pull"].sum(), said["plastic/total_pull"][-1], 1e-5)


@pytest.mark.slow
def test_a_swing_the_other_way_raises_the_bar_for_a_while():
    """A critic's slope swings both ways, as its targets rise and fall."""

    def pulls(swing_at):
        grads = stream(4000)
        grads["head"] = np.random.default_rng(1).normal(size=(4000, 4, 2)).astype(np.float32)
        grads["head"][swing_at : swing_at + 10] = -0.9
        grads["head"][3900:3910] = 1.5
        found, said = trajectory(cbopt.rewind(optax.sgd(1e-3)), grads)
        assert said["plastic/evidence"][3909] > 3
        return grads, found, said["plastic/pull"][3900:3910].sum()

    assert pulls(swing_at=3800)[2] == 0
    assert pulls(swing_at=1000)[2] > 0.5
    grads, found, partly = pulls(swing_at=3400)
    *_, expected = rewind_in_numpy(grads, 1e-3)
    assert 0 < partly < 0.5
    chex.assert_trees_all_close({p: x[-1] for p, x in found.items()}, expected, atol=1e-4)


def test_a_network_that_has_not_grown_is_only_damped():
    young = LEARNT | {"body": 1.5 * START["body"]}
    found, said = trajectory(cbopt.rewind(optax.sgd(0.02)), stream(), young)
    damped = said["plastic/damping"][:, None, None] * stream()["head"]
    np.testing.assert_allclose(found["head"], young["head"] - 0.02 * damped.cumsum(0), atol=1e-4)
    assert said["plastic/alarm_steps"][-1] > 5 and said["plastic/total_pull"][-1] == 0


def test_a_layer_that_began_tiny_may_grow_to_an_ordinary_size():
    tiny = START | {"body": 0.01 * START["body"]}
    _, said = trajectory(cbopt.rewind(optax.sgd(1e-3)), stream(), LEARNT | START, tiny)
    assert said["plastic/growth"].max() < 1.1 and said["plastic/total_pull"][-1] == 0


def collapsed():
    """Arguments of `trajectory` with which every rule of `plastic` acts."""
    params, units = mlp((3, 12, 2))
    rng = np.random.default_rng(0)
    grads = {p: rng.normal(size=(150, *x.shape)).astype(np.float32) for p, x in params.items()}
    grads["w0"][:, :, 3:] = grads["w1"][:, 3:] = 0
    grads["w1"][50:60, :3] += 4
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
    assert said["plastic/replacements"][-1] == 2 and said["plastic/total_pull"][-1] > 0.3


@functools.cache
def two_seeds(route, most_entries):
    """The second seed has no alarm. The last tensor is in no group of units."""
    units, (grads, params, start) = collapsed()
    grads, params, start = (x | {"scale": x["b1"]} for x in (grads, params, start))
    calm = grads | {"w1": np.abs(grads["w1"]) * (-1) ** np.arange(150)[:, None, None]}
    both = jax.tree.map(lambda *x: np.stack(x, dtype=np.float32), grads, calm)
    tx = cbopt.plastic(cbopt.adam(0.01), units, key=KEY)
    with mock.patch.object(stacking, "MOST_ENTRIES", most_entries):
        return jax.vmap(lambda own: trajectory(tx, own, params, start, route))(both)


@pytest.mark.slow
@pytest.mark.parametrize("route", few(ROUTES))
def test_large_tensors_take_a_cheaper_way_to_the_same_result(route):
    _, said = expected = two_seeds("step", stacking.MOST_ENTRIES)
    chex.assert_trees_all_close(two_seeds(route, 0), expected, atol=1e-5)
    assert said["plastic/replacements"][:, -1].all()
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
    assert (said["plastic/units_due"][-1], said["plastic/replacements"][-1]) == (2, 0)
    assert watched(True)[1]["plastic/replacements"][-1] == 2


def test_a_schedule_turns_it_on():
    tx = cbopt.rewind(optax.sgd(0.02), active=lambda count: count >= 105)
    (found, said), (plain, _) = (trajectory(x, stream()) for x in (tx, optax.sgd(0.02)))
    assert np.flatnonzero((found["head"] != plain["head"]).any((1, 2)))[0] == 105
    assert said["plastic/active"].tolist() == [0] * 105 + [1] * 95


def test_switched_on_after_a_change_it_repeats_no_pull_that_it_never_made():
    grads = stream()
    grads["head"][150:] /= 30
    _, said = trajectory(cbopt.rewind(optax.sgd(0.02), active=lambda count: count >= 130), grads)
    assert said["plastic/pull"][:130].sum() > 0.3 and not said["plastic/pull"][130:].any()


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
    assert output_paths(build(), []) == expected


def test_units_show_the_output_layer_where_the_tree_does_not():
    params = shapes(a=(8, 8), b=(8, 8), c=(8, 8))
    found = cbopt.find_units(
        lambda p, x: jnp.tanh(jnp.tanh(x @ p["c"]) @ p["a"]) @ p["b"], params, jnp.ones(8)
    )
    assert output_paths(params, [found]) == output_paths(params, [None, dict(found)]) == {"b"}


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
    units, (grads, params, _) = collapsed()
    tx = cbopt.plastic(optax.sgd(0.01), units, key=KEY)
    twice = jax.tree.map(lambda x: x.repeat(2, 0), grads)
    found, said = trajectory(optax.contrib.sam(tx, optax.sgd(0.1)), twice, params, params, "update")
    expected, _ = trajectory(tx, grads, params, params)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1::2], found), expected, atol=1e-4)
    assert said["plastic/replacements"][-1] > 0
