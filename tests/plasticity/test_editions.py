"""Where find_units now finds more groups, programs and states of the first release go on."""

import dataclasses
from pathlib import Path

import chex
import jax.numpy as jnp
import pytest
from flax import serialization

import cbopt
from tests import contract
from tests.checkpoints import recurrent
from tests.plasticity.networks import eager, mlp

PARAMS, BOTH = mlp()
OLD = {"h0": BOTH["h0"]}
NEW = OLD | {"h1": dataclasses.replace(BOTH["h1"], edition=2)}
FILE = Path(recurrent.__file__).parent / "files_1/recurrent.msgpack"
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


def test_a_state_of_the_first_release_restores_and_gains_the_new_groups():
    """The file was written by that release, which found no units in the recurrent layer."""
    units, data = cbopt.find_units(recurrent.loss, recurrent.PARAMS), FILE.read_bytes()
    assert (list(units.only(edition=1)), list(units)) == (["a"], ["a", "b"])
    old_tx, tx = recurrent.method(units.only(edition=1)), recurrent.method(units)
    params, old = serialization.from_bytes((recurrent.PARAMS, old_tx.init(recurrent.PARAMS)), data)
    new = tx.init(params)
    state = old._replace(groups=new.groups | old.groups, fresh=new.fresh | old.fresh)
    chex.assert_trees_all_equal_structs(state, new)
    report = cbopt.report(recurrent.train(tx, params, state)[1])
    assert report["a"].replacements > old.groups["a"].replacements > 0 < report["b"].replacements
    # Without the migration it goes on as it was.
    chex.assert_trees_all_equal(*(recurrent.train(each, params, old) for each in (tx, old_tx)))
