"""Bad input fails early, with a message that names the thing and the remedy."""

import jax
import jax.numpy as jnp
import optax
import pytest

import cbopt
from cbopt import Axis, Units
from tests.plasticity.networks import KEY, eager, mlp

PARAMS, UNITS = mlp()
HIDDEN = dict.fromkeys(UNITS, jnp.ones((4, 8)))
SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replacement_rate": -1e-4}, r"replacement_rate must be in \[0, 1\]; got -0.0001"),
        ({"replacement_rate": float("nan")}, "replacement_rate must be"),
        ({"replacement_rate": lambda count: -1.0}, "replacement_rate must be"),
        ({"replacement_rate": {"h0": 0.1}}, "one entry for each group.*h1"),
        ({"replacement_rate": {"h0": 0.1, "h1": 2}}, r"replacement_rate\['h1'\] must be"),
        ({"maturity_steps": 0}, "maturity_steps must be positive"),
        ({"utility_decay": 1.0}, r"utility_decay must be in \[0, 1\)"),
        ({"utility": "contrib"}, "'contribution'.*got 'contrib'"),
        ({"utility": lambda h: h}, "names the signals.*magnitude"),
        ({"replace_every": 0}, "replace_every must be an integer of at least 1"),
        ({"sample_every": 1.5}, "sample_every must be an integer"),
        ({"max_replacements": 0}, "max_replacements must be"),
        ({"moments": "clear"}, "moments must be 'typical' or"),
        ({"key": 0}, r"jax.random.key\(0\)"),
        ({"key": jax.random.split(KEY)}, "inside the vmap"),
    ],
)
def test_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        eager(SGD, UNITS, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eager(optax.sgd, UNITS), "inner must be an optax transformation"),
        (lambda: eager(SGD, {}), "non-empty mapping"),
        (lambda: eager(SGD, {"h": Units([Axis("v0", 1)], [Axis("w1", 0)])}), "no leaf 'v0'.*w0"),
        (lambda: eager(SGD, {"h": Units([Axis("w0", 0)], [Axis("w1", 0)])}), "no multiple"),
        (lambda: eager(SGD, {"h": Units([Axis("w1", 0)], [Axis("w1", 0)])}), "tied weights"),
        (lambda: eager(SGD, UNITS, fresh={"w0": PARAMS["w0"]}), "fresh needs an array.*'b0'"),
        (lambda: eager(SGD, UNITS, utility=lambda mean: mean.sum()), "one value for each unit"),
        (lambda: optax.masked(eager(SGD, UNITS), {k: k != "w1" for k in PARAMS}), "masked"),
        (lambda: cbopt.plastic(SGD, UNITS), "needs a key"),
        (lambda: cbopt.redo(SGD, UNITS, key=KEY, threshold=1.0), "threshold must be"),
        (lambda: cbopt.l2_init(SGD, strength=-1), "strength must be"),
        (lambda: cbopt.l2_init(SGD, strength=1, mask={"w0": True}), "mask has no entry"),
        (lambda: cbopt.shrink_and_perturb(SGD, key=KEY, shrink=2, noise_std=0), "shrink must"),
        (lambda: cbopt.shrink_and_perturb(SGD, key=KEY, shrink=1, noise_std=-1), "noise_std"),
        (lambda: cbopt.selective_reinit(SGD, key=KEY), "exactly one of"),
        (lambda: cbopt.selective_reinit(SGD, key=KEY, fraction=2), "fraction must be"),
        (lambda: cbopt.selective_reinit(SGD, key=KEY, fraction=0, utility="w"), "'magnitude'"),
        (lambda: cbopt.clip_weights(SGD, kappa=0), "kappa must be positive"),
        (lambda: cbopt.clip_weights(SGD, kappa=1), "'b0' could be the bias of several.*fan_in"),
        (lambda: cbopt.clip_weights(SGD, kappa=1, fan_in={"c0": 5}), "fan_in names 'c0'"),
        (lambda: cbopt.clip_weights(SGD, kappa=1, mask=False), "no weight matrix"),
    ],
)
def test_by_init(build, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(build().init, PARAMS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activations": None}, "needs activations.*cbopt.observe"),
        ({"activations": {"h0": HIDDEN["h0"]}}, "one entry for each group"),
        ({"activations": HIDDEN | {"h9": HIDDEN["h0"]}}, "one entry for each group"),
        ({"activations": HIDDEN["h0"]}, "must be a mapping"),
        ({"activations": HIDDEN | {"h1": jnp.ones((8, 4))}}, r"'h1'.*8 units last.*\(8, 4\)"),
        ({"activations": HIDDEN | {"h1": (HIDDEN["h1"],)}}, "got a tuple"),
        ({"activations": HIDDEN | {"h1": cbopt.activation_stats(jnp.ones(3))}}, r"shape \(3,\)"),
        ({"params": None}, r"tx.update\(grads, state, params\)"),
        ({"state": SGD.init(PARAMS)}, "adopt_state"),
        ({"state": eager(SGD, {"h0": UNITS["h0"]}).init(PARAMS)}, "The state is for the units"),
        ({"state": eager(SGD, UNITS, utility="weight").init(PARAMS)}, "utility"),
        ({"state": eager(SGD, UNITS, fresh=PARAMS).init(PARAMS)}, "fresh"),
    ],
)
def test_at_trace_time(changes, message):
    tx = eager(SGD, UNITS)
    arguments = {
        "updates": PARAMS,
        "state": tx.init(PARAMS),
        "params": PARAMS,
        "activations": HIDDEN,
    }
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(tx.update, **arguments | changes)


def test_report_of_a_plain_optimizer():
    with pytest.raises(ValueError, match="holds no state of plastic, continual_backprop"):
        cbopt.report(SGD.init(PARAMS))


@pytest.mark.parametrize("tx", [cbopt.adam(0.1), cbopt.plastic(optax.adam(0.1), key=KEY)])
def test_a_model_that_has_grown_is_sent_to_adopt_state(tx):
    state, grown = tx.init({"head": jnp.ones((3, 2))}), {"head": jnp.ones((3, 4))}
    with pytest.raises(ValueError, match=r"'head'.*adopt_state"):
        cbopt.step(tx, grown, state, grown)
