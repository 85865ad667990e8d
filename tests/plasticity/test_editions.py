"""Where find_units now finds more groups, programs and states of the first release go on."""

import dataclasses

import chex
import jax.numpy as jnp
import optax

import cbopt
from tests import contract
from tests.plasticity.networks import eager, mlp, stepper, train

PARAMS, BOTH = mlp()
OLD = {"h0": BOTH["h0"]}
NEW = OLD | {"h1": dataclasses.replace(BOTH["h1"], edition=2)}
ADAM = cbopt.adam(0.01)


def test_activations_and_rates_that_name_only_the_old_groups_spare_the_new():
    hidden, ends = {"h0": jnp.ones((1, 8))}, []
    for units, options in ((OLD, {}), (NEW, {}), (NEW, {"replacement_rate": {"h0": 0.25}})):
        tx = eager(ADAM, units, **{"replacement_rate": 0.25, "fresh": PARAMS} | options)
        step = lambda *args, tx=tx: stepper(tx)(*args, activations=hidden)  # noqa: E731
        ends.append(contract.train(step, PARAMS, tx.init(PARAMS))[0])
    chex.assert_trees_all_close(*ends, atol=1e-7)
    assert not ends[0]["w1"].all()


def test_the_manuals_migration_keeps_the_old_records_and_starts_the_new():
    def build(units):
        return eager(ADAM, units, utility="gradient")

    params, saved, _ = train(build(OLD), PARAMS, 6)
    old, new = contract.round_trip(saved), build(NEW).init(params)
    state = old._replace(groups=new.groups | old.groups, fresh=new.fresh | old.fresh)
    chex.assert_trees_all_equal_structs(state, new)
    _, state, masks = train(build(NEW), params, 6, state)
    assert masks["h1"].any() and optax.tree.get(state.inner_state, "count") == 12
    assert state.groups["h0"].replacements == saved.groups["h0"].replacements + masks["h0"].sum()
    # Without the migration it goes on as it was.
    chex.assert_trees_all_equal(
        train(build(NEW), params, 6, old), train(build(OLD), params, 6, old)
    )
