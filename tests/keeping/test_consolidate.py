"""`consolidate` follows its rule, finds changes by itself, and nests with the other methods."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.marks import few
from tests.plasticity.networks import KEY, ROUTES, mlp, noise_like

RNG = np.random.default_rng(0)
PARAMS, UNITS = mlp((4, 6, 3))
GRADS = noise_like(jax.tree.map(lambda x: np.stack([x] * 9), PARAMS), RNG)
TASKS = np.repeat([5, 2, 5], 3)


def train(tx, grads=GRADS, tasks=TASKS, route="step", params=PARAMS, **extra):
    def step(carry, given):
        return ROUTES[route](tx, *carry, given[0], task=given[1], **extra), None

    return jax.lax.scan(step, (params, tx.init(params)), (grads, tasks))[0]


def by_hand(kind, rate, strength, decay):
    def size(x):
        return np.sqrt(np.mean(x**2))

    w = {p: np.asarray(x, float) for p, x in PARAMS.items()}
    anchor, importance, running = dict(w), dict.fromkeys(w, 0.0), dict.fromkeys(w, 0.0)
    for t in range(9):
        unit = np.abs(np.concatenate([g[t].ravel() for g in GRADS.values()])).mean()
        count = np.concatenate([np.ravel(x) ** 0.5 for x in map(abs, running.values())]).mean() ** 2
        for p in w:
            if t in (3, 6):
                own = running[p]
                if kind == "fisher":
                    own = own + (own.mean() - own) / count**2
                if kind == "path":
                    own = np.maximum(own, 0) / ((w[p] - anchor[p]) ** 2 + size(w[p]) ** 2)
                importance[p] = decay * importance[p] + own / own.mean()
                anchor[p], running[p] = w[p], 0.0
            g, u = GRADS[p][t] / unit, -rate * GRADS[p][t]
            running[p] = running[p] + (g**2 if kind == "fisher" else -g * u)
            x = w[p] + u
            s = strength * importance[p] * size(u) / max(size(x), size(anchor[p])) + 0 * x
            x = (x + s * anchor[p]) / (1 + s)
            for axis in range(2) if x.ndim == 2 else ():
                shift = np.sum(s**0.5 * (anchor[p] - x), axis, keepdims=True)
                x = x + s**0.5 * shift / (5 + s.sum(axis, keepdims=True))
            w[p] = x
    return w, importance


@pytest.mark.parametrize(("kind", "route"), [("fisher", "step"), ("path", "update")])
def test_the_rule(kind, route):
    tx = cbopt.consolidate(optax.sgd(0.1), importance=kind, strength=3.0, decay=0.5)
    params, state = train(tx, route=route)
    chex.assert_trees_all_close((params, state.importance), by_hand(kind, 0.1, 3, 0.5), atol=2e-5)
    assert state.ended == 2
    assert optax.tree.norm(optax.tree.sub(params, by_hand(kind, 0.1, 0, 0.5)[0])) > 0.1


@pytest.mark.parametrize("kind", few(["fisher", "path"]))
def test_the_scale_of_the_loss_drops_out_and_a_rate_of_zero_moves_nothing(kind):
    @jax.jit
    def run(scale, last_rate=0.1, tasks=TASKS):
        rate = lambda count: jnp.where(count < 7, 0.1, last_rate) / scale  # noqa: E731
        tx = cbopt.consolidate(optax.sgd(rate), importance=kind)
        return train(tx, optax.tree.scale(scale, GRADS), tasks)[0]

    for scale in (1e-25, 1e25):
        chex.assert_trees_all_close(run(scale), run(1.0), atol=1e-6)
    stopped = run(1.0, 0.0, TASKS)
    chex.assert_trees_all_equal(stopped, run(1.0, 0.0, np.array([*TASKS[:7], 1, 0])))
    assert not np.array_equal(stopped["w0"], run(1.0)["w0"])


def test_a_grown_head_keeps_the_old_importance_and_its_new_outputs_have_none():
    tx = cbopt.consolidate(optax.sgd(0.1))
    params, state = train(tx)
    grown = params | {"w1": jnp.pad(params["w1"], ((0, 0), (0, 2)), constant_values=0.5)}
    new = cbopt.adopt_state(tx, grown, state)
    np.testing.assert_array_equal(new.importance["w1"][:, :3], state.importance["w1"])
    assert not new.importance["w1"][:, 3:].any() and new.ended == 2


def test_the_first_task_is_the_plain_optimizers():
    (params, _), (plain, _) = (
        train(tx, tasks=0 * TASKS) for tx in (cbopt.consolidate(cbopt.sgd(0.5)), cbopt.sgd(0.5))
    )
    chex.assert_trees_all_equal(params, plain)


def test_a_gradient_that_is_not_finite_spoils_no_importance():
    grads = GRADS | {"w0": jnp.asarray(GRADS["w0"]).at[1, 0, 0].set(jnp.nan)}
    tx = cbopt.consolidate(optax.chain(optax.zero_nans(), optax.sgd(0.1)))
    params, state = train(tx, grads)
    chex.assert_tree_all_finite((params, state.importance))
    assert state.importance["w0"].mean() == pytest.approx(1.95)


def permuted(tx, is_told, tasks=3, steps=300, permutes=True, seeds=1):
    """The mean accuracy on each task at the end, and the first seed's state."""

    def logits(params, x):
        return jax.nn.relu(x @ params["w0"] + params["b0"]) @ params["w1"] + params["b1"]

    def step(carry, batch):
        error = optax.softmax_cross_entropy_with_integer_labels
        grads = jax.grad(lambda p: error(logits(p, batch[0]), batch[1]).mean())(carry[0])
        return cbopt.step(tx, *carry, grads, task=batch[2] if is_told else None), None

    def run(rng):
        centres = np.maximum(rng.normal(size=(6, 24)), 0) * np.linspace(0, 1.5, 24)
        y = rng.integers(6, size=(tasks, steps, 16))
        x = centres[y] * rng.uniform(0, 2, (*y.shape, 24))
        x = np.stack([own[..., rng.permutation(24)] if permutes else own for own in x]).astype("f4")
        params = mlp((24, 24, 6))[0]
        stream = np.concatenate(x), np.concatenate(y), np.repeat(np.arange(tasks), steps)
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), stream)
        return np.mean(logits(params, x).argmax(-1) == y, (1, 2)), state

    accuracies, states = zip(*map(run, map(np.random.default_rng, range(seeds))), strict=True)
    return np.mean(accuracies, 0), states[0]


ADAM = optax.adam(0.01)


def test_it_finds_each_change_and_no_other_and_keeps_the_old_tasks():
    kept, state = permuted(cbopt.consolidate(ADAM), False)
    assert state.ended == 2 and 290 < state.age <= 300
    assert kept[:2].mean() > permuted(ADAM, False)[0][:2].mean() + 0.1 and kept[2] > 0.9
    assert permuted(cbopt.consolidate(ADAM), False, permutes=False)[1].ended == 0


@pytest.mark.sweep
@pytest.mark.parametrize("is_told", [True, False])
def test_plastic_does_not_undo_what_it_protects(is_told):
    adam, units = optax.adam(0.1), mlp((24, 24, 6))[1]

    def kept(tx):
        accuracies, state = permuted(tx, is_told, tasks=4, seeds=8)  # At this rate, runs scatter.
        found = cbopt.diagnostics.summary(state=state)
        assert found.get("plastic/total_hidden_pull", 2) > 1
        return accuracies[:-1].mean()

    def plastic(inner):
        return cbopt.plastic(inner, units, key=KEY)

    alone, unprotected = kept(cbopt.consolidate(adam)), kept(plastic(adam))
    for tx in (cbopt.consolidate(plastic(adam)), plastic(cbopt.consolidate(adam))):
        assert kept(tx) > alone - (alone - unprotected) / 3 > unprotected + 0.1


def test_the_pull_of_an_inferred_change_fades():
    tx, params = cbopt.consolidate(optax.sgd(1e-3)), jnp.full(1, 2.0)

    @jax.jit
    def pull(age, is_told):
        state = tx.init(jnp.ones(1))._replace(importance=jnp.ones(1), is_told=jnp.array(is_told))
        state = state._replace(count=jnp.int32(100 + age), age=jnp.int32(age))
        return 1.9 - cbopt.step(tx, params, state, jnp.full(1, 100.0))[0][0]

    pace = 0.1 / 1.9  # The weight is 0.9 from its anchor.
    expected = [0.9 * s / (1 + s) for s in (pace, pace, pace / 10)]
    np.testing.assert_allclose([pull(49, False), pull(999, True), pull(999, False)], expected, 1e-3)


@pytest.mark.parametrize(
    ("is_outside", "kind"),
    few([(True, "fisher"), (False, "path"), (True, "path"), (False, "fisher")]),
)
def test_a_replaced_unit_has_no_importance_left(is_outside, kind):
    def redo(inner):
        return cbopt.redo(inner, UNITS, key=KEY, replace_every=9, moments="keep")

    def held(inner):
        return cbopt.consolidate(inner, importance=kind)

    tx = held(redo(optax.sgd(0.1))) if is_outside else redo(held(optax.sgd(0.1)))
    params, state = train(tx, activations={"h0": jnp.ones((2, 6)).at[:, 2].set(0)})
    state, is_new = state if is_outside else state.inner_state, np.arange(6) == 2
    for tree in (state.importance, state.running):
        for by_unit in (tree["w0"].T, tree["b0"][:, None], tree["w1"]):
            np.testing.assert_array_equal((by_unit == 0).all(1), is_new)
    np.testing.assert_array_equal(state.anchor["w0"][:, 2], params["w0"][:, 2])
    assert not params["w1"][2].any()


@pytest.mark.parametrize(
    ("options", "task", "words"),
    [
        ({"strength": -1}, 0, "strength"),
        ({"decay": 2}, 0, "decay"),
        ({"importance": "si"}, 0, "'fisher' or 'path'"),
        ({}, 0.5, "one integer"),
        ({}, "first", "one integer"),
        ({}, np.zeros(4, int), "one integer"),
    ],
)
def test_bad_input_is_refused(options, task, words):
    with pytest.raises(ValueError, match=words):
        tx = cbopt.consolidate(ADAM, **options)
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, task=task)


def test_in_bfloat16_small_steps_go_as_far_as_the_rule_says():
    """The pull balances a steady push at the weights' size over the strength."""
    start = jnp.asarray(0.02 * np.random.default_rng(1).normal(size=1024), jnp.bfloat16)
    tx = cbopt.consolidate(cbopt.sgd(1e-5), strength=10.0)

    def step(index, run):
        push = jnp.full_like(start, jnp.where(index < 2, 2 * index - 1, -1))
        return cbopt.step(tx, *run, push, task=jnp.int32(index >= 2))

    end, state = jax.lax.fori_loop(0, 1000, step, (start, tx.init(start)))
    distance = np.mean(np.float32(end) - np.float32(state.anchor))
    assert distance == pytest.approx(0.02 / 10, rel=0.15)


def test_the_summary_counts_tasks_and_steps():
    _, state = train(cbopt.consolidate(optax.sgd(0.1), strength=4.0))
    expected = {"tasks_ended": 2, "steps_in_task": 3, "firmness": 4}
    assert cbopt.diagnostics.summary(state=state) == {
        f"consolidate/{name}": value for name, value in expected.items()
    }


@pytest.mark.parametrize(("steps", "batch"), few([(200, 512), (1, 512), (200, 8)], 2))
def test_primed_on_the_old_data_it_finds_the_fisher_information(steps, batch):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(512, 40)) * (np.arange(40) > 0), rng.normal(size=40).astype("f4")
    by_example = x * rng.normal(size=(512, 1))  # the gradients of a linear model's squared errors
    grads = [by_example[rng.permutation(512)[:batch]].mean(0) for _ in range(steps + 1)]
    tasks = np.int32(np.arange(steps + 1) == steps)
    _, state = train(cbopt.consolidate(optax.sgd(0.0)), np.float32(grads), tasks, params=w)
    exact = np.mean(by_example**2, 0)
    np.testing.assert_allclose(state.importance, exact / exact.mean(), rtol=0.4)
