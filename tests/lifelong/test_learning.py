"""What must never happen in a long life, and what a user can steer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.suite.networks import MLP
from tests.contract import through_update
from tests.lifelong.runs import (
    KEY,
    NETWORK,
    follow,
    learn,
    learnt,
    normal,
    regression,
    squared_error,
    stacked_like,
)

TX, START = cbopt.lifelong(), NETWORK.init(KEY)


@jax.jit
def weighted(weights, x, y):
    """A run in which each batch's loss has a weight."""
    return learn(
        TX, lambda params, w, *batch: w * squared_error(params, *batch), START, weights, x, y
    )


def test_the_scale_of_the_loss_does_not_matter():
    batches = regression(1500)
    plain, *others = (weighted(np.full(1500, 2.0**n, "f"), *batches)[0] for n in (0, -40, 40))
    chex.assert_trees_all_equal(plain, *others)
    assert squared_error(plain, *(x[0] for x in regression(1, 0, seed=5))) < 0.1


@pytest.mark.parametrize("place", [0, 700])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_batch_that_is_not_finite_is_as_if_it_had_not_come(value, place):
    batches, is_bad = regression(1500), np.arange(1500) == place
    params, state, _ = weighted(np.where(is_bad, value, 1).astype("f"), *batches)
    dropped = (np.concatenate([x[~is_bad], x[:1]]) for x in batches)
    expected, clean, _ = weighted((np.arange(1500) < 1499).astype("f"), *dropped)
    assert (learnt(state, "skipped_steps"), learnt(clean, "skipped_steps")) == (1, 0)
    chex.assert_trees_all_equal((params, state.learnt), (expected, clean.learnt))


@pytest.mark.parametrize("place", [0, 700])
def test_a_wild_batch_spoils_nothing(place):
    def outcome(size):
        weights = np.where(np.arange(1500) == place, size, 1).astype("f")
        runs = [weighted(weights, *regression(1500, seed=2 * seed)) for seed in range(16)]
        return np.mean(
            [(np.log(learnt(state)), losses[-500:].mean()) for _, state, losses in runs], 0
        )

    (log_rate, loss), (clean_log_rate, clean_loss) = outcome(1e12), outcome(1)
    assert abs(log_rate - clean_log_rate) < np.log(2) and loss < 1.05 * clean_loss


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_what_has_no_gradient_does_not_move(kernels, monkeypatch):
    """In a tree that does not show which tensor is a table."""
    monkeypatch.setenv("CBOPT_CPU_KERNELS", kernels)
    params = {name: normal(20, 6) for name in ("frozen", "heads", "rows")}
    gradients = stacked_like(params, 30)
    gradients["frozen"][:] = gradients["heads"][..., 3:] = gradients["rows"][:, 10:] = 0
    gradients["rows"][0, 10:] = 1  # They were read once.
    gradients["heads"][-1, 0, 0] = np.nan
    tx = cbopt.lifelong()
    before = follow(tx, params, jax.tree.map(lambda x: x[:15], gradients))
    after = follow(tx, before[0], jax.tree.map(lambda x: x[15:], gradients), state=before[1])
    for name, grads in gradients.items():
        np.testing.assert_array_equal(after[0][name] != before[0][name], grads[1] != 0)
    assert after[1].learnt["frozen"].age == 0 and after[1].learnt["rows"].age == 29


def test_rates_rise_on_a_drift_and_fall_on_noise():
    def rate(targets):
        loss = lambda w, target: jnp.sum((w - target) ** 2)  # noqa: E731
        return learnt(learn(TX, loss, jnp.zeros(2500), targets)[1])

    noise, first = normal(600, 2500), 2500**-0.5
    assert rate(noise) < first / 3 and rate(noise.cumsum(0)) > 2 * first


def test_weights_that_start_at_zero_reach_a_far_optimum():
    x, wanted = normal(6000, 8, 5), np.float32([300, -40, 1, 0, 1000])
    loss = lambda w, x, y: jnp.mean((x @ w["kernel"][:, 0] - y) ** 2)  # noqa: E731
    params, *_ = learn(TX, loss, {"kernel": jnp.zeros((5, 1))}, x, x @ wanted)
    np.testing.assert_allclose(params["kernel"][:, 0], wanted, atol=1)


@pytest.mark.slow
def test_rare_events_keep_their_weight():
    """One row in a hundred is positive. With a short memory for what is typical, they lose it."""
    x = normal(5000, 8, 6)
    chance = jax.nn.sigmoid(x[..., 0] - 5)
    y = (np.random.default_rng(1).random(chance.shape) < chance).astype("f")

    def loss(params, x, y):
        return optax.sigmoid_binary_cross_entropy(NETWORK.apply(params, x)[0][:, 0], y).mean()

    def score(tx):
        return learn(tx, loss, START, x, y)[2][2500:].mean()

    rivals = jax.vmap(lambda rate: score(optax.adamw(rate)))(np.geomspace(1e-4, 1e-2, 5))
    assert score(TX) < 1.05 * rivals.min()


def memorise(tx, tasks):
    """After each task of 1,000 steps with new labels: the accuracy, and the dead first units."""
    network, x = MLP((16, 32, 32, 10)), jax.random.uniform(KEY, (64, 16))

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(
            network.apply(params, x)[0], y
        ).mean()

    def task(run, key):
        y = jax.random.randint(key, (64,), 0, 10)
        rows = jax.random.randint(jax.random.fold_in(key, 1), (1000, 16), 0, 64)
        params, state, _ = learn(tx, loss, run[0], x[rows], y[rows], state=run[1])
        dead = ((x @ params[0]["kernel"] + params[0]["bias"]).max(0) <= 0).sum()
        return (params, state), (jnp.mean(network.apply(params, x)[0].argmax(1) == y), dead)

    params = network.init(KEY)
    return jax.lax.scan(task, (params, tx.init(params)), jax.random.split(KEY, tasks))[1]


@pytest.mark.slow
def test_it_goes_on_learning_where_adam_collapses():
    adams, own = (memorise(tx, 30)[0][-5:].mean() for tx in (optax.adam(0.01), TX))
    assert adams < 0.5 < 0.95 < own


@pytest.mark.optimised
def test_a_million_steps():
    accuracies, dead = memorise(TX, 1000)
    assert accuracies.reshape(10, 100).mean(1).min() > 0.95
    assert dead[-1] - dead[0] < 8  # of 32. Were they still dying, a longer life would collapse.


def test_a_leap_of_the_gradient_shrinks_the_weights_only_after_a_lull():
    def kept(quiet):
        sizes = np.concatenate([np.ones(900), np.full(500, quiet), np.full(20, 8.0)]).astype("f")
        noise = sizes[:, None] * normal(len(sizes), 400)
        tx, start = cbopt.lifelong(factor=1.001), 10 * normal(400, seed=1)  # Its rates are held.
        before, state = follow(tx, start, noise[:-20])
        return follow(tx, before, noise[-20:], state=state)[0] @ before / (before @ before)

    assert kept(0.01) < 0.7 and kept(1.0) > 0.9


def test_a_start_that_is_far_too_large_is_shrunk():
    """Columns near 2,000 and nearly alike. The target's variance is 1, and all of it is in them."""
    level = normal(3000, 8, 1)
    x = 2000 + 1000 * (level + normal(3000, 8, 48, seed=1) / 10)
    network = MLP((48, 64, 64, 1))

    def loss(params, x, y):
        return jnp.mean((network.apply(params, x)[0] - y) ** 2)

    losses = jax.jit(lambda: learn(TX, loss, network.init(KEY), x, level)[2])()
    assert losses[0] > 1e4 and np.median(losses[1000:]) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("work", ["unscaled", "pretrained", "steady"])
def test_it_is_within_a_twentieth_of_tuned_adamw(work):
    """Over eight networks, since one so small can land 20% either way."""
    (x, y), starts = regression(3000), jax.vmap(NETWORK.init)(jax.random.split(KEY, 8))
    if work == "unscaled":
        x = x * np.float32([1, 10, 0.1, 300, 1000, 1])
    if work == "pretrained":
        earlier = regression(6000, seed=7)
        starts = jax.vmap(lambda p: learn(optax.adam(3e-3), squared_error, p, *earlier)[0])(starts)
        x, y = x[:400], y[:400] + 0.2 * x[:400, :, 3]

    def score(tx):
        losses = jax.lax.map(lambda params: learn(tx, squared_error, params, x, y)[2], starts)
        return losses.mean() if work == "pretrained" else losses[:, 1500:].mean()

    settings = np.meshgrid(np.geomspace(1e-4, 3e-2, 6), [0, 0.9])
    rivals = jax.vmap(lambda rate, b1: score(optax.adamw(rate, b1)))(*map(np.ravel, settings))
    assert score(TX) < 1.05 * rivals.min()


@pytest.mark.slow
def test_it_follows_swings_only_if_the_labels_come_in_time():
    """The level reverts within about ten steps, so thirty steps on its mean is the best guess."""
    x, y = regression(4000)
    shocks = normal(4000, seed=3)
    y = y + np.convolve(shocks, 0.9 ** np.arange(100), "same").astype("f")[:, None] / 2

    def score(stated, delay):
        def step(run, batches):
            grads = jax.grad(squared_error)(run[0], *batches[:2])
            return cbopt.step(tx, *run, grads), squared_error(run[0], *batches[2:])

        tx, batches = (
            cbopt.lifelong(delay=stated),
            (a[s:][:3900] for s in (0, delay) for a in (x, y)),
        )
        return jax.lax.scan(step, (START, tx.init(START)), tuple(batches))[1].mean()

    prompt, late = (jax.vmap(score, (0, None))(jnp.array([0, 30]), delay) for delay in (0, 30))
    assert prompt[0] < prompt[1] and late[1] < late[0]


def test_a_factor_scales_the_steps_and_is_not_fought():
    """On a steady slope, the rates would grow until they had undone it."""
    params, slope = jnp.zeros(10_000), np.ones((400, 10_000), "f")
    tx = cbopt.lifelong(
        factor=lambda count: jnp.where(count < 20, 1.0, 0.01 * (count < 300)), mask=False
    )
    early = follow(tx, params, slope[:20])
    middle = follow(tx, early[0], slope[20:300], through_update, early[1])
    late = follow(tx, middle[0], slope[300:], state=middle[1])
    rate = learnt(early[1])
    assert learnt(late[1]) == learnt(middle[1]) == rate > 2 / 100
    np.testing.assert_allclose(early[0] - middle[0], 280 * 0.01 * rate * 0.2, rtol=1e-3)
    np.testing.assert_array_equal(late[0], middle[0])


def test_under_a_small_factor_a_rate_that_is_too_high_still_falls():
    loss = lambda w, target: jnp.sum((w - target) ** 2)  # noqa: E731
    _, state, _ = learn(cbopt.lifelong(factor=0.5), loss, jnp.zeros(400), normal(1000, 400) / 10)
    assert learnt(state) < 0.05 / 3


def test_small_steps_of_bfloat16_weights_are_not_lost():
    params, slope = jnp.ones(4096, jnp.bfloat16), np.ones((50, 4096), jnp.bfloat16)
    moves = [
        1 - follow(cbopt.lifelong(factor=0.02, rounding=rounding), x, slope)[0].astype("f").mean()
        for rounding, x in [(None, params.astype("f")), (None, params), ("nearest", params)]
    ]
    assert moves[1] == pytest.approx(float(moves[0]), rel=0.05) and moves[2] == 0


def test_the_mask_says_what_decays():
    params = {"scale": jnp.ones(2), "bias": jnp.ones(2)}
    for mask, expected in [(None, "bias"), ({"scale": True, "bias": False}, "scale")]:
        found = cbopt.diagnostics.summary(state=cbopt.lifelong(mask=mask).init(params))
        assert [name for name in found if "decay/" in name] == [f"lifelong/decay/{expected}"]
        assert found["lifelong/decay"] == pytest.approx(0.1)


def test_the_summary_tells_several_optimizers_apart():
    params = {"actor": jnp.ones(10_000), "critic": jnp.ones(2500)}
    state = cbopt.by_path({"actor": TX, "critic": TX}).init(params)
    found = cbopt.diagnostics.summary(state=state)
    rates = [found[f"inner_states/{group}/lifelong/rate"] for group in (0, 1)]
    assert rates == pytest.approx([1 / 100, 1 / 50])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cbopt.lifelong(1e-3), TypeError, "positional"),
        (lambda: cbopt.lifelong(factor=-1), ValueError, "factor must be nonnegative"),
        (lambda: cbopt.lifelong(delay=np.nan), ValueError, "delay must be nonnegative"),
        (lambda: cbopt.lifelong(matrices=[]), ValueError, "find_matrices"),
        (lambda: cbopt.lifelong(matrices={"w": cbopt.Matrix(0, 1)}).init(START), ValueError, "'w'"),
        (lambda: TX.update(START, TX.init(START)), ValueError, "reads the parameters"),
        (lambda: TX.update(START, TX.init(START[:1]), START), ValueError, "does not fit"),
        (lambda: TX.update(START, optax.adam(1).init(START), START), TypeError, "adopt_state"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
