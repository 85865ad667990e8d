"""One method's run on a long problem, kept in a file with some of its weights along the way."""

from typing import NamedTuple

import jax
import numpy as np
from tqdm import trange

from cbopt.demo import methods
from cbopt.suite.training import by_measure


class Run(NamedTuple):
    """`measures` are seeds × tasks. `params` has all seeds' weights after each of the `stops`."""

    measures: dict
    params: dict


def stops(loaded):
    tasks = loaded.settings["tasks"]
    return max(1, tasks // 10), tasks // 2, tasks


def trainer(loaded, label, seeds):
    inner = (loaded.settings[name] for name in ("optimizer", "learning_rate", "weight_decay"))
    return methods.parse(label, *inner).trainer(loaded.problem, seeds)


def run(loaded, label, seeds, out):
    """`label` names a method as for `cbopt demo`, with its rate and decay."""
    groups = [seeds] if loaded.problem.vectorise_seeds else [[seed] for seed in seeds]
    files = [np.load(_finished(loaded, label, group, out)) for group in groups]
    shapes = jax.eval_shape(loaded.problem.network.init, jax.random.key(0))
    tree = jax.tree.structure(dict.fromkeys(stops(loaded), shapes))
    leaves = [np.concatenate([x[f"arr_{i}"] for x in files]) for i in range(tree.num_leaves)]
    return Run(by_measure(np.concatenate([x["curve"] for x in files], 1)), tree.unflatten(leaves))


def _finished(loaded, label, seeds, out):
    file = out / f"{loaded.settings['problem']} {label} {seeds[0]}-{seeds[-1]}.npz"
    if file.exists():
        return file
    own, curve, kept = trainer(loaded, label, seeds), [], {}
    state = own.start()
    for index in trange(loaded.settings["tasks"], desc=file.stem, leave=False, disable=None):
        state, measures = own.advance(state, loaded.data, index)
        curve.append(measures)
        if index + 1 in stops(loaded):
            kept[index + 1] = state["params"]
    draft = out / f"unfinished {file.name}"
    np.savez(draft, *jax.tree.leaves(kept), curve=curve)
    return draft.replace(file)
