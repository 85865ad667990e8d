"""Checkpoints of every release open whole, and training goes on from them as it did then."""

import functools
import pickle
from pathlib import Path

import chex
import equinox as eqx
import flax.serialization
import orbax.checkpoint as ocp
import pytest

from tests.checkpoints.runs import PARAMS, RUNS, params_of, stepper

HERE = Path(__file__).resolve().parent
FOLDERS = sorted(HERE.glob("format_*"))


@functools.cache
def restored(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        names = checkpointer.metadata(folder).item_metadata.tree
        target = {
            name: {"params": params, "state": RUNS[name].init(params), "next_params": params}
            for name, params in zip(names, map(params_of, names), strict=True)
        }
        return checkpointer.restore(folder, target)


@pytest.mark.parametrize("name", RUNS)
def test_training_goes_on(name):
    saved = [restored(folder)[name] for folder in FOLDERS if name in restored(folder)]
    assert saved, "every type of state needs a saved checkpoint"
    for run in saved:
        params, _ = stepper(RUNS[name])(run["params"], run["state"])
        chex.assert_trees_all_close(params, run["next_params"], atol=1e-5)


def test_the_other_ways_of_saving_give_the_same_states():
    """`files_1` holds the states of `format_1`, as that release wrote them with each library."""
    expected = {name: run["state"] for name, run in restored(FOLDERS[0]).items()}
    target, files = {name: RUNS[name].init(PARAMS) for name in expected}, HERE / "files_1"
    for states in (
        pickle.loads((files / "states.pickle").read_bytes()),
        flax.serialization.from_bytes(target, (files / "states.msgpack").read_bytes()),
        eqx.tree_deserialise_leaves(files / "states.eqx", target),
    ):
        chex.assert_trees_all_equal_structs(states, target)
        chex.assert_trees_all_equal(states, expected)
