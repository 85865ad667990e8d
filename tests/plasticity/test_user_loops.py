"""Loops as users write them pass the guard, and give what `cbopt.step` gives."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import dynamic_scale
from flax.training.train_state import TrainState

import cbopt
from tests.marks import chosen
from tests.plasticity.networks import KEY, mlp

PARAMS, _ = mlp((4, 6, 3))
METHOD = cbopt.reset_layers(optax.sgd(0.25), key=KEY, every=1, keep=0.5, fresh_scale=0.0)
EXPECTED = optax.tree.scale(0.375, PARAMS)  # The gradient is the weight: (1 - 0.25) / 2.


def loss(params):
    return optax.tree.norm(params, squared=True) / 2


def stepped(tx, params):
    updates, state = tx.update(jax.grad(loss)(params), tx.init(params), params)
    return optax.apply_updates(params, updates), updates, state


def train_state(tx, params):
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return state.apply_gradients(grads=params).params, None


def nnx_optimizer(tx, params):
    model = nnx.Dict(jax.tree.map(nnx.Param, params))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.grad(loss)(model))
    return {path: model[path][...] for path in params}, None


def equinox(tx, params):
    model = params, jax.nn.relu
    updates, _ = tx.update(
        eqx.filter_grad(lambda x: loss(x[0]))(model), tx.init((params, None)), model
    )
    return eqx.apply_updates(model, updates)[0], None


def targets(tx, params):
    new, updates, _ = stepped(tx, params)
    average = optax.ema(0.9).update(new, optax.ema(0.9).init(params))
    hard = optax.periodic_update(new, params, jnp.int32(4), 2)
    trend = optax.incremental_update(updates, params, 0.1)
    return new, (optax.incremental_update(new, params, 0.005), average, hard, trend)


def logged(tx, params):
    new, updates, _ = stepped(tx, params)
    ratios = jax.tree.map(lambda u, w: (u / 0.25, jnp.std(u / w), jnp.abs(u).max()), updates, new)
    return new, (optax.tree.norm(updates), optax.tree.vdot(updates, params), ratios)


def scaled_loss(tx, params):
    _, is_finite, _, grads = dynamic_scale.DynamicScale().value_and_grad(loss)(params)
    updates, _ = tx.update(grads, tx.init(params), params)
    new = optax.tree.where(is_finite, optax.apply_updates(params, updates), params)
    return new, optax.tree.cast(new, jnp.bfloat16)


def compensated(tx, params):
    """Kahan's sum, as for weights in half precision."""
    _, updates, _ = stepped(tx, params)
    owed = optax.tree.sub(updates, optax.tree.zeros_like(params))
    new = optax.tree.add(params, owed)
    return new, optax.tree.sub(optax.tree.sub(new, params), owed)


def micro_batches(tx, params):
    tx = optax.MultiSteps(
        optax.apply_if_finite(tx, 2), 2, should_skip_update_fn=optax.skip_not_finite
    )
    state = tx.init(params)
    for _ in range(2):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def partitioned(tx, params):
    labels = {path: path[0] for path in params}
    return stepped(optax.partition({"w": tx, "b": tx}, labels), params)[0], None


def rematerialised(tx, params):
    new, slopes = jax.vjp(jax.checkpoint(lambda x: stepped(tx, x)[0]), params)
    return new, slopes(params)


def one_of_many(tx, params):
    runs = jax.pmap(lambda x: stepped(tx, x)[0])(jax.tree.map(lambda x: x[None], params))
    return jax.tree.map(lambda x: x[0], runs), None


LOOPS = {
    loop.__name__: loop
    for loop in (
        *(train_state, nnx_optimizer, equinox, targets, logged, scaled_loss, compensated),
        *(micro_batches, partitioned, rematerialised, one_of_many),
    )
}


@pytest.mark.parametrize("name", chosen(LOOPS, "train_state", "targets", "logged"))
def test_a_sound_loop_runs(name):
    new, _ = jax.jit(lambda params: LOOPS[name](METHOD, params))(PARAMS)
    chex.assert_trees_all_close(new, EXPECTED, rtol=1e-6)


@pytest.mark.parametrize("name", chosen(LOOPS, "train_state", "targets", "logged"))
def test_the_same_loop_is_stopped_if_it_halves_the_updates(name):
    def update(*args, **extra):
        updates, state = METHOD.update(*args, **extra)
        return optax.tree.scale(0.5, updates), state

    halved = optax.GradientTransformation(METHOD.init, update)
    with pytest.raises(ValueError, match=r"multiplies by 0\.\d+ the updates of reset_layers"):
        jax.jit(lambda params: LOOPS[name](halved, params)).lower(PARAMS)
