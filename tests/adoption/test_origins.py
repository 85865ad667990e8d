"""Models whose rows and layers have moved, and memories of another size."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.adoption.states import FORMS, remedy, through_orbax, trained, used
from tests.marks import few
from tests.plasticity.networks import KEY, eager, mlp, stepper

ADAM = cbopt.adam(0.01)


def ones(**shapes):
    return {name: jnp.ones(shape) for name, shape in shapes.items()}


def layers(*shapes):
    return {f"Dense_{i}": ones(kernel=shape, bias=shape[1:]) for i, shape in enumerate(shapes)}


@pytest.mark.parametrize("form", ["live", "flax"])
def test_rows_go_where_the_user_says(form):
    tx, rows = cbopt.consolidate(ADAM), [4, -1, 0, 0]
    saved, params = used(tx.init(ones(table=(5, 2)))), {"table": jnp.full((4, 2), 7.0)}
    state = cbopt.adopt_state(tx, params, FORMS[form](saved), origins={"table": {0: rows}})
    for pick, new_row in [
        (lambda x: x.anchor, 7),
        (lambda x: x.importance, 0),
        (lambda x: x.inner_state.mu, 0),
        (lambda x: x.inner_state.nu, np.median(saved.inner_state.nu["table"], 0)),
    ]:
        expected = pick(saved)["table"][rows]
        expected[1] = new_row
        np.testing.assert_allclose(pick(state)["table"], expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    few(
        [
            cbopt.adafactor(0.01),
            optax.adafactor(0.01, min_dim_size_to_factor=0),
            optax.sm3(0.01),
            cbopt.adam(0.01, state_dtype=jnp.int8),
        ],
        2,
    ),
)
@pytest.mark.parametrize("axis", [0, -1])
def test_a_shuffled_tensor_takes_the_shuffled_step(tx, axis):
    params, saved = trained(tx, jnp.ones((70, 64)), 20)
    order = np.random.default_rng(0).permutation(params.shape[axis])
    moved, step = params.take(order, axis), stepper(tx)
    state = cbopt.adopt_state(tx, moved, saved, origins={"": {axis: order}})
    expected = (step(params, saved, params)[0] - params).take(order, axis)
    np.testing.assert_allclose(step(moved, state, moved)[0] - moved, expected, rtol=0.1, atol=1e-6)


@pytest.mark.parametrize(("name", "other"), [("qkv", {}), ("w", {"out": 2})])
def test_a_fused_matrix_that_has_grown_needs_its_rows(name, other):
    """Its name shows what it is, or else the projection that grows along with each block."""
    old, new = (ones(**{name: (2, 3 * n)}, **dict.fromkeys(other, (n, 2))) for n in (2, 3))
    saved = used(ADAM.init(old))
    appended = remedy("origins", f"'{name}' has grown along its axis 1", ADAM, new, saved)
    state = cbopt.adopt_state(ADAM, new, saved, **appended)
    np.testing.assert_array_equal(state.mu[name], np.pad(saved.mu[name], [(0, 0), (0, 3)]))

    state = cbopt.adopt_state(ADAM, new, saved, origins={name: {1: [0, 1, -1, 2, 3, -1, 4, 5, -1]}})
    blocks = np.pad(saved.mu[name].reshape(2, 3, 2), [(0, 0), (0, 0), (0, 1)])
    np.testing.assert_array_equal(state.mu[name], blocks.reshape(2, 9))


@pytest.mark.parametrize("outputs", [2, 4, 5])
def test_a_layer_under_the_heads_old_name_does_not_inherit_its_state(outputs):
    saved, params = (
        used(ADAM.init(layers((3, 4), (4, outputs)))),
        layers((3, 4), (4, 4), (4, outputs)),
    )
    with pytest.raises(ValueError, match="as if a layer had been inserted"):
        cbopt.adopt_state(ADAM, params, saved)
    state = cbopt.adopt_state(ADAM, params, saved, origins={"Dense_2": "Dense_1"})
    blank = optax.tree.zeros_like(params["Dense_1"])
    expected = {"Dense_0": saved.mu["Dense_0"], "Dense_1": blank, "Dense_2": saved.mu["Dense_1"]}
    chex.assert_trees_all_equal(state.mu, expected)


def test_a_layer_that_was_appended_is_said_to_be_new():
    saved, params = used(ADAM.init(layers((4, 4)))), layers((4, 4), (4, 4))
    origins = remedy("origins", "inserted", ADAM, params, saved)
    mu = cbopt.adopt_state(ADAM, params, saved, **origins).mu
    chex.assert_trees_all_equal(mu["Dense_0"], saved.mu["Dense_0"])
    assert not mu["Dense_1"]["kernel"].any()


def test_a_shrunk_head_takes_one_refusal():
    tx, params = cbopt.consolidate(ADAM), layers((3, 4), (4, 2))
    saved = used(tx.init(layers((3, 4), (4, 5))))
    drop = remedy("drop", "say where its rows come from", tx, params, saved)
    state = cbopt.adopt_state(tx, params, saved, **drop)
    chex.assert_trees_all_equal(state.importance["Dense_0"], saved.importance["Dense_0"])
    assert not state.importance["Dense_1"]["kernel"].any()

    origins = {"Dense_1": {-1: [0, 3]}}
    state = cbopt.adopt_state(tx, params, saved, origins=origins)
    expected = jax.tree.map(lambda x: x[..., [0, 3]], saved.importance["Dense_1"])
    chex.assert_trees_all_equal(state.importance["Dense_1"], expected)


def test_units_that_may_have_moved_are_rated_anew(caplog):
    (old, units), new = mlp((4, 6, 5, 3)), mlp((4, 4, 5, 3))[0]
    tx, kept = eager(ADAM, units), [5, 0, 1, 2]
    saved, origins = used(tx.init(old)), {"w0": {1: kept}, "b0": {0: kept}, "w1": {0: kept}}
    state = cbopt.adopt_state(tx, new, saved, origins=origins)
    assert not state.groups["h0"].age.any() and "groups/h0" in caplog.text
    chex.assert_trees_all_equal(state.groups["h1"], saved.groups["h1"])
    state = cbopt.adopt_state(tx, new, saved, **remedy("drop", "would be lost", tx, new, saved))
    chex.assert_trees_all_equal(
        (state.count, state.groups["h1"]), (saved.count, saved.groups["h1"])
    )


def test_adafactors_factors_are_not_swapped():
    tx, params = optax.adafactor(0.01, min_dim_size_to_factor=0), ones(w=(6, 4), b=(3,))
    saved = used(tx.init(ones(w=(4, 4), b=(3,))))
    drop = remedy("drop", "may have swapped places", tx, params, saved)
    assert cbopt.adopt_state(tx, params, saved, **drop)[0].count == saved[0].count


@pytest.mark.parametrize(
    ("origins", "complaint"),
    [
        ({"tabel": None}, "nearest paths are 'table'"),
        ({"table": "other"}, "'other', which saved lacks"),
        ({"table": [0, 1]}, "must be None, a saved path"),
        ({"table": {0: [0]}}, "one integer for each row"),
        ({"table": {0: [True, False]}}, "one integer for each row"),
        ({"table": {0: [0, -2]}}, "one integer for each row"),
        ({"table": {2: [0, 1]}}, "one integer for each row"),
        ({"table": {0: [0, 2]}}, "has only 2"),
        ({"state": "7"}, "saved has none there"),
        (["table"], "must be a dict"),
    ],
)
def test_bad_origins(origins, complaint):
    params = ones(table=(2, 3))
    with pytest.raises(ValueError, match=complaint):
        cbopt.adopt_state(ADAM, params, ADAM.init(params), origins=origins)


@pytest.mark.parametrize(
    "tx", few([cbopt.adagrad(0.3), ADAM, optax.adagrad(0.3)], 2, pytest.mark.slow)
)
def test_new_rows_learn_as_fast_as_with_a_fresh_optimizer(tx):
    """A few old rows are looked up far more often than the rest, and the new ones are rare."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(120, 4)).astype("f4")

    def train(table, state, steps):
        chances = 1 / np.arange(1, len(table) + 1)
        rows = rng.choice(len(table), (steps, 64), p=chances / chances.sum())
        labels = truth[rows] + rng.normal(size=(steps, 64, 4)).astype("f4")

        def step(run, batch):
            grads = jax.grad(lambda table: jnp.mean((table[batch[0]] - batch[1]) ** 2))(run[0])
            return cbopt.step(tx, *run, grads), None

        return jax.jit(
            jax.vmap(lambda state: jax.lax.scan(step, (table, state), (rows, labels))[0])
        )(state)

    def stacked(*states):
        return jax.tree.map(lambda *x: np.stack(x), *states)

    table = np.zeros((100, 4), "f4")
    table, saved = jax.tree.map(lambda x: x[0], train(table, stacked(tx.init(table)), 3000))
    table = np.pad(table, [(0, 20), (0, 0)])
    tables, _ = train(table, stacked(cbopt.adopt_state(tx, table, saved), tx.init(table)), 100)
    adopted, fresh = np.square(np.asarray(tables) - truth)[:, 100:].mean((1, 2))
    assert adopted <= 1.1 * fresh


def memory_of(capacity, ids=()):
    """Its slots hold these ids, and it has seen 160 examples if it is full."""
    empty = cbopt.reservoir({"id": np.zeros(1, "i4")}, capacity=capacity, key=KEY)
    slots = np.pad(np.array(ids, "i4"), (0, capacity - len(ids)))
    seen = np.uint32([0, 160 if len(ids) == capacity else len(ids)])
    return empty._replace(examples={"id": slots}, seen=seen)


@pytest.mark.parametrize(("held", "capacity"), [(16, 64), (16, 8), (5, 64), (5, 8), (16, 16)])
def test_a_memory_goes_on_with_another_capacity(held, capacity):
    saved = memory_of(16, range(1, held + 1))
    memory = cbopt.adopt_state(memory_of(capacity), None, saved)
    filled = np.asarray(memory.examples["id"])[: saved.seen[1]]
    ids, copies = np.unique(filled, return_counts=True)
    assert len(memory.examples["id"]) == capacity and memory.seen.tolist() == saved.seen.tolist()
    assert len(ids) == min(held, capacity) and ids.min() > 0 and np.ptp(copies) == 0


@pytest.mark.slow
def test_a_memory_is_read_in_every_form_and_replays_no_blanks(tmp_path):
    saved = memory_of(16, range(1, 17))
    forms = through_orbax(saved, tmp_path), *(form(saved) for form in FORMS.values())
    memories = [cbopt.adopt_state(memory_of(200), None, form) for form in forms]
    chex.assert_trees_all_equal(*memories)
    mix = jax.jit(lambda memory: memory.mix({"id": np.int32([99])}, replayed=500)[0]["id"][1:])
    assert set(mix(memories[0]).tolist()) == set(range(1, 17))


def test_a_memory_of_other_examples_is_refused():
    other = cbopt.reservoir({"id": np.zeros((1, 2), "i4")}, capacity=4, key=KEY)
    with pytest.raises(ValueError, match="Only the capacity may change"):
        cbopt.adopt_state(other, None, memory_of(16))
    with pytest.raises(ValueError, match="saved must be one too"):
        cbopt.adopt_state(other, None, ADAM.init(jnp.ones(2)))
