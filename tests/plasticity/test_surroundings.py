"""What surrounds a method either leaves it right, or is refused while the step is traced."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.adoption.packing import unpacked
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import KEY, ROUTES, eager, mlp, resets, stepper

PARAMS, UNITS = mlp((4, 6, 3))
SGD = optax.sgd(0.1)
CBP = eager(SGD, UNITS, utility="gradient")
LAST = optax.scale_by_learning_rate(1e-3)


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
    ],
)
def test_a_sound_one_is_not(tx):
    chex.assert_trees_all_equal_shapes(traced(tx)[0], PARAMS)


def test_the_remedy_revives_a_dead_unit():
    tx = cbopt.chain(cbopt.redo(optax.scale_by_adam(), UNITS, key=KEY, replace_every=1), LAST)
    params, h = PARAMS | {"b0": PARAMS["b0"].at[2].set(-9)}, jnp.ones((1, 6)).at[0, 2].set(0)
    new, _ = stepper(tx, "update")(params, tx.init(PARAMS), PARAMS, activations={"h0": h})
    assert new["b0"][2] == pytest.approx(0.1, abs=1e-5) and not new["w1"][2].any()


REDO = cbopt.redo(optax.sgd(0.0), UNITS, key=KEY, replace_every=1)


@pytest.mark.parametrize(
    ("method", "wrapper", "route"),
    [
        *((REDO, lambda tx: tx, route) for route in ROUTES),
        (REDO, lambda tx: optax.apply_if_finite(optax.chain(optax.clip(9.0), tx), 1), "update"),
        (
            eager(cbopt.snr(optax.sgd(0.0), UNITS, key=KEY), UNITS, replacement_rate=0.2),
            lambda tx: tx,
            "step",
        ),
    ],
)
def test_micro_batches_count_as_one_batch(method, wrapper, route):
    """Each of five units fires in one micro-batch alone, and the sixth in none."""
    batches = np.float32([np.eye(5, 6), np.eye(5, 6)[::-1] * [1, 0, 2, 1, 1, 1]])
    tx = optax.MultiSteps(wrapper(method), 5)
    whole, split = (PARAMS, method.init(PARAMS)), (PARAMS, tx.init(PARAMS))
    step, micro_step = stepper(method, route), stepper(tx, route)
    for batch in batches:
        whole = step(*whole, PARAMS, activations={"h0": batch})
        for row in batch:
            split = micro_step(*split, PARAMS, activations={"h0": row[None]})
        chex.assert_trees_all_close(*((p, cbopt.report(s)) for p, s in (split, whole)), atol=1e-6)
    assert cbopt.report(split[1])["h0"].replacements > 0


def test_micro_batches_that_cannot_be_summed_are_refused():
    given, tx = {"activations": {"h0": jnp.ones((1, 6))}}, optax.MultiSteps(REDO, 2)
    earlier = tx.init(PARAMS)._replace(inner_opt_state=REDO.init(PARAMS))
    with pytest.raises(ValueError, match="adopt_state"):
        jax.eval_shape(tx.update, PARAMS, earlier, PARAMS, **given)
    released = earlier._replace(inner_opt_state=earlier.inner_opt_state._replace(receipt=None))
    for saved in (earlier, jax.tree.leaves(unpacked(released))):  # the second as 0.2 saved it
        chex.assert_trees_all_equal(cbopt.adopt_state(tx, PARAMS, saved), tx.init(PARAMS))
    hidden = optax.MultiSteps(REDO._replace(update=jax.jit(REDO.update)), 2)
    with pytest.raises(ValueError, match="last micro-batch alone"):
        jax.eval_shape(hidden.update, PARAMS, hidden.init(PARAMS), PARAMS, **given)


def over_replicas(**options):
    tx = cbopt.redo(optax.sgd(0.0), UNITS, key=KEY, replace_every=1, **options)

    def step(h):
        return resets(cbopt.step(tx, PARAMS, tx.init(PARAMS), PARAMS, activations={"h0": h})[1])

    hidden = np.float32([[[1, 1, 1, 0, 0, 0]], [[0, 0, 1, 1, 1, 0]]])
    masks = jax.jit(jax.vmap(step, axis_name="data"))(hidden)["h0"]
    return [np.flatnonzero(mask).tolist() for mask in masks]


def test_a_named_axis_holds_replicas_or_runs_and_is_not_guessed_at():
    assert over_replicas(axis_name="data") == [[5], [5]]
    assert over_replicas(axis_name=()) == [[3, 4, 5], [0, 1, 5]]
    assert over_replicas(utility="gradient") == [[], []]
    with pytest.raises(ValueError, match=r"axis_name=\('data',\).*axis_name=\(\)"):
        over_replicas()
    with pytest.raises(ValueError, match="axis_name has 'date'"):
        over_replicas(axis_name="date")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_guarded_pipeline_can_be_exported(platform):
    tx = optax.MultiSteps(optax.chain(optax.clip(1.0), REDO), 2)
    leaves, structure = jax.tree.flatten(tx.init(PARAMS))

    def step(leaves, h):
        state = jax.tree.unflatten(structure, leaves)
        return jax.tree.leaves(tx.update(PARAMS, state, PARAMS, activations={"h0": h}))

    exported = jax.export.export(jax.jit(step), platforms=[platform])(leaves, jnp.ones((1, 6)))
    assert "callback" not in exported.mlir_module()
