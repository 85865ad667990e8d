"""Continual backprop among optax's wrappers, in flax, and in checkpoints."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import cbopt
import cbopt.linen
from cbopt import Axis, Units
from tests import contract
from tests.plasticity import reference
from tests.plasticity.networks import KEY, eager, mlp, noise_like, resets, stepper, train

PARAMS, UNITS = mlp()
HIDDEN = dict.fromkeys(UNITS, jnp.ones((2, 8)).at[:, 3].set(0))
AT_ONCE = {"replacement_rate": 1 / 8, "maturity_steps": 1}


@pytest.mark.sweep
def test_after_clipping_in_a_chain_equals_clipping_inside():
    clip = optax.clip_by_global_norm(0.1)
    outside = train(optax.chain(clip, eager(cbopt.adam(0.01), UNITS)), PARAMS, 10)
    inside = train(eager(cbopt.adam(0.01, clip=clip), UNITS), PARAMS, 10)
    chex.assert_trees_all_close(outside[::2], inside[::2], atol=1e-6)
    assert outside[2]["h0"].any()


def test_apply_if_finite_skips_the_whole_step():
    tx = optax.apply_if_finite(eager(optax.adam(0.1), UNITS, **AT_ONCE), 3)
    start = tx.init(PARAMS)
    params, state = stepper(tx)(
        PARAMS, start, optax.tree.scale(jnp.nan, PARAMS), activations=HIDDEN
    )
    chex.assert_trees_all_equal((params, state.inner_state), (PARAMS, start.inner_state))


@pytest.mark.slow
def test_a_run_in_progress_keeps_its_moments():
    adam, rng = cbopt.adam(0.01), np.random.default_rng(0)
    params, state = stepper(adam)(PARAMS, adam.init(PARAMS), noise_like(PARAMS, rng))
    tx, grads = cbopt.continual_backprop(adam, UNITS, key=KEY), noise_like(PARAMS, rng)
    wrapped = tx.init(params)._replace(inner_state=state)
    new, wrapped = stepper(tx)(params, wrapped, grads, activations=HIDDEN)
    contract.assert_close((new, wrapped.inner_state), stepper(adam)(params, state, grads))


PLAIN, WRAPPED = cbopt.adam(0.01), eager(cbopt.adam(0.01), UNITS)
OTHER_AXES = {
    "h0": Units([Axis("w0", 1, stop=4)], [Axis("w1", 0, stop=4)], [Axis("b0", 0, stop=4)])
}


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (PLAIN, WRAPPED, "(?s)do not match.*inner_state"),
        (WRAPPED, PLAIN, "(?s)do not match.*inner_state"),
        (WRAPPED, eager(PLAIN, {"h0": UNITS["h0"]}), "(?s)do not match.*h1"),
        (WRAPPED, eager(PLAIN, UNITS | OTHER_AXES), "shape"),
    ],
)
def test_another_optimizers_checkpoint_is_refused(saved, target, message, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved.init(PARAMS))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match=message):
            checkpointer.restore(tmp_path / "state", target.init(PARAMS))


@pytest.mark.slow
def test_paths_with_dots_stay_apart_in_a_checkpoint():
    params = {"a.b": jnp.ones((2, 3)), "c": jnp.ones((3, 1)), "a": {"d": jnp.full(3, 2.0)}}
    units = {"h": Units([Axis("a.b", 1)], [Axis("c", 0)], [Axis("a/d", 0)])}
    for fresh in (None, params):
        state = eager(optax.sgd(0.1), units, fresh=fresh).init(params)
        assert not any("." in key for key in (*state.layout, *state.fresh))
        chex.assert_trees_all_equal(contract.round_trip(state), state)


def test_report_names_several_states_by_their_paths():
    state = WRAPPED.init(PARAMS)
    report = jax.jit(cbopt.report)({"actor": state, "critic": (optax.EmptyState(), state)})
    assert set(report) == {"actor/h0", "actor/h1", "critic/1/h0", "critic/1/h1"}
    assert not report["actor/h0"].reset.any()


def test_repeat_reset_copies_the_replaced_entries_and_no_others():
    tx = eager(optax.sgd(0.1), UNITS, **AT_ONCE)
    params, state = stepper(tx)(PARAMS, tx.init(PARAMS), PARAMS, activations=HIDDEN)
    target = noise_like(PARAMS, np.random.default_rng(0))
    drawn, zeroed = reference.reset_entries(UNITS, params, resets(state))
    expected = {k: np.where(drawn[k] | zeroed[k], params[k], target[k]) for k in params}
    repeated = jax.jit(lambda *args: cbopt.repeat_reset(*args, UNITS))(target, params, state)
    chex.assert_trees_all_equal(repeated, expected)
    with pytest.raises(ValueError, match=r"No leaf of the tree.*critic/w0"):
        cbopt.repeat_reset({"critic": target}, params, state, UNITS)
    with pytest.raises(ValueError, match="same model"):
        cbopt.repeat_reset({"w0": jnp.ones(2)}, params, state, UNITS)


@pytest.mark.slow
def test_train_state_and_batch_statistics():
    model = nn.Sequential(
        [nn.Dense(8), nn.BatchNorm(use_running_average=True), nn.relu, nn.Dense(2)]
    )
    x = jnp.ones((2, 3))
    variables = model.init(KEY, x)
    batch_stats = jax.tree.map(lambda s: s + 5, variables["batch_stats"])
    units = cbopt.find_units(
        lambda p: model.apply({"params": p, "batch_stats": batch_stats}, x), variables["params"]
    )
    tx = eager(optax.sgd(0.1), units, **AT_ONCE)

    @jax.jit
    def step(state):
        hidden = dict.fromkeys(units, HIDDEN["h0"])
        state = state.apply_gradients(grads=state.params, activations=hidden)
        return state, cbopt.repeat_reset(batch_stats, state.params, state, units)

    state, stats = step(
        cbopt.linen.TrainState.create(apply_fn=None, params=variables["params"], tx=tx)
    )
    assert state.tx is tx and state.step == 1
    assert not state.params["layers_3"]["kernel"][3].any()
    assert stats["layers_1"]["mean"].tolist() == [5, 5, 5, 0, 5, 5, 5, 5]
    assert stats["layers_1"]["var"].tolist() == [6, 6, 6, 1, 6, 6, 6, 6]


def test_train_state_passes_on_the_keywords_that_are_no_fields():
    tx, params = cbopt.consolidate(optax.sgd(0.1)), {"w": jnp.ones(4)}

    @jax.jit
    def step(state, task):
        return state.apply_gradients(grads=params, task=task, step=jnp.int32(7))

    state = cbopt.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
    state = step(step(state.replace(step=jnp.int32(0)), 0), 1)
    assert (state.opt_state.ended, state.step) == (1, 7)


@pytest.mark.slow
def test_nnx_optimizer_and_batch_statistics():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), norm, nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    norm.mean[...] = jnp.full(8, 5.0)
    units = cbopt.find_units(lambda model: model(jnp.ones((2, 3))), model)
    tx = eager(optax.adafactor(0.1, min_dim_size_to_factor=0), units, **AT_ONCE)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(
            model, nnx.state(model, nnx.Param), activations=dict.fromkeys(units, HIDDEN["h0"])
        )
        stats = nnx.state(model, nnx.BatchStat)
        nnx.update(model, cbopt.repeat_reset(stats, model, optimizer, units))

    step(model, optimizer)
    assert [group.replacements for group in cbopt.report(optimizer).values()] == [1]
    assert not model.layers[3].kernel[3].any()
    assert norm.mean[...].tolist() == [5, 5, 5, 0, 5, 5, 5, 5]
