"""Checkpoints of every release open whole, and training goes on from them as it did then.

`files_1` holds the states of `format_1` as 0.1 wrote them with each library, and `files_2` those
of the other `format_1` folders as 0.2 did. `files_3` and `files_4` are of `format_2`, from 0.3.
The others are of states that are new since then.
"""

import contextlib
import functools
import io
from pathlib import Path

import chex
import equinox as eqx
import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import cbopt
from cbopt._core.paths import leaves_by_path
from cbopt.adoption.packing import unpacked
from cbopt.adoption.releases import LAYOUTS
from tests.checkpoints import recurrent
from tests.checkpoints.runs import ADAM, RUNS, UNITS, params_of, stepper
from tests.marks import chosen
from tests.plasticity.methods import METHODS

HERE = Path(__file__).resolve().parent
FILES = sorted(HERE.glob("files_*"))
# All that the manual says is left out. The last is no state of the run, but `params` once more.
AVERAGES = {"spread", "trend", "echo", "level", "stalled", "owed"}
SIGNALS = {"mass", "gradient", "outgoing", "utility"}
RETIRED = {"rewind": AVERAGES, "plastic": AVERAGES | SIGNALS, "keep_params": {"kernel", "bias"}}
RETIRED["plastic_2"] = SIGNALS | {"outgoing_gradient", "step", "silence", "due"}
RETIRED["plastic_2"] |= {"since_pull", "since_collapse", "echo", "owed", "samples", "misses"}
RETIRED["multi_steps"] = {f"pending_{name}" for name in cbopt.ActivationStats._fields}


@functools.cache
def by_orbax():
    with ocp.StandardCheckpointer() as checkpointer:
        folders = [checkpointer.restore(folder) for folder in sorted(HERE.glob("format_*"))]
    return {name: run for runs in folders for name, run in runs.items()}


@functools.cache
def by_others():
    """By name, the state as pickle, flax and Equinox give it."""
    found = {}
    for files in FILES:
        pickled = cbopt.load_pickle(io.BytesIO((files / "states.pickle").read_bytes()))
        packed = flax.serialization.msgpack_restore((files / "states.msgpack").read_bytes())
        with (files / "states.eqx").open("rb") as file:
            for name in sorted(pickled):
                leaves = [np.load(file) for _ in jax.tree.leaves(pickled[name])]
                found[name] = pickled[name], packed[name], leaves
    return found


@pytest.mark.parametrize(
    "name", chosen(RUNS, "adamw", "int8", "continual_backprop", rest=pytest.mark.slow)
)
def test_training_goes_on(name):
    run = by_orbax()[name]  # Every type of state needs a saved checkpoint.
    state = cbopt.adopt_state(RUNS[name], run["params"], run["state"])
    params, _ = stepper(RUNS[name])(run["params"], state)
    chex.assert_trees_all_close(params, run["next_params"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        *RUNS.items(),
        *((n, METHODS[n](ADAM, UNITS)) for n in ("continual_backprop", "selective_reinit")),
    ],
)
def test_every_way_of_saving_gives_the_whole_state_or_fails(name, tx):
    run, (pickled, packed, leaves) = by_orbax()[name], by_others()[name]
    target, reports = tx.init(params_of(name)), []
    state = cbopt.adopt_state(tx, run["params"], run["state"], report=reports.append)
    dropped = {path.rpartition("/")[2] for path in reports[0].dropped}
    assert dropped == RETIRED.get(name, set())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, target)
    saved = leaves_by_path(run["state"])
    found = leaves_by_path(state) | leaves_by_path(unpacked(state))
    gone = {name for x in LAYOUTS for name in x.fields if name not in x.state_type._fields}
    assert all((gone | dropped) & set(path.split("/")) for path in saved.keys() - found.keys())
    saved = {path: x for path, x in saved.items() if path.rpartition("/")[2] not in dropped}
    chex.assert_trees_all_equal(*({p: x[p] for p in saved if p in found} for x in (found, saved)))
    others = [cbopt.adopt_state(tx, run["params"], x) for x in (pickled, packed, leaves)]

    # Straight into the new target, it must fail unless it fills every field as it should.
    with contextlib.suppress(ValueError):
        others.append(flax.serialization.from_state_dict(target, packed))
    with contextlib.suppress(RuntimeError, EOFError):
        eqx.tree_serialise_leaves(file := io.BytesIO(), pickled)
        others.append(eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), target))
    for other in others:
        chex.assert_trees_all_equal(other, state)


def test_a_run_under_multi_steps_goes_on_under_accumulate():
    run, tx = by_orbax()["multi_steps"], cbopt.accumulate(RUNS["multi_steps"].inner_opt, 2)
    before, after = (
        cbopt.adopt_state(x, run["params"], run["state"]) for x in (RUNS["multi_steps"], tx)
    )
    chex.assert_trees_all_equal(after.inner_state, before)


def test_plastics_findings_go_on_from_their_earlier_places():
    run = by_orbax()["plastic_2"]
    old = run["state"]["inner_state"]
    actions = old["actions"] | {"total_pull": np.float32([7, 2]), "swing": np.float32(1.5)}
    evidence = old["evidence"] | {"spread": np.float32([0.5, 9]), "log_size": np.log(np.float32(6))}
    saved = run["state"] | {"inner_state": old | {"actions": actions, "evidence": evidence}}
    new = cbopt.adopt_state(RUNS["plastic"], run["params"], saved).inner_state
    assert new.total_pull.tolist() == [7, 2] and new.slope.readings == evidence["readings"]
    assert (new.slope.usual, new.slope.swing) == pytest.approx((3, 1.5))


def test_a_state_whose_layout_has_not_changed_needs_no_adoption():
    folder = HERE / "format_1_int8"
    run = {"params": params_of("int8"), "state": RUNS["int8"].init(params_of("int8"))}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder, {"int8": run | {"next_params": run["params"]}})
    chex.assert_trees_all_equal(restored["int8"]["state"], by_others()["int8"][0])


def test_the_old_default_utility_goes_on_as_the_new_one():
    run, tx = by_orbax()["continual_backprop"], METHODS["continual_backprop"](ADAM, UNITS)
    state = cbopt.adopt_state(tx, run["params"], run["state"])
    (signals,) = (group.signals for group in state.groups.values())
    np.testing.assert_array_equal(signals["deviation"], signals["magnitude"])
    chex.assert_trees_all_close(stepper(tx)(run["params"], state)[0], run["next_params"], atol=1e-5)


@pytest.mark.slow
def test_a_state_of_the_first_release_gains_the_groups_that_it_did_not_find():
    units = cbopt.find_units(recurrent.loss, recurrent.PARAMS)
    saved = flax.serialization.msgpack_restore((FILES[0] / "recurrent.msgpack").read_bytes())
    params, old, tx = saved["0"], saved["1"], recurrent.method(units)
    assert (list(old["groups"]), list(units)) == (["a"], ["a", "b"])
    state = cbopt.adopt_state(tx, params, old)
    chex.assert_trees_all_equal(state.groups["a"]._asdict(), old["groups"]["a"])
    report = cbopt.report(recurrent.train(tx, params, state)[1])
    assert report["a"].replacements > state.groups["a"].replacements > 0 < report["b"].replacements
