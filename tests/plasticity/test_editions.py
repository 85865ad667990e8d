"""Where find_units now finds more groups, programs and states of the first release go on."""

import dataclasses

import chex
import jax.numpy as jnp
import pytest

import cbopt
from tests import contract
from tests.plasticity.networks import eager, mlp

PARAMS, BOTH = mlp()
OLD = {"h0": BOTH["h0"]}
NEW = OLD | {"h1": dataclasses.replace(BOTH["h1"], edition=2)}
ADAM = cbopt.adam(0.01)


@pytest.mark.slow
def test_activations_and_rates_that_name_only_the_old_groups_spare_the_new():
    hidden, ends = {"h0": jnp.ones((1, 8))}, []
    for units, options in ((OLD, {}), (NEW, {}), (NEW, {"replacement_rate": {"h0": 0.25}})):
        tx = eager(ADAM, units, **{"replacement_rate": 0.25, "fresh": PARAMS} | options)
        step = contract.stepper(tx, {"activations": hidden})
        ends.append(contract.train(step, PARAMS, tx.init(PARAMS))[0])
    chex.assert_trees_all_close(*ends, atol=1e-7)
    assert not ends[0]["w1"].all()
