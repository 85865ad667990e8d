"""A program that rescales a method's edits is refused when it is compiled, and no other is."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import cbopt
from tests.marks import chosen
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import KEY, mlp

PARAMS, UNITS = mlp((4, 6, 3))
HIDDEN = {"h0": jnp.ones((2, 6))}
HALVE = cbopt.reset_layers(optax.sgd(0.0), key=KEY, every=2, keep=0.5, fresh_scale=0.0)
CLIP = cbopt.clip_weights(optax.sgd(0.1), kappa=1.0)
REFUSAL = r"updates of \w+ before it applies them.*cbopt.chain"
WITHOUT_EDITS = {"l2_init", "trac", "spectrum", "average", "keep_params"}


def loop(tx, apply):
    """One step, in which `apply(weight, update, rate)` gives each new weight."""

    def step(params, state, rate):
        updates, state = tx.update(params, state, params, activations=HIDDEN)
        return jax.tree.map(lambda w, u: apply(w, u, rate).astype(w.dtype), params, updates), state

    return step


def lowered(step, tx):
    return jax.jit(step).lower(PARAMS, jax.eval_shape(tx.init, PARAMS), 0.5)


def with_rate(w, u, rate):
    return w + rate * u


@pytest.mark.parametrize(
    "name", chosen([x for x in METHODS if x not in WITHOUT_EDITS], "clip_weights", "with_edits")
)
def test_a_rate_in_the_loop_is_refused_for_every_method_that_writes_weights(name):
    tx = METHODS[name](optax.scale_by_adam(), UNITS)
    with pytest.raises(ValueError, match=REFUSAL):
        lowered(loop(tx, with_rate), tx)


SPOILERS = {
    "rate": with_rate,
    "constant rate": lambda w, u, rate: w + 0.9 * u,
    "sign": lambda w, u, rate: w - u,
    "divisor": lambda w, u, rate: w + u / rate,
    "rate and decay": lambda w, u, rate: 0.99 * w - rate * u,
    "clip": lambda w, u, rate: w + jnp.clip(u, -0.1, 0.1),
    "clip by norm": lambda w, u, rate: w + optax.clip_by_global_norm(1.0).update(u, ())[0],
    "clip by a factor": lambda w, u, rate: w + u * jnp.where(rate > 1, 1 / rate, 1.0),
    "averaged": lambda w, u, rate: w + optax.tree.update_moment(u, w, 0.9, 1),
    "in a branch": lambda w, u, rate: w + jax.lax.cond(rate < 1, lambda: u / 2, lambda: u),
    "beside a logged spread": lambda w, u, rate: w + rate * u + 0 * jnp.std(u),
    "normalised": lambda w, u, rate: w + u / (1 + w**2),
}
SOUND = {
    "plain": lambda w, u, rate: w + u,
    "decayed": lambda w, u, rate: rate * (w + u),
    "decayed first": lambda w, u, rate: rate * w + u,
    "pulled": lambda w, u, rate: optax.incremental_update(jnp.ones_like(w), w + u, rate),
    "projected": lambda w, u, rate: optax.projections.projection_l2_sphere(w + u),
    "clipped": lambda w, u, rate: jnp.clip(w + u, -0.1, 0.1),
    "stored narrow": lambda w, u, rate: w.astype(jnp.bfloat16) + u.astype(jnp.bfloat16),
    "restored": lambda w, u, rate: jnp.where(rate > 1, jnp.ones_like(w), w + u),
    "skipped": lambda w, u, rate: w + jnp.where(rate > 1, 0, u),
    "skipped by a flag": lambda w, u, rate: w + (1 - (rate > 1).astype(u.dtype)) * u,
    "pruned": lambda w, u, rate: w + u * jnp.sign(w),
    "negated twice": lambda w, u, rate: w - -1.0 * u,
    "scattered": lambda w, u, rate: w.at[:2].add(u[:2]),
    "looked ahead as well": lambda w, u, rate: (w + u) * jnp.tanh(w + rate * u).mean(),
    "only measured": lambda w, u, rate: w + rate * jnp.linalg.norm(u),
    "only tried": lambda w, u, rate: w * jnp.mean(w + rate * u),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_what_a_loop_does_to_the_updates_is_refused(name):
    with pytest.raises(ValueError, match=REFUSAL):
        lowered(loop(CLIP, SPOILERS[name]), CLIP)


@pytest.mark.parametrize("name", SOUND)
def test_what_it_does_to_the_weights_is_not(name):
    assert "cbopt_edited" not in lowered(loop(CLIP, SOUND[name]), CLIP).as_text()


@pytest.mark.parametrize("flag", [True, 1])
def test_a_flag_that_is_passed_in_is_no_rate(flag):
    jax.jit(loop(CLIP, with_rate)).lower(PARAMS, CLIP.init(PARAMS), flag)


def test_a_loop_that_carries_a_flag_and_drops_an_update_is_still_read():
    def body(run):
        _, params, state = run
        new, state = loop(CLIP, with_rate)(params, state, 0.5)
        return new["w1"].sum() > 0, new | {"b0": params["b0"]}, state

    run = True, PARAMS, CLIP.init(PARAMS)
    with pytest.raises(ValueError, match=REFUSAL):
        jax.jit(lambda run: jax.lax.while_loop(lambda x: x[0], body, run)).lower(run)


def scanned(step):
    return lambda *run: jax.lax.scan(lambda x, _: (step(*x, run[2]), 0), run[:2], length=2)[0]


def over_models(step):
    def stepped(params, state, rate):
        run = jax.tree.map(lambda x: jnp.stack([x, x]), (params, state, rate))
        return jax.vmap(step)(*run)

    return stepped


def on_a_mesh(step):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P())


def differentiated(step):
    return jax.grad(lambda *run: optax.tree.norm(step(*run)[0]))


@pytest.mark.parametrize("around", [scanned, over_models, on_a_mesh, differentiated])
def test_under_jax_transformations(around):
    lowered(around(loop(CLIP, SOUND["decayed"])), CLIP)
    with pytest.raises(ValueError, match=REFUSAL):
        lowered(around(loop(CLIP, with_rate)), CLIP)


@pytest.mark.parametrize(
    "wrap",
    [
        functools.partial(cbopt.accumulate, steps=2),
        lambda tx: optax.apply_if_finite(tx, 1),
        cbopt.keep_params,
    ],
)
def test_inside_wrappers(wrap):
    tx = wrap(CLIP)
    lowered(loop(tx, SOUND["plain"]), tx)
    with pytest.raises(ValueError, match=REFUSAL):
        lowered(loop(tx, with_rate), tx)


def test_a_wrapper_of_ones_own_is_refused_also_where_its_updates_leave_the_program():
    def update(grads, state):
        updates, state = CLIP.update(grads, state, PARAMS)
        return optax.tree.scale(0.5, updates), state

    with pytest.raises(ValueError, match=r"multiplies by 0.5 the updates of clip_weights"):
        jax.jit(update).lower(PARAMS, CLIP.init(PARAMS))


def test_tensors_that_no_method_edits_may_have_a_rate_of_their_own():
    tx = cbopt.reset_layers(optax.sgd(0.1), "w0", key=KEY, every=2)

    def step(params, state, rate):
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates | {"w1": rate * updates["w1"]}), state

    lowered(step, tx)


@pytest.mark.parametrize("last", [optax.scale(0.1), optax.inject_hyperparams(optax.scale)(0.1)])
def test_the_remedy_brings_the_edit_whole(last):
    tx = cbopt.chain(HALVE, last)
    params, _ = jax.jit(scanned(loop(tx, SOUND["plain"])))(PARAMS, tx.init(PARAMS), 1.0)
    chex.assert_trees_all_equal(params, jax.tree.map(lambda x: np.asarray(x) / 2, PARAMS))
