"""The packed state of the methods that replace units: its size, its fingerprint and its way in."""

import pickle

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from cbopt.plasticity.replacement import layout
from tests.adoption.states import ADAM, FORMS, through_orbax, used
from tests.plasticity.networks import KEY, eager, mlp

PARAMS, UNITS = mlp((4, 6, 5, 6, 3))
TX = eager(ADAM, UNITS)


@pytest.mark.parametrize("method", [cbopt.continual_backprop, cbopt.redo, cbopt.snr, cbopt.plastic])
def test_depth_adds_no_array(method):
    def count(layers):
        params, units = mlp((4, *[6, 5] * layers, 3))
        state = jax.eval_shape(method(ADAM, units, key=KEY).init, params)
        return len(jax.tree.leaves(state._replace(inner_state=None)))

    assert count(1) == count(4)


def test_every_way_of_saving_gives_the_whole_state(tmp_path):
    saved = used(TX.init(PARAMS))
    ways = through_orbax(saved, tmp_path), pickle.loads(pickle.dumps(saved))
    for form in (*ways, *(form(saved) for form in FORMS.values())):
        chex.assert_trees_all_equal(cbopt.adopt_state(TX, PARAMS, form), saved)


def test_leaves_are_adopted_under_jit_too():
    saved = used(TX.init(PARAMS))
    adopt = jax.jit(lambda leaves: cbopt.adopt_state(TX, PARAMS, leaves))
    chex.assert_trees_all_equal(adopt(jax.tree.leaves(saved)), saved)


@pytest.mark.parametrize("way", ["orbax", "flax", "nnx"])
def test_records_find_their_groups_in_another_layout(way, tmp_path):
    saved = used(eager(ADAM, {name: UNITS[name] for name in ("h1", "h2")}).init(PARAMS))
    if way == "nnx":  # It keeps arrays alone, so the layout is read from its bytes.
        boxed = nnx.state(jax.tree.map(nnx.Variable, saved))
        form = through_orbax(boxed, tmp_path)
    else:
        form = through_orbax(saved, tmp_path) if way == "orbax" else FORMS[way](saved)
    state = cbopt.adopt_state(TX, PARAMS, form)
    chex.assert_trees_all_equal(state.groups, TX.init(PARAMS).groups | saved.groups)
    for key, source in saved.sources().items():
        chex.assert_trees_all_equal(state.sources()[key].read(), source.read())


def test_equal_totals_do_not_restore_into_other_groups():
    first, last = (eager(ADAM, {name: UNITS[name]}) for name in ("h0", "h2"))
    saved, target = first.init(PARAMS), last.init(PARAMS)
    assert [*map(jnp.shape, jax.tree.leaves(saved))] == [*map(jnp.shape, jax.tree.leaves(target))]
    with pytest.raises(ValueError, match="format2_"):
        flax.serialization.from_state_dict(target, flax.serialization.to_state_dict(saved))
    with pytest.raises(ValueError, match=r"groups/h0/age.*would be lost"):
        cbopt.adopt_state(last, PARAMS, jax.tree.leaves(saved))
    with pytest.raises(ValueError, match=r"state is for the units .*h0.*adopt_state"):
        last.update(PARAMS, saved, PARAMS)


def test_a_later_format_and_a_damaged_layout_are_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(layout, "FORMAT", 3)
        saved = TX.init(PARAMS)
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        cbopt.adopt_state(TX, PARAMS, saved)
    leaves = [x // 2 if x.dtype == np.uint8 else x for x in jax.tree.leaves(TX.init(PARAMS))]
    with pytest.raises(ValueError, match="damaged"):
        cbopt.adopt_state(TX, PARAMS, leaves)


def test_a_stack_of_runs_is_reported_by_group():
    state = eager(optax.sgd(0.1), UNITS).init(PARAMS)
    runs = [used(state, seed)._replace(receipt=state.receipt) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *runs)
    expected = jax.tree.map(lambda *x: np.stack(x), *map(cbopt.report, runs))
    chex.assert_trees_all_equal(cbopt.report(stacked), expected)
