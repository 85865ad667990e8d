"""What `plastic` promises by construction, on seeded random networks that have grown."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
import cbopt.suite
from tests.plasticity.networks import KEY, mlp

SEEDS, STEPS = 6, 600
TIME = np.arange(STEPS)


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(SEEDS, *shape)).astype(np.float32)


@pytest.mark.slow
def test_what_the_optimizer_does_not_train_stays_as_it_is():
    sizes = {"embed": (9, 4), "trunk": (4, 8), "still": (8, 8), "body": (8, 8)}
    sizes |= {f"{task}_{n}": s for task in "abc" for n, s in {"in": (8, 6), "head": (6, 1)}.items()}
    start = {name: draw(*shape, seed=n) / 3 for n, (name, shape) in enumerate(sizes.items())}
    grown = {name: 5 * x for name, x in start.items()}

    def outputs(p, rows):
        h = jax.lax.stop_gradient(jax.nn.relu(jnp.ones(4) @ p["trunk"])) + jnp.tile(
            p["embed"][rows], 2
        )
        h = jnp.tanh(jnp.tanh(h @ p["still"] / 9) @ p["body"] / 9)
        return [jax.nn.relu(h @ p[f"{task}_in"]) @ p[f"{task}_head"] for task in "abc"]

    def group(task):
        return cbopt.Units([cbopt.Axis(f"{task}_in", 1)], [cbopt.Axis(f"{task}_head", 0)])

    inner = cbopt.by_path({"*": cbopt.adam(0.01), "still": cbopt.sgd(0.0)})
    tx = cbopt.plastic(inner, {task: group(task) for task in "abc"}, key=KEY)

    def run(start, params, noise):
        def step(carry, now):
            # The task of head a flips. Head b gets zeros, head c gets None, and row 8 is not read.
            target = now[0] + jnp.where(now[1] < 450, 3, -3) * jnp.cos(jnp.arange(8.0))[:, None]
            grads = jax.grad(lambda p: jnp.mean((outputs(p, jnp.arange(8))[0] - target) ** 2))(
                carry[0]
            )
            return cbopt.step(tx, *carry, grads | {"c_in": None, "c_head": None}), None

        params, state = jax.lax.scan(step, (params, tx.init(start)), (noise, TIME))[0]
        return params, cbopt.diagnostics.summary(state=state)

    end, said = jax.jit(jax.vmap(run))(start, grown, draw(STEPS, 8, 1) / 3)
    assert (said["plastic/total_hidden_pull"] > 0).all()
    for name in ("trunk", "still", "b_in", "b_head", "c_in", "c_head"):
        np.testing.assert_array_equal(end[name], grown[name], name)
    np.testing.assert_array_equal(end["embed"][:, 8], grown["embed"][:, 8])


@functools.cache
def trainer():
    """From weights, a rate and each batch's loss scale and sign, to test errors and summaries."""
    units, test = mlp((4, 16, 1))[1], draw(200, 4, seed=9)[0]

    def loss(p, x, sign=1):
        output = jax.nn.relu(x @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"]
        return jnp.mean((output - sign * jnp.sin(x[:, :1])) ** 2)

    def run(start, params, x, rate, scales, signs, active):
        inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
        tx = cbopt.plastic(inner, units, key=KEY, active=lambda count: active[count])

        def step(carry, batch):
            x, scale, sign = batch
            carry = cbopt.step(tx, *carry, jax.grad(lambda p: scale * loss(p, x, sign))(carry[0]))
            return carry, (loss(carry[0], test), cbopt.diagnostics.summary(state=carry[1]))

        return jax.lax.scan(step, (params, tx.init(start)), (x, scales, signs))[1]

    return jax.jit(jax.vmap(run, (0, 0, 0, None, None, None, None)))


def train(bias=0.0, rate=0.01, scales=1.0, signs=1.0, active=True):
    """`bias` is added to the hidden units', whose weights are four times their first size."""
    start = jax.tree.map(lambda *x: np.stack(x), *(mlp((4, 16, 1), s)[0] for s in range(SEEDS)))
    start["w1"] *= 0.1
    params = start | {"w0": 4 * start["w0"], "b0": start["b0"] + np.float32(bias)}
    scales, signs = (np.broadcast_to(np.float32(x), STEPS) for x in (scales, signs))
    active = np.broadcast_to(active, STEPS)
    return trainer()(start, params, draw(STEPS, 32, 4), rate, scales, signs, active)


def first(count, value):
    return np.where(np.arange(16) < count, value, 0)


CHANGE = np.where(TIME < 450, 1, -9)


def test_dormant_units_go_only_after_a_change_and_where_the_layer_trains():
    def replaced(**given):
        return train(bias=first(10, -99), **given)[1]["plastic/replacements"][:, -1]

    assert replaced(signs=CHANGE, rate=3e-3).max() >= 10
    assert not replaced(rate=3e-3).any() and not replaced(signs=CHANGE, rate=0.0).any()


def test_a_replacement_leaves_the_outputs_as_they_were():
    (cured, said), (plain, _) = (
        train(bias=first(10, -99), rate=3e-3, signs=CHANGE, active=x) for x in (True, TIME != 499)
    )
    assert said["plastic/replacements"][:, 499].max() >= 10
    np.testing.assert_allclose(cured[:, 499], plain[:, 499], rtol=1e-3)


@pytest.mark.parametrize(
    "event",
    [
        {"signs": np.where(TIME == 450, 1e9, 1)},
        {"signs": np.where(TIME == 450, -1e6, 1)},
        {"scales": np.where(TIME == 450, 1e12, 1)},
        {"scales": np.where(TIME < 450, 1, 1e-3)},
        {"scales": np.where(TIME < 450, 1e-2, 1)},
    ],
)
def test_neither_a_wild_batch_nor_the_scale_of_the_loss_has_a_lasting_effect(event):
    (cured, said), (plain, _) = (train(rate=3e-3, active=x, **event) for x in (True, False))
    assert cured[:, -50:].mean() < 1.05 * plain[:, -50:].mean()
    assert not said["plastic/replacements"].any()
    _, changed = train(rate=3e-3, signs=np.where(TIME < 450, 1, -1))
    pulled, needed = (x["plastic/total_pull"][:, -1].mean() for x in (said, changed))
    assert pulled < 0.2 * needed


@pytest.mark.slow
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_batch_that_is_not_finite_spoils_no_record(odd):
    params, units = mlp((3, 6, 2))
    tx = cbopt.plastic(optax.set_to_zero(), units, key=KEY)
    grads = {p: np.resize(np.float32([1, -1, 2]), (30, *x.shape)) for p, x in params.items()}
    grads["w1"][27] = odd
    learnt = jax.tree.map(lambda x: x + 5, params)
    step = lambda carry, grads: (cbopt.step(tx, *carry, grads), None)  # noqa: E731
    end = jax.lax.scan(step, (learnt, tx.init(params)), grads)[0]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(end))
    assert end[1].inner_state.slope.readings == 29


@pytest.mark.sweep
def test_on_a_table_with_an_unscaled_column_it_revives_no_units(tmp_path):
    """Units die there of the large inputs, and so would new ones, after spoiling the output."""
    rng, rows = np.random.default_rng(0), 96_000
    hour, day = np.arange(rows) // 64 % 14, rng.normal(size=rows)[np.arange(rows) // 896]
    x = np.column_stack(
        [rng.gamma(2, 520, rows), hour + 6, np.eye(16)[rng.integers(16, size=rows)]]
    )
    is_late = rng.random(rows) < 1 / (1 + np.exp(2.1 - 0.1 * hour - 0.9 * day))
    np.savez(tmp_path / "flights_delay.npz", x=x, y=is_late.astype(int))
    settings = {"data": tmp_path, "scaling": "none", "learning_rate": 0.01, "weight_decay": 0.0}
    plain, cured = (
        cbopt.suite.run("flights_delay", method, **settings)
        for method in (None, lambda inner, units, key: cbopt.plastic(inner, units, key=key))
    )
    assert cured["dead_share"][:, -1].min() > 0.4 and not cured["replacements"].any()
    assert np.median(cured["score"]) < np.median(plain["score"]) + 0.01
