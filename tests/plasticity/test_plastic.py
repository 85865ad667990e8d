"""`rewind` against a statement of its rule in numpy, and what `plastic` promises."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
import cbopt.suite
from tests.contract import ROUTES
from tests.plasticity.networks import KEY, mlp

START = {"a": np.zeros(3, np.float32), "b": np.ones(2, np.float32)}
LEARNT = {path: x + 1 for path, x in START.items()}


def stream(steps=400):
    """Noise, with a change of task at step 100 and a stall of one tensor from step 200."""
    rng = np.random.default_rng(0)
    grads = {p: rng.normal(size=(steps, len(x))).astype(np.float32) for p, x in START.items()}
    grads["a"][100:108] += 8
    grads["b"][200:330] *= 1e-6
    return grads


def trajectory(tx, grads, params=LEARNT, start=START, route="step"):
    def body(carry, grads):
        carry = ROUTES[route](tx, *carry, grads)
        return carry, carry[0]

    (_, state), path = jax.lax.scan(body, (params, tx.init(start)), grads)
    return path, state


def rewind_in_numpy(grads, learning_rate):
    weights = {p: x.astype(float) for p, x in LEARNT.items()}
    level, quiet, kept = (dict.fromkeys(weights, x) for x in (0.0, 0.0, 1.0))
    square = mean = echo = 0.0
    for t in range(1, len(grads["a"]) + 1):
        slopes = {p: grads[p][t - 1] @ (weights[p] - START[p]) for p in weights}
        h = sum(slopes.values())
        raw = h / square**0.5 if t > 20 else 0
        z = min(max(raw, -10), 10)
        r = 0.1 * min(max(min(mean, z) - 1.5, 0), 1)
        damping = raw if mean > 1 and raw > 1 else 1
        square += ((z * z * square if t > 20 else h * h) - square) / t
        mean, echo = 0.75 * mean + 0.25 * z, 0.9995 * echo + 0.0005 * r
        for p in weights:
            level[p] += (abs(slopes[p]) - level[p]) / t
            quiet[p] = min(quiet[p] + 1, 64) if abs(slopes[p]) < level[p] / 50 else quiet[p] / 2
            nudge = 0.01 * (quiet[p] / 64) ** 8
            level[p] *= (1 - nudge) ** 3
            kept[p] *= 1 - r - echo - nudge
            weights[p] = weights[p] - learning_rate * grads[p][t - 1] / damping
        if min(kept.values()) <= 0.998:
            weights = {p: START[p] + kept[p] * (weights[p] - START[p]) for p in weights}
            kept = dict.fromkeys(kept, 1.0)
        yield dict(weights)


@pytest.mark.parametrize("route", ROUTES)
def test_rewind_follows_its_rule(route):
    found, _ = trajectory(cbopt.rewind(optax.sgd(0.005)), stream(), route=route)
    expected = jax.tree.map(lambda *x: np.stack(x), *rewind_in_numpy(stream(), 0.005))
    chex.assert_trees_all_close(found, expected, atol=1e-4)
    # The stream reaches both pulls: all at the change, and the stalled tensor alone later.
    assert found["b"][110].mean() < 1.7 < found["b"][99].mean()
    assert (found["b"][330] - 1).mean() < 0.6 * (found["b"][200] - 1).mean()


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**70])
def test_the_scale_of_the_loss_does_not_matter(scale):
    params, units = mlp((3, 6, 2))
    rng = np.random.default_rng(0)
    grads = {p: rng.normal(size=(250, *x.shape)).astype(np.float32) for p, x in params.items()}
    grads["w0"][:, :, 4] = 0
    grads["w1"][50:60] += 8
    learnt = jax.tree.map(lambda x: x + 1, params)
    (expected, _), (found, state) = (
        trajectory(
            cbopt.plastic(optax.sgd(0.01 / factor), units, key=KEY),
            optax.tree.scale(np.float32(factor), grads),
            learnt,
            params,
        )
        for factor in (1.0, scale)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-5)
    assert cbopt.report(state)["h0"].replacements == 2


@pytest.mark.parametrize("odd", [1e4, np.nan, np.inf])
def test_one_odd_batch_undoes_nothing_and_spoils_nothing(odd):
    grads = {p: np.resize(np.float32([1, -1]), (len(x), 60)).T.copy() for p, x in START.items()}
    grads["a"][41] = odd
    grads["a"][50:] = 30
    path, state = trajectory(cbopt.rewind(optax.set_to_zero()), grads)
    np.testing.assert_array_equal(path["a"][49], LEARNT["a"])
    assert path["a"][-1].max() < 0.6
    chex.assert_tree_all_finite(state)


def test_a_head_that_is_out_of_use_keeps_what_it_learnt():
    params, units = mlp((3, 6, 2))
    signs = np.resize(np.float32([1, -1]), 1500)
    grads = {p: np.multiply.outer(signs, np.ones_like(x)) for p, x in params.items()}
    for path in ("w0", "b0", "w1"):
        grads[path][40:] = 0
    learnt = jax.tree.map(lambda x: x + 1, params)
    path, _ = trajectory(cbopt.plastic(optax.sgd(0.0), units, key=KEY), grads, learnt, params)
    chex.assert_trees_all_equal(jax.tree.map(lambda x: x[-1], path), learnt)


def test_a_stall_ends_even_if_the_gradient_stays_small():
    signs = np.resize(np.float32([1, -1]), 3000) * np.where(np.arange(3000) < 1500, 1, 0.005)
    grads = {p: np.outer(signs, np.ones_like(x)).astype(np.float32) for p, x in START.items()}
    path, _ = trajectory(cbopt.rewind(optax.sgd(0.0)), grads)
    assert 0.3 < path["a"][-1, 0] == path["a"][-500, 0] < 0.9


@pytest.mark.parametrize(("activation", "bias"), [(jax.nn.relu, -30.0), (jnp.tanh, 30.0)])
def test_units_that_do_not_respond_are_replaced_once_and_no_others(activation, bias):
    params, units = mlp((3, 6, 2))
    params["b0"] = params["b0"].at[jnp.array([1, 4])].set(bias)
    # A small rate, as in fine-tuning, so that young units keep tiny outgoing weights.
    tx = cbopt.plastic(optax.adam(1e-5), units, key=KEY, initial=mlp((3, 6, 2))[0])

    def body(carry, x):
        def loss(p):
            return jnp.mean((activation(x @ p["w0"] + p["b0"]) @ p["w1"] - jnp.sin(x[:, :2])) ** 2)

        return cbopt.step(tx, *carry, jax.grad(loss)(carry[0])), None

    xs = np.random.default_rng(0).normal(size=(550, 16, 3)).astype(np.float32)
    (_, state), _ = jax.lax.scan(body, (params, tx.init(params)), xs)
    assert cbopt.report(state)["h0"].age.tolist() == [550, 450, 550, 550, 450, 550]


def test_a_scalar_beside_the_network_is_trained_too():
    tx = cbopt.plastic(optax.sgd(0.5), mlp()[1], key=KEY)
    params = {"log_temperature": jnp.float32(1)}
    assert cbopt.step(tx, params, tx.init(params), params)[0] == {"log_temperature": 0.5}


def test_each_seed_under_vmap_acts_on_its_own_evidence():
    tx = cbopt.rewind(optax.sgd(0.005))
    streams = stream(), jax.tree.map(lambda x: x[::-1], stream())
    both, _ = jax.vmap(lambda g: trajectory(tx, g))(jax.tree.map(lambda *x: np.stack(x), *streams))
    for index, grads in enumerate(streams):
        np.testing.assert_allclose(both["a"][index], trajectory(tx, grads)[0]["a"], atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda sgd: cbopt.rewind(sgd, rate=2), "rate must be"),
        (lambda sgd: cbopt.rewind(sgd, threshold=-1), "threshold must be"),
        (lambda sgd: cbopt.plastic(sgd, key=0), "key"),
        (lambda sgd: cbopt.plastic(sgd, {}, key=KEY), "units must be"),
        (lambda sgd: cbopt.plastic(sgd, key=KEY, initial=START), "needs units"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build(optax.sgd(0.1))


def test_plastic_keeps_fitting_random_labels(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "d.npz", x_train=rng.random((999, 8, 8)), y_train=np.arange(999) % 10)
    plain, cured = (
        cbopt.suite.run("random-labels", method, data=tmp_path, seeds=1, tasks=8)["score"]
        for method in (None, lambda inner, units, key: cbopt.plastic(inner, units, key=key))
    )
    assert plain < 30 and cured > 50
