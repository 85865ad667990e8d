"""Tests that need eight devices. test_devices.py runs them in a process of their own."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cbopt
from cbopt import Axis, Units
from cbopt.plasticity import stacking
from tests.plasticity.methods import acting
from tests.plasticity.networks import KEY, eager, noise_like, resets, stepper
from tests.plasticity.sharded_training import (
    BATCHES,
    PARAMS,
    REPLICATED,
    SPLIT_UNITS,
    UNITS,
    gradients,
    make_mesh,
    method,
    place,
    state_specs,
    train_on_mesh,
)

WITH_INIT = {"h0": Units([Axis("w0", 1, init=jax.nn.initializers.he_normal())], [Axis("w1", 0)])}
METHODS = {
    "default": method(),
    "options": eager(
        optax.contrib.schedule_free_adamw(0.01),
        UNITS | WITH_INIT,
        utility="adaptable_contribution",
        track_weights=True,
        sample_every=2,
        replace_every=2,
        fresh=PARAMS,
    ),
    "patched": eager(cbopt.sgd(0.1), UNITS),
    "factored": eager(cbopt.adafactor(), UNITS, utility="gradient"),
    "redo": cbopt.redo(optax.adam(0.01), UNITS, key=KEY, threshold=0.7, replace_every=4),
    "shrink": cbopt.shrink_and_perturb(cbopt.sgd(0.1), key=KEY, shrink=0.9, noise_std=0.1),
    "reinit": cbopt.selective_reinit(cbopt.adam(0.01), key=KEY, threshold=0.1, every=3),
    "nest": cbopt.keep_params(
        cbopt.reset_layers(
            cbopt.l2_init(eager(cbopt.adam(0.01), UNITS), strength=0.1), "?1", key=KEY, every=5
        )
    ),
    "plastic": acting("plastic", cbopt.chain(optax.clip(1.0), cbopt.adam(0.01)), UNITS),
    "consolidate": acting("consolidate", eager(cbopt.adam(0.01), UNITS), UNITS),
    "soft": eager(cbopt.trac(cbopt.sgd(0.1)), UNITS, soft=4.0, utility="outgoing_gradient"),
    "spectrum": cbopt.snr(
        cbopt.normalize_and_project(cbopt.regularize_spectrum(cbopt.sgd(0.1), key=KEY), mask=True),
        UNITS,
        key=KEY,
    ),
}
RNG = np.random.default_rng(0)
GRADS = [noise_like(PARAMS, RNG) for _ in range(8)]
HIDDEN = [{name: RNG.normal(size=(8, 16)).astype(np.float32) for name in UNITS} for _ in GRADS]


def run(step, params, state, put=lambda grads, hidden: (grads, hidden)):
    for grads, hidden in map(put, GRADS, HIDDEN):
        params, state = step(params, state, grads, activations=hidden)
    return params, state


@functools.cache
def on_one_device(name):
    return jax.device_get(run(stepper(METHODS[name]), PARAMS, METHODS[name].init(PARAMS)))


def assert_like_one_device(result, name):
    chex.assert_trees_all_close(jax.device_get(result), on_one_device(name), atol=2e-6, rtol=2e-5)


def assert_no_matrix_is_gathered(program):
    """Only numbers for each unit may be: those of one group, or the state's stack of all."""
    stack = (len(UNITS), 16)
    assert all(x.shape != stack for x in PARAMS.values())
    for dims in re.findall(r"= \(?\w+\[([\d,]+)\]\S* all-(?:gather|to-all)", program):
        shape = tuple(map(int, dims.split(",")))
        assert np.prod(shape) <= 16 or shape == stack


@functools.cache
def trained_on_one_device():
    return train_on_mesh(method(), make_mesh((1, 1)), REPLICATED)


@pytest.mark.parametrize(("shape", "specs"), [((8, 1), REPLICATED), ((2, 4), SPLIT_UNITS)])
def test_whole_training_under_jit(shape, specs):
    params, masks = train_on_mesh(method(), make_mesh(shape), specs)
    np.testing.assert_array_equal(masks, trained_on_one_device()[1])
    chex.assert_trees_all_close(params, trained_on_one_device()[0], atol=1e-5)
    assert masks.sum() > 15


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("name", "route"),
    [("default", "update"), ("patched", "update"), *((n, "step") for n in METHODS)],
)
def test_split_units_under_jit(name, route, kind):
    tx, mesh = METHODS[name], make_mesh((2, 4), kind)

    def put(grads, hidden):
        return place(grads, mesh, SPLIT_UNITS), place(
            hidden, mesh, dict.fromkeys(UNITS, P("data", "model"))
        )

    with jax.set_mesh(mesh):
        params, step = place(PARAMS, mesh, SPLIT_UNITS), stepper(tx, route)
        state, (grads, hidden) = tx.init(params), put(GRADS[0], HIDDEN[0])
        program = step.lower(params, state, grads, activations=hidden).compile().as_text()
        params, state = run(step, params, state, put)
    assert_no_matrix_is_gathered(program)
    assert_like_one_device((params, state), name)
    specs = (SPLIT_UNITS, state_specs(state, SPLIT_UNITS))
    for leaf, spec in zip(jax.tree.leaves((params, state)), jax.tree.leaves(specs), strict=True):
        if spec != P():
            assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, spec), leaf.ndim)


def in_shard_map(tx, specs, pass_specs=True):
    both = (specs, state_specs(tx.init(PARAMS), specs))

    @jax.jit
    @jax.shard_map(
        mesh=make_mesh((2, 4)), in_specs=(*both, specs, P("data", "model")), out_specs=both
    )
    def step(params, state, grads, hidden):
        stats = jax.lax.psum({k: cbopt.activation_stats(h) for k, h in hidden.items()}, "data")
        stats = jax.lax.all_gather(stats, "model", tiled=True, to="invarying")
        extra = {"param_specs": specs} if pass_specs else {}
        return cbopt.step(tx, params, state, grads, activations=stats, **extra)

    return step


@pytest.mark.parametrize("name", ["default", "options", "redo", "shrink", "plastic"])
def test_split_units_under_shard_map(name, monkeypatch):
    if name == "plastic":  # as with large tensors, where the optimizer is inside a conditional
        monkeypatch.setattr(stacking, "MOST_ENTRIES", 0)
    tx = METHODS[name]
    step, state = in_shard_map(tx, SPLIT_UNITS), tx.init(PARAMS)
    assert_no_matrix_is_gathered(step.lower(PARAMS, state, GRADS[0], HIDDEN[0]).compile().as_text())
    assert_like_one_device(run(lambda *a, activations: step(*a, activations), PARAMS, state), name)


def test_split_units_need_their_specs():
    step = in_shard_map(method(), SPLIT_UNITS, pass_specs=False)
    with pytest.raises(ValueError, match="param_specs="):
        step(PARAMS, method().init(PARAMS), GRADS[0], HIDDEN[0])


def test_a_method_that_needs_whole_tensors_refuses_blocks():
    tx = METHODS["reinit"]
    with pytest.raises(ValueError, match=r"selective_reinit needs whole tensors.*jax.jit"):
        in_shard_map(tx, SPLIT_UNITS)(PARAMS, tx.init(PARAMS), GRADS[0], HIDDEN[0])


def data_parallel(tx, merge):
    @jax.jit
    @jax.shard_map(mesh=make_mesh((8, 1)), in_specs=(P(), P(), P("data")), out_specs=P())
    def step(params, state, x):
        grads, stats = gradients(params, x)  # shard_map sums the gradients of what is replicated
        return cbopt.step(
            tx, params, state, optax.tree.scale(1 / 8, grads), activations=merge(stats)
        )

    return step


def test_data_parallel_under_shard_map():
    tx = method()
    step, params, state = (
        data_parallel(tx, lambda s: jax.lax.psum(s, "data")),
        PARAMS,
        tx.init(PARAMS),
    )
    for x, expected in zip(BATCHES, trained_on_one_device()[1], strict=True):
        params, state = step(params, state, x)
        for mask, row in zip(resets(state).values(), expected, strict=True):
            assert all((np.asarray(shard.data) == row).all() for shard in mask.addressable_shards)
    chex.assert_trees_all_close(jax.device_get(params), trained_on_one_device()[0], atol=1e-5)


def test_statistics_that_were_not_merged_are_refused():
    with pytest.raises(ValueError, match=r"would replace different units.*psum"):
        data_parallel(method(), lambda stats: stats)(PARAMS, method().init(PARAMS), BATCHES[0])


@pytest.mark.parametrize("check_vma", [True, False, None])
def test_data_parallel_replicas_are_named_or_refused(check_vma):
    def spread(**options):
        tx = cbopt.redo(optax.sgd(0.0), UNITS, key=KEY, replace_every=1, **options)

        def step(h):
            given = dict.fromkeys(UNITS, h.reshape(1, 16))
            return cbopt.step(tx, PARAMS, tx.init(PARAMS), PARAMS, activations=given)[0]["w1"][None]

        if check_vma is None:
            return jax.pmap(step, "data")
        specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": check_vma}
        return jax.jit(jax.shard_map(step, mesh=make_mesh((8, 1)), **specs))

    hidden = np.eye(8, 16, dtype="f4")  # Each replica sees another unit fire.
    with pytest.raises(ValueError, match=r"axis_name=\('data',\)"):
        spread()(hidden)
    alive = np.asarray(spread(axis_name="data")(hidden)).reshape(8, 16, -1).any(-1)
    assert (alive == (np.arange(16) < 8)).all()


def test_replicas_accumulate_into_one_state():
    tx = cbopt.snr(optax.sgd(0.0), UNITS, key=KEY, axis_name="data")
    tx = cbopt.accumulate(tx, 2)

    @jax.jit
    @jax.shard_map(mesh=make_mesh((8, 1)), in_specs=(P(), P("data")), out_specs=P())
    def step(state, h):
        return cbopt.step(tx, PARAMS, state, PARAMS, activations=dict.fromkeys(UNITS, h))[1]

    state = tx.init(PARAMS)
    for first in (0, 4):  # Each replica sees another unit fire, in each micro-batch.
        state = step(state, np.eye(8, 16, first, dtype="f4"))
    silent_examples = state.inner_state.inner_opt_state.groups["h0"].signals["examples"]
    assert silent_examples.tolist() == [0] * 12 + [16] * 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_chosen_units_are_reset_on_a_mesh_in_an_optimizer_that_has_to_be_tried_out(kind):
    def update(grads, momentum, params=None):
        return grads, optax.tree.add_scale(grads, 0.9, momentum)

    tx, dead = optax.GradientTransformation(optax.tree.zeros_like, update), np.arange(16) % 5 == 0

    def reset(params):
        return cbopt.reset_units(tx, params, params, UNITS, {"h0": dead}, key=KEY)

    mesh = make_mesh((2, 4), kind)
    with jax.set_mesh(mesh):
        params, momentum = jax.device_get(jax.jit(reset)(place(PARAMS, mesh, SPLIT_UNITS)))
    chex.assert_trees_all_close(params, jax.device_get(jax.jit(reset)(PARAMS)[0]), atol=1e-6)
    np.testing.assert_array_equal(momentum["w0"], PARAMS["w0"] * ~dead)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_adopted_state_is_placed_like_a_new_one(kind):
    tx, mesh = METHODS["default"], make_mesh((2, 4), kind)
    saved = on_one_device("default")[1]
    with jax.set_mesh(mesh):
        params = place(PARAMS | {"w0": np.vstack([PARAMS["w0"]] * 2)}, mesh, SPLIT_UNITS)
        state, fresh = cbopt.adopt_state(tx, params, saved), tx.init(params)
    for leaf, like, old in zip(*map(jax.tree.leaves, (state, fresh, saved)), strict=True):
        assert leaf.sharding.is_equivalent_to(like.sharding, leaf.ndim)
        np.testing.assert_array_equal(np.asarray(leaf)[*map(slice, old.shape)], old)


@pytest.mark.parametrize("each", [jax.vmap, lambda one: functools.partial(jax.lax.map, one)])
def test_a_run_of_its_own_on_each_device(each):
    def one(seed):
        tx = eager(optax.adam(0.01), UNITS, key=jax.random.key(seed))
        params = jax.tree.map(lambda x: x * (1 + seed), PARAMS)
        return run(stepper(tx), params, tx.init(params))[0]

    seeds, mesh = jnp.arange(8), make_mesh((8, 1))
    split = jax.shard_map(each(one), mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    expected = jax.device_get(jax.jit(jax.vmap(one))(seeds))
    chex.assert_trees_all_close(jax.device_get(jax.jit(split)(seeds)), expected, atol=1e-5)


@pytest.mark.parametrize("shapes", [((2, 4), (1, 1)), ((1, 2), (4, 2))])
def test_resume_on_another_number_of_devices(shapes, tmp_path):
    tx, step = method(), stepper(method())

    def start(shape):
        """The manual's target: `init` on parameters that are on their mesh."""
        params = place(PARAMS, make_mesh(shape), SPLIT_UNITS)
        return params, tx.init(params)

    saved = run(step, *start(shapes[0]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", start(shapes[1]))
    chex.assert_trees_all_equal(*jax.device_get((saved, restored)))
    assert len(restored[0]["w1"].sharding.device_set) == np.prod(shapes[1])
    ends = jax.device_get((run(step, *saved), run(step, *restored)))
    chex.assert_trees_all_close(*ends, atol=2e-6, rtol=2e-5)
