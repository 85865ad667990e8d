"""Each refusal is met, and then its remedy is followed until the method's edit has arrived."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from optax import contrib

import cbopt
import cbopt.linen
from cbopt import Axis, Units
from tests.marks import chosen
from tests.plasticity.networks import KEY, loss, mlp

PARAMS, UNITS = mlp((4, 6, 3))
DEAD = np.arange(6) == 2
HIDDEN = {"h0": jnp.ones((2, 6)) * ~DEAD}
GRADS = optax.tree.ones_like(PARAMS) | {"w0": jnp.ones((4, 6)) * ~DEAD}
SGD, HALF, MOMENTUM = optax.sgd(0.1), optax.scale(0.5), optax.trace(0.9)
WITH_OUTPUT = UNITS | {"out": Units([Axis("w1", 1)], [Axis("b1", 0)])}
NO_BIAS = optax.chain(SGD, optax.freeze({path: path == "b1" for path in PARAMS}))


def redo(inner=SGD, units=UNITS, **options):
    return cbopt.redo(inner, units, key=KEY, replace_every=1, **options)


def stepped(tx, state=None, given=PARAMS, activations=HIDDEN):
    def step(state):
        updates, _ = tx.update(GRADS, state, given, activations=activations)
        return optax.apply_updates(PARAMS, updates)

    return jax.jit(step)(tx.init(PARAMS) if state is None else state)


def adopted(tx, saved, **options):
    """A step that is refused for its state, and the same after `adopt_state`."""

    def after():
        return stepped(tx, cbopt.adopt_state(tx, PARAMS, saved.init(PARAMS), **options))

    return lambda: stepped(tx, saved.init(PARAMS)), "adopt_state", after


def trained(kind, tx, **extra):
    state = kind.create(apply_fn=None, params=PARAMS, tx=tx)
    return jax.jit(lambda x: x.apply_gradients(grads=GRADS, **extra))(state).params


def looked_ahead():
    tx, both = optax.lookahead(redo(utility="gradient"), 2, 0.5), optax.LookaheadParams
    return jax.eval_shape(lambda x: tx.update(GRADS, tx.init(x), x), both.init_synced(PARAMS))


def averaged():
    tx = cbopt.average(redo(utility="gradient"))
    params, state = jax.jit(lambda: cbopt.step(tx, PARAMS, tx.init(PARAMS), GRADS))()
    return cbopt.evaluation_params(state, params)


def keeping(state_type, init):
    """SGD with one more field in its state, which changes sign with the gradient's size."""

    def update(grads, state, params=None):
        kept = jax.tree.map(lambda x: x + jnp.cos(grads["w1"].sum() + x), state.kept)
        return optax.tree.scale(-0.1, grads), state_type(kept)

    return optax.GradientTransformation(lambda params: state_type(init(params)), update)


def unknown(init, role=None, method=redo):
    class State(NamedTuple):
        kept: Any

    if role:
        cbopt.extend.register_state(State, kept=role)
    return method(keeping(State, init))


def table(params):
    return jnp.zeros((7, 7))


def doubled(params):
    return optax.tree.scale(2.0, params)


def clipped(inner):
    return redo(cbopt.clip_weights(inner, kappa=9.0, fan_in={"b0": 4, "b1": 6}))


def by_indices(chosen):
    return cbopt.reset_units(SGD, PARAMS, SGD.init(PARAMS), UNITS, {"h0": chosen}, key=KEY)[0]


def of_runs(key):
    both = jax.tree.map(lambda x: jnp.stack([x, x]), PARAMS)
    tx = cbopt.redo(SGD, UNITS, key=key, replace_every=1)
    return jax.tree.map(lambda x: x[1], jax.vmap(lambda x: stepped(tx, tx.init(x)))(both))


FINITE = optax.apply_if_finite
ROWS = {"h0": HIDDEN["h0"].T}
CLIP = {"kappa": 9.0, "fan_in": {"b0": 4, "b1": 6}}
# What is refused, what the error says, and each way to follow it. A transformation is stepped.
REMEDIES = {
    "lookahead": (looked_ahead, r"Leave it out.*cbopt.average\(redo", averaged),
    "lookahead inside": (redo(optax.lookahead(SGD, 2, 0.5)), "another inner optimizer", redo()),
    "mechanize": (
        contrib.mechanize(redo(utility="gradient")),
        r"redo\(mechanize",
        redo(contrib.mechanize(SGD)),
    ),
    "schedule_free": (
        optax.with_extra_args_support(contrib.schedule_free(redo(utility="gradient"), 0.1)),
        r"redo\(schedule_free",
        redo(contrib.schedule_free(SGD, 0.1)),
    ),
    "what follows": (
        optax.chain(redo(), HALF),
        "inner optimizer. Or use cbopt.chain",
        redo(optax.chain(SGD, HALF)),
        cbopt.chain(redo(), HALF),
    ),
    "what follows a wrapper": (
        optax.chain(FINITE(redo(), 1), HALF),
        "apply_if_finite around the whole",
        FINITE(cbopt.chain(redo(), HALF), 1),
    ),
    "what precedes": (
        optax.chain(MOMENTUM, redo()),
        "inner optimizer. Or use cbopt.chain",
        redo(optax.chain(MOMENTUM, SGD)),
        cbopt.chain(MOMENTUM, redo()),
    ),
    "two writers": (
        lambda: cbopt.chain(redo(), cbopt.clip_weights(optax.identity(), **CLIP)),
        r"cbopt.clip_weights\(cbopt.redo",
        cbopt.clip_weights(redo(), **CLIP),
    ),
    "hidden from a chain": (
        cbopt.chain(FINITE(redo(), 1), HALF),
        "to the outside, or inside the method",
        FINITE(cbopt.chain(redo(), HALF), 1),
        cbopt.chain(redo(FINITE(SGD, 1)), HALF),
    ),
    "hidden from an anchor": (
        cbopt.l2_init(optax.chain(HALF, redo()), strength=0.1),
        "cbopt.chain for optax.chain.*around both; or swap",
        cbopt.l2_init(cbopt.chain(HALF, redo()), strength=0.1),
        optax.chain(HALF, cbopt.l2_init(redo(), strength=0.1)),
        redo(optax.chain(HALF, cbopt.l2_init(SGD, strength=0.1))),
    ),
    "no params": (
        lambda: stepped(redo(), given=None),
        "cbopt.keep_params",
        lambda: stepped(cbopt.keep_params(redo()), given=None),
    ),
    "no activations": (
        lambda: trained(TrainState, redo()),
        "cbopt.linen.TrainState.*utility='gradient'",
        lambda: trained(cbopt.linen.TrainState, redo(), activations=HIDDEN),
        lambda: trained(TrainState, redo(utility="gradient")),
    ),
    "micro-batches": (
        optax.chain(optax.MultiSteps(redo(), 1)),
        "cbopt.accumulate",
        optax.chain(cbopt.accumulate(redo(), 1)),
    ),
    "units first": (
        lambda: stepped(redo(), activations=ROWS),
        r"activation_stats\(h, axis=",
        lambda: stepped(redo(), activations={"h0": cbopt.activation_stats(ROWS["h0"], axis=0)}),
    ),
    "frozen": (
        redo(NO_BIAS, WITH_OUTPUT, utility="gradient"),
        r"units.without\('out'\)",
        redo(NO_BIAS, UNITS, utility="gradient"),
    ),
    "state that fits no entries": (
        lambda: stepped(unknown(table)),
        "moments='keep'.*register_state",
        lambda: stepped(unknown(table, method=lambda x: redo(x, moments="keep"))),
        lambda: stepped(unknown(table, "shared")),
    ),
    "state that is no moment": (
        lambda: stepped(unknown(optax.tree.zeros_like)),
        "register_state, or pass moments='keep'",
        lambda: stepped(unknown(optax.tree.zeros_like, method=lambda x: redo(x, moments="keep"))),
        lambda: stepped(unknown(optax.tree.zeros_like, "initial")),
    ),
    "state from the weights": (
        lambda: stepped(unknown(doubled, method=clipped)),
        "'weights' if.*'anchor'",
        lambda: stepped(unknown(doubled, "weights", clipped)),
        lambda: stepped(unknown(doubled, "anchor", clipped)),
    ),
    "an optimizer's state": adopted(redo(optax.adam(0.1)), optax.adam(0.1)),
    "another utility": adopted(redo(), redo(utility="gradient")),
    "other fresh weights": adopted(redo(), redo(fresh=PARAMS)),
    "fewer units": adopted(redo(units=WITH_OUTPUT, utility="gradient"), redo(utility="gradient")),
    "snr's state": adopted(redo(cbopt.snr(SGD, UNITS, key=KEY)), redo(redo())),
    "no peaks": adopted(
        *(redo(cbopt.selective_reinit(SGD, key=KEY, fraction=0.1, robust=x)) for x in (True, False))
    ),
    "no sums": adopted(cbopt.accumulate(redo(), 1), optax.MultiSteps(redo(), 1)),
    "indices": (
        lambda: by_indices(jnp.array([2])),
        r"jnp.zeros\(\(6,\), bool\).at\[indices\].set\(True\)",
        lambda: by_indices(jnp.zeros((6,), bool).at[jnp.array([2])].set(True)),
    ),
    "many keys": (lambda: of_runs(jax.random.split(KEY)), "One will do", lambda: of_runs(KEY)),
}


def result(way):
    return stepped(way) if hasattr(way, "update") else way()


@pytest.mark.parametrize("name", chosen(REMEDIES, "lookahead", "what follows a wrapper"))
def test_the_remedy_replaces_the_dead_unit_and_no_other(name):
    refused, message, *remedies = REMEDIES[name]
    with pytest.raises(ValueError, match=message):
        result(refused)
    for remedy in remedies:
        np.testing.assert_array_equal(~result(remedy)["w1"].any(1), DEAD)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("remedy", "bound"), [({"fan_in": {"b0": 100}}, 0.1), ({"mask": {"b0": False}}, 1.0)]
)
def test_a_bias_that_fits_two_weights(remedy, bound):
    params = {"w0": jnp.ones((4, 6)), "w1": jnp.ones((9, 6)), "b0": jnp.ones(6)}
    with pytest.raises(ValueError, match=r"fan_in=.*or leave it out with mask"):
        cbopt.clip_weights(optax.sgd(0.0), kappa=1.0).init(params)
    options = {"mask": dict.fromkeys(params, True) | remedy["mask"]} if "mask" in remedy else remedy
    tx = cbopt.clip_weights(optax.sgd(0.0), kappa=1.0, **options)
    new, _ = cbopt.step(tx, params, tx.init(params), params)
    chex.assert_trees_all_close([x.max() for x in jax.tree.leaves(new)], [bound, 1 / 2, 1 / 3])


def pull_to_start():
    return optax.stateless(lambda g, p: optax.tree.add_scale(g, 1e-3, optax.tree.sub(p, PARAMS)))


def cbp(inner, **options):
    return cbopt.continual_backprop(inner, UNITS, key=KEY, **options)


ADAM, RATE = optax.scale_by_adam(), optax.scale(-1e-3)
CHECKED = {
    "not intact": (optax.chain(cbp(ADAM), RATE), "Use cbopt.chain", cbopt.chain(cbp(ADAM), RATE)),
    "overshoots": (
        optax.chain(ADAM, cbp(RATE)),
        "member of cbopt.chain",
        cbopt.chain(ADAM, cbp(RATE)),
    ),
    "pulled back": (
        optax.chain(pull_to_start(), cbp(optax.chain(ADAM, RATE))),
        "l2_init",
        cbopt.l2_init(cbp(optax.chain(ADAM, RATE)), strength=1e-3),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CHECKED)
def test_check_passes_what_it_advises(name):
    refused, message, remedy = CHECKED[name]
    x = jnp.asarray(np.random.default_rng(0).normal(size=(16, 4)), jnp.float32)
    with pytest.raises(ValueError, match=message):
        cbopt.check(refused, UNITS, loss, PARAMS, x)
    assert cbopt.check(remedy, UNITS, loss, PARAMS, x) is None
