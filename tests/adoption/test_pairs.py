"""Whatever has changed, the call is refused, or it steps like a run that had the change all along.

No saved value can stand in for momentum that a run gains, so that is given ten steps to build up.
Optimizers that act in every second or third call are judged by six calls together.
"""

import functools
import re

import jax
import numpy as np
import optax
import pytest

import cbopt
from tests.adoption.states import FORMS
from tests.plasticity.inner_optimizers import OPTIMIZERS
from tests.plasticity.networks import mlp

PARAMS = jax.device_get(mlp((8, 12, 6))[0])
STEPS, LATER = 100, 16
NAMES = [name for name in OPTIMIZERS if name != "optax.lookahead"]  # It has other parameters.
USUAL = [
    *("optax.adam", "optax.adamax", "optax.amsgrad", "optax.lars", "optax.rmsprop"),
    *("cbopt.adam, amsgrad", "cbopt.sgd", "cbopt.sgd, momentum", "cbopt.rmsprop"),
]


def gradients(params, scale):
    """Noise about a slope that is positive for every entry."""
    rng = np.random.default_rng(0)
    return {
        path: (scale * rng.normal(0.5, size=(STEPS + LATER, *x.shape))).astype("f4")
        for path, x in params.items()
    }


def runner(tx, keywords=()):
    """`(params, state, grads) -> (params, state), updates`, for LATER steps or any multiple."""

    def step(run, batch):
        grads, counts = batch

        def loss(params):
            return optax.tree.vdot(grads, params) + 1e-3 * optax.tree.norm(params, squared=True)

        offered = {"value": 1.0, "grad": grads, "value_fn": loss, "obj_fn": loss}
        extra = {name: offered[name] for name in keywords}
        update = optax.with_extra_args_support(tx).update
        updates, state = update(grads, run[1], run[0], **extra)
        new = optax.apply_updates(run[0], updates), state
        return jax.lax.cond(counts, lambda: new, lambda: run), updates

    @jax.jit
    def scanned(params, state, grads, counts):
        return jax.lax.scan(step, (params, state), (grads, counts))

    def run(params, state, grads, first, last):
        updates = []
        for start in range(first, last, LATER):  # One length, so that it compiles once.
            batch = {path: x[start : start + LATER] for path, x in grads.items()}
            counts = np.arange(start, start + LATER) < last
            (params, state), own = scanned(params, state, batch, counts)
            updates.append(own)
        return (params, state), jax.device_get(updates[-1])

    return run


class Run:
    """An optimizer after 100 steps, and the steps that it takes next."""

    def __init__(self, tx, params, grads, run=None):
        self.tx, self._grads, self._run = tx, grads, run or runner(tx)
        (self.params, self.state), _ = self._run(params, tx.init(params), grads, 0, STEPS)
        self.steps = self.steps_from(self.params, self.state)

    def steps_from(self, params, state):
        return self._run(params, state, self._grads, STEPS, STEPS + LATER)[1]


def fault(own, params, saved, compared=lambda x: x, **options):
    """What is wrong with the step after adopting `saved`. False if nothing is; None if refused."""
    reports = []
    try:
        state = cbopt.adopt_state(own.tx, params, saved, report=reports.append, **options)
    except ValueError:
        return None
    (report,) = reports
    start = 10 * any(re.search(r"\b(trace|ema)/", path) for path in report.afresh)
    fields = " ".join(path for paths in report for path in paths)
    length = 6 if re.search("mini_step|steps_since_sync", fields) else 1
    step, expected = (
        np.concatenate([x[start : start + length].sum(0).ravel() for x in compared(steps).values()])
        for steps in (own.steps_from(params, state), own.steps)
    )
    if np.array_equal(step, expected, equal_nan=True):
        return False
    ratio = np.linalg.norm(step) / np.linalg.norm(expected)
    # Where an optimizer's own noise drowns the slope, no single step has a direction.
    has_direction = -expected.sum() > 0.25 * np.linalg.norm(expected) * expected.size**0.5
    if has_direction and step.sum() >= 0:
        return "uphill"
    return not 1 / 3 < ratio < 3 and f"{ratio:.3g} times the step"


@functools.cache
def compiled(name):
    tx = OPTIMIZERS[name]()
    if name.endswith("dpsgd"):  # It takes a gradient for each example.
        own = tx.update
        tx = tx._replace(update=lambda g, *x, **_: own(jax.tree.map(lambda y: y[None], g), *x))
    searches = re.search("lbfgs|polyak|momo", name)
    keywords = ["value", "grad", "value_fn"] if searches else ["obj_fn"] * ("sophia" in name)
    return tx, runner(tx, keywords)


@functools.cache
def run_of(name, scale):
    tx, run = compiled(name)
    return Run(tx, PARAMS, gradients(PARAMS, scale), run)


@pytest.mark.parametrize(
    ("names", "scale"),
    [
        pytest.param(USUAL, 1e-3, marks=pytest.mark.slow),
        *(pytest.param(NAMES, scale, marks=pytest.mark.sweep) for scale in (1e-3, 1.0)),
    ],
)
def test_every_pair_of_optimizers(names, scale):
    runs = {name: run_of(name, scale) for name in names}
    # `masked` lets the other tensors climb, and steps that scale with the weights would show that.
    params = {name: runs["optax.adam" if name == "optax.masked" else name].params for name in names}
    faults = {
        (old, new): fault(runs[new], params[old], runs[old].state) for old in names for new in names
    }
    assert {pair: x for pair, x in faults.items() if x} == {}
    assert faults["optax.adam", "cbopt.adam, amsgrad"] is False
    # Each goes on as itself, unless its values could be another rule's.
    assert all(faults[x, x] is False or re.search("adamax|adopt", x) for x in names)


RULES = [
    lambda: optax.adam(0.01),
    lambda: cbopt.adam(optax.linear_schedule(0.01, 0.001, 120)),
    lambda: optax.sgd(0.01, 0.9),
    lambda: cbopt.sgd(0.01, 0.9),
    lambda: optax.rmsprop(0.01, momentum=0.9),
    lambda: cbopt.adagrad(0.01),
]
MEMBERS = [optax.clip(10.0), optax.ema(0.5), optax.trace(0.5), optax.zero_nans()]
WRAPPERS = [
    lambda tx: tx,
    lambda tx: cbopt.l2_init(tx, strength=1e-6),
    lambda tx: optax.apply_if_finite(tx, 3),
    lambda tx: optax.partition({"w": tx, "b": tx}, lambda params: {p: p[0] for p in params}),
]


def pipeline(rule, before, after, wrapper):
    members = *(MEMBERS[i] for i in before), RULES[rule](), *(MEMBERS[i] for i in after)
    return WRAPPERS[wrapper](optax.chain(*members))


def edited(plan, rng):
    """One member more or less, and maybe another rule or wrapper."""
    side = ["before", "after"][rng.integers(2)]
    members = list(plan[side])
    if members and rng.random() < 0.3:
        del members[rng.integers(len(members))]
    else:
        members.insert(rng.integers(len(members) + 1), rng.integers(len(MEMBERS)))
    rule = rng.integers(len(RULES)) if rng.random() < 0.2 else plan["rule"]
    # To take `l2_init` away would only show again that its anchor is not lost in silence.
    wrapper = plan["wrapper"] if plan["wrapper"] == 1 else rng.integers(len(WRAPPERS))
    return plan | {side: members, "rule": rule, "wrapper": wrapper}


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(10), marks=pytest.mark.slow),
        pytest.param(range(10, 100), marks=pytest.mark.sweep),
    ],
)
def test_random_edits_of_pipelines_and_trees(seeds):
    faults = {seed: fault_after_edits(np.random.default_rng(seed)) for seed in seeds}
    assert {seed: x for seed, x in faults.items() if x} == {}
    assert [*faults.values()].count(False) >= len(seeds) / 3


def fault_after_edits(rng):
    before, after = (rng.integers(len(MEMBERS), size=rng.integers(2)) for _ in range(2))
    plan = {
        "rule": rng.integers(len(RULES)),
        "before": before,
        "after": after,
        "wrapper": rng.integers(len(WRAPPERS)),
    }
    # Each row has a scale of its own, so that one in the wrong place shows.
    grads = gradients(PARAMS, 1e-2)
    grads["w0"] *= np.geomspace(0.03, 30, 8, dtype="f4")[:, None]
    old = Run(pipeline(**plan), PARAMS, grads)

    rows, name = rng.permutation(9)[: rng.integers(4, 10)] - 1, ["w0", "wide"][rng.integers(2)]

    def moved(tree):
        """Rows are shuffled, evicted and added, and the tensor may get another name."""
        return {p: x for p, x in tree.items() if p != "w0"} | {name: tree["w0"][..., rows, :]}

    def old_entries(steps):
        return steps | {name: steps[name][:, rows >= 0]}

    own = Run(pipeline(**edited(plan, rng)), moved(PARAMS), moved(grads))
    saved = FORMS[["live", "flax"][rng.integers(2)]](old.state)
    return fault(own, moved(old.params), saved, old_entries, origins={name: ("w0", {0: rows})})
