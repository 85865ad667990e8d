"""What surrounds a method either leaves it right, or is refused while the step is traced."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.marks import few
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import KEY, eager, mlp, resets, stepper

PARAMS, UNITS = mlp((4, 6, 3))
SGD = optax.sgd(0.1)
CBP = eager(SGD, UNITS, utility="gradient")
LAST = optax.scale_by_learning_rate(1e-3)
IN_GROUP = {path: path != "b1" for path in PARAMS}


def traced(tx):
    return jax.eval_shape(lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS, value=1.0))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        *(
            (optax.chain(METHODS[name](SGD, UNITS), LAST), "What follows.*cbopt.chain")
            for name in ("plastic", "rewind", "shrink_and_perturb", "clip_weights", "reset_layers")
        ),
        (optax.chain(optax.chain(optax.clip(1.0), CBP), optax.identity(), LAST), "What follows"),
        (optax.chain(optax.apply_if_finite(CBP, 1), optax.clip(1.0)), "What follows"),
        (optax.chain(CBP, optax.contrib.reduce_on_plateau()), "What follows"),
        (optax.named_chain(("z", CBP), ("a", LAST)), "What follows.*named_chain"),
        (optax.chain(optax.scale_by_adam(), CBP), "What precedes.*moments.*cbopt.chain"),
        (optax.chain(optax.masked(CBP, IN_GROUP), optax.masked(LAST, IN_GROUP)), "What follows"),
        (optax.chain(CBP, optax.scale_by_rms()), "What follows"),
        (optax.chain(CBP, optax.trace(0.9)), "What follows"),
        (optax.chain(CBP, optax.clip_by_global_norm(1.0)), "What follows"),
        (optax.chain(CBP, optax.freeze(IN_GROUP)), "What follows"),
        (optax.chain(optax.trace(0.9), optax.masked(CBP, IN_GROUP)), "What precedes"),
        (optax.contrib.mechanize(CBP), r"continual_backprop\(mechanize"),
        (optax.contrib.schedule_free(CBP, 0.1), r"continual_backprop\(schedule_free"),
    ],
)
def test_a_pipeline_that_would_spoil_a_method_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        traced(tx)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.zero_nans(), optax.add_noise(0.1, 0.5, key=0), CBP, optax.identity()),
        optax.chain(cbopt.l2_init(optax.scale_by_adam(), strength=0.1), LAST),
        optax.chain(optax.scale_by_adam(), cbopt.clip_weights(LAST, kappa=2.0)),
        cbopt.chain(optax.scale_by_adam(), CBP, LAST),
        optax.chain(CBP, optax.zero_nans()),
        optax.chain(CBP, optax.masked(LAST, {path: not x for path, x in IN_GROUP.items()})),
        optax.chain(METHODS["shrink_and_perturb"](SGD, UNITS), optax.freeze(IN_GROUP)),
    ],
)
def test_a_sound_one_is_not(tx):
    chex.assert_trees_all_equal_shapes(traced(tx)[0], PARAMS)


@pytest.mark.parametrize("order", [1, -1])
def test_members_that_share_no_tensor_may_stand_in_either_order(order):
    params = {"a": PARAMS, "b": PARAMS}
    halve = cbopt.reset_layers(SGD, key=KEY, every=1, keep=0.5, fresh_scale=0.0)
    members = [optax.masked(halve, {"a": True, "b": False})]
    members.append(optax.masked(optax.sgd(0.25, momentum=0.9), {"a": False, "b": True}))
    tx = optax.chain(*members[::order])
    new, _ = stepper(tx)(params, tx.init(params), params)
    expected = {"a": optax.tree.scale(0.45, PARAMS), "b": optax.tree.scale(0.75, PARAMS)}
    chex.assert_trees_all_close(new, expected, rtol=1e-5)


def test_a_method_whose_jitted_update_has_been_traced_before_is_guarded_too():
    method = METHODS["shrink_and_perturb"](SGD, UNITS)
    jitted = optax.GradientTransformation(method.init, jax.jit(method.update))

    def stepped(tx):
        return stepper(tx).lower(PARAMS, tx.init(PARAMS), PARAMS)

    stepped(optax.chain(LAST, jitted))
    with pytest.raises(ValueError, match=r"multiplies by -0.001 the updates of shrink"):
        stepped(optax.chain(jitted, LAST))


def over_replicas(**options):
    tx = cbopt.redo(optax.sgd(0.0), UNITS, key=KEY, replace_every=1, **options)

    def step(h):
        return resets(cbopt.step(tx, PARAMS, tx.init(PARAMS), PARAMS, activations={"h0": h})[1])

    hidden = np.float32([[[1, 1, 1, 0, 0, 0]], [[0, 0, 1, 1, 1, 0]]])
    masks = jax.jit(jax.vmap(step, axis_name="data"))(hidden)["h0"]
    return [np.flatnonzero(mask).tolist() for mask in masks]


@pytest.mark.slow
def test_a_named_axis_holds_replicas_or_runs_and_is_not_guessed_at():
    assert over_replicas(axis_name="data") == [[5], [5]]
    assert over_replicas(axis_name=()) == [[3, 4, 5], [0, 1, 5]]
    assert over_replicas(utility="gradient") == [[], []]
    with pytest.raises(ValueError, match=r"axis_name=\('data',\).*axis_name=\(\)"):
        over_replicas()
    with pytest.raises(ValueError, match="axis_name has 'date'"):
        over_replicas(axis_name="date")


@pytest.mark.slow
@pytest.mark.parametrize("platform", few(["cuda", "tpu"]))
def test_a_guarded_pipeline_can_be_exported(platform):
    tx = cbopt.accumulate(optax.chain(optax.clip(1.0), METHODS["redo"](SGD, UNITS)), 2)
    leaves, structure = jax.tree.flatten(tx.init(PARAMS))

    def step(leaves, h):
        state = jax.tree.unflatten(structure, leaves)
        return jax.tree.leaves(tx.update(PARAMS, state, PARAMS, activations={"h0": h}))

    exported = jax.export.export(jax.jit(step), platforms=[platform])(leaves, jnp.ones((1, 6)))
    assert "callback" not in exported.mlir_module()
