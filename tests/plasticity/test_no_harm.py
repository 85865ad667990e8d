"""What `plastic` promises by construction, on seeded random networks that have grown."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.plasticity.networks import KEY, mlp

SEEDS, STEPS = 6, 400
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
            target = now[0] + jnp.where(now[1] < 200, 3, -3) * jnp.cos(jnp.arange(8.0))[:, None]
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
def trainer(activation):
    """From weights, a rate and each batch's loss scale and sign, to test errors and summaries."""
    units, test = mlp((4, 16, 1))[1], draw(200, 4, seed=9)[0]

    def loss(p, x, sign=1):
        output = activation(x @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"]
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


def train(activation=jax.nn.relu, bias=0.0, rate=0.01, scales=1.0, signs=1.0, active=True):
    """`bias` is added to the hidden units', whose weights are four times their first size."""
    start = jax.tree.map(lambda *x: np.stack(x), *(mlp((4, 16, 1), s)[0] for s in range(SEEDS)))
    start["w1"] *= 0.1
    params = start | {"w0": 4 * start["w0"], "b0": start["b0"] + np.float32(bias)}
    scales, signs = (np.broadcast_to(np.float32(x), STEPS) for x in (scales, signs))
    active = np.broadcast_to(active, STEPS)
    return trainer(activation)(start, params, draw(STEPS, 32, 4), rate, scales, signs, active)


def first(count, value):
    return np.where(np.arange(16) < count, value, 0)


@pytest.mark.slow
def test_dead_units_go_only_where_many_have_died_and_the_layer_trains():
    def replaced(dead, rate):
        return train(bias=first(dead, -99), rate=rate)[1]["plastic/replacements"][:, -1].tolist()

    # An eighth goes in each round, until less than three quarters are dead.
    assert replaced(14, 1e-3) == [4] * SEEDS
    assert replaced(10, 1e-3) == replaced(14, 0.0) == [0] * SEEDS


@pytest.mark.slow
def test_no_round_makes_a_working_network_worse():
    (cured, said), (plain, _) = (train(bias=first(13, -99), active=x) for x in (True, TIME < 99))
    assert (said["plastic/replacements"][:, 99] == 2).all()
    np.testing.assert_allclose(cured[:, 99], plain[:, 99], rtol=1e-3)
    # Saturated units serve as a bias, so they stay while the network works.
    assert not train(jnp.tanh, first(13, 99))[1]["plastic/replacements"].any()


def test_saturated_units_go_when_the_data_change():
    _, said = train(jnp.tanh, first(13, 99), signs=np.where(TIME < 250, 1, -3))
    assert (said["plastic/replacements"][:, 250] == 0).all()
    assert (said["plastic/replacements"][:, -1] >= 2).all()


@pytest.mark.parametrize(
    "event",
    [
        {"signs": np.where(TIME == 250, 1e9, 1)},
        {"signs": np.where(TIME == 250, -1e6, 1)},
        {"scales": np.where(TIME == 250, 1e12, 1)},
        {"scales": np.where(TIME < 250, 1, 1e-3)},
        {"scales": np.where(TIME < 250, 1e-2, 1)},
    ],
)
def test_neither_a_wild_batch_nor_the_scale_of_the_loss_has_a_lasting_effect(event):
    (cured, said), (plain, _) = (train(rate=3e-3, active=x, **event) for x in (True, False))
    assert cured[:, -50:].mean() < 1.05 * plain[:, -50:].mean()
    assert not said["plastic/replacements"].any()
    _, changed = train(rate=3e-3, signs=np.where(TIME < 250, 1, -1))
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
    assert end[1].inner_state.evidence.readings == 29
