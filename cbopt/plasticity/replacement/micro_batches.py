"""Sums the activations of a step's micro-batches under `optax.MultiSteps`.

`MultiSteps` runs a method on every micro-batch, but keeps the new state only after the last. Before
that it keeps the state that it handed in, which is a copy made for this trace. So the running sums
are written into that copy, and the new state has zeros.
"""

import contextlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import set_current_trace

from cbopt.plasticity import callers
from cbopt.plasticity.replacement.records import GroupState, Signals
from cbopt.units.stats import ActivationStats

SUMS = tuple(f"pending_{field}" for field in ActivationStats._fields)
"""Their keys among the signals."""

Records = Mapping[str, GroupState]


def init(shape: tuple[int, ...]) -> Signals:
    return {key: jnp.zeros(shape, jnp.float32) for key in SUMS if callers.in_multi_steps()}


def add(records: Records, read: Callable[[], Mapping[str, ActivationStats]], method: str) -> None:
    """If a `MultiSteps` is calling, adds what `read` gives to the sums, in place."""
    kept, own = callers.multi_steps_states(), [record.signals for record in records.values()]
    found = jax.tree.leaves(kept, is_leaf=lambda node: any(node is signals for signals in own))
    are_kept = all(any(node is signals for node in found) for signals in own)
    if callers.is_behind_jit() or len(kept) > 1 or (kept and not are_kept):
        raise ValueError(
            f"{method} would rate units on the last micro-batch alone, since a jit or another "
            "wrapper stands between it and MultiSteps. Put one MultiSteps directly around it."
        )
    if not kept or not own:
        return
    if not all(SUMS[0] in signals for signals in own):
        raise ValueError(
            f"Under MultiSteps, {method} keeps sums over the micro-batches, which this state "
            "lacks. Carry it over with cbopt.adopt_state(tx, params, state), with MultiSteps in tx."
        )
    # A `cond`, such as that of `apply_if_finite`, may lie between. The sums must outlive it.
    outer = getattr(own[0][SUMS[0]], "_trace", None)
    with contextlib.nullcontext() if outer is None else set_current_trace(outer):
        for name, stats in read().items():
            signals = records[name].signals
            signals.update({key: signals[key] + x for key, x in zip(SUMS, stats, strict=True)})


def taken(records: Records) -> tuple[dict[str, GroupState], dict[str, ActivationStats]]:
    """The records without their sums, and the sums of those that have any."""
    rest, sums = dict(records), {}
    for name, record in records.items():
        if SUMS[0] in record.signals:
            signals = dict(record.signals)
            sums[name] = ActivationStats(*map(signals.pop, SUMS))
            rest[name] = record._replace(signals=signals)
    return rest, sums


def emptied(records: Records, sums: Mapping[str, ActivationStats]) -> dict[str, GroupState]:
    """The records with zeros in the place of the sums that were taken."""
    zeros = {n: dict(zip(SUMS, optax.tree.zeros_like(x), strict=True)) for n, x in sums.items()}
    return {n: x._replace(signals=x.signals | zeros.get(n, {})) for n, x in records.items()}
