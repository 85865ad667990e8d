"""Checkpoints of every release open whole, and training goes on from them as it did then."""

import functools
from pathlib import Path

import chex
import orbax.checkpoint as ocp
import pytest

from tests.checkpoints.runs import PARAMS, RUNS, stepper

FOLDERS = sorted(Path(__file__).resolve().parent.glob("format_*"))


@functools.cache
def restored(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        target = {
            name: {"params": PARAMS, "state": RUNS[name].init(PARAMS), "next_params": PARAMS}
            for name in checkpointer.metadata(folder).item_metadata.tree
        }
        return checkpointer.restore(folder, target)


@pytest.mark.parametrize("name", RUNS)
def test_training_goes_on(name):
    saved = [restored(folder)[name] for folder in FOLDERS if name in restored(folder)]
    assert saved, "every type of state needs a saved checkpoint"
    for run in saved:
        params, _ = stepper(RUNS[name])(run["params"], run["state"])
        chex.assert_trees_all_close(params, run["next_params"], atol=1e-5)
