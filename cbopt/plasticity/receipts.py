"""Measures whether a training loop rescales a method's updates, and its edits with them.

A step remembers a few entries of the weights that it found and of those that it meant to leave.
The next compares them with the weights that it is given. Only a move that is the intended one
times a single factor counts as a miss, so weights that the user loads or clips do not.

A loop that decays the weights towards where they came from can give just such moves. So this is
evidence and no proof: it is reported and warned of, and never stops a run.
"""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core import stepping, trees
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt.plasticity import stacking
from cbopt.plasticity.shards import Shard, put, vary_like
from cbopt.plasticity.step import Step

_ENTRIES, _LEAST_MOVED = 8, 3
_MOST_MISSES = 5
_LARGEST_WITNESS = 16_384
_TOLERANCE = 0.1  # of the factor
_SLACK = 0.01  # of the direction, for updates that are scaled in a narrow dtype
_MARGIN = 4  # over the slack, for a shortfall to be no matter of rounding


class Receipt(NamedTuple):
    """What a method remembers of the latest step.

    Attributes:
        samples: a row of entries from the weights that it found, and one from those that it meant.
        misses: the steps whose updates arrived rescaled, since some last arrived otherwise.
    """

    samples: jax.Array
    misses: jax.Array


def first(
    weights: Mapping[str, Any], shards: Mapping[str, Shard], frozen: Collection[str]
) -> Receipt:
    path = _witness(weights, shards, frozen)
    sample = (
        jnp.zeros(_ENTRIES, "float32") if path is None else _sample(weights[path], shards[path])
    )
    return vary_like(Receipt(jnp.stack([sample, sample]), jnp.zeros((), jnp.int32)), weights)


def renewed(receipt: Receipt, step: Step, results: PyTree, additive: bool) -> Receipt:
    """Judges the latest step, and remembers this one. `results` are updates if `additive`."""
    path, leaves = _witness(step.old, step.shards, step.frozen), leaves_by_path(results)
    if path is None or path not in step.grads or path not in leaves:
        return receipt
    old, result, shard = jnp.asarray(step.old[path]), leaves[path], step.shards[path]
    if additive:
        found, result = _sample(old, shard), stepping.apply_updates(old, result)
        precision = max(float(jnp.finfo(x).eps) for x in (old.dtype, jnp.float32))
        misses = _misses(receipt, found, precision)
    else:  # `cbopt.step` writes the weights itself. To read the old ones would make XLA copy them.
        found, misses = receipt.samples[1], jnp.zeros_like(receipt.misses)
    new = Receipt(jnp.stack([found, _sample(result, shard)]), misses)
    if not isinstance(misses, jax.core.Tracer):
        are_rescaled([new])
    return vary_like(new, receipt)


def are_rescaled(receipts: Iterable[Receipt]) -> jax.Array:
    """Whether any has missed too often. Outside `jit` that gives a warning."""
    misses = jax.tree.leaves([receipt.misses for receipt in receipts])
    found = jnp.stack([jnp.any(x >= _MOST_MISSES) for x in misses]).any()
    if not isinstance(found, jax.core.Tracer) and found:
        warnings.warn(
            "The weights have not moved as this method's updates said. If something after it "
            "rescales them, it also rescales its resets and pulls: make that, be it a learning "
            "rate or a wrapper of your own, part of the method's inner optimizer or of a "
            "cbopt.chain. If your loop decays the weights on purpose, nothing is wrong.",
            stacklevel=2,
        )
    return found


def _witness(
    weights: Mapping[str, Any], shards: Mapping[str, Shard], frozen: Collection[str]
) -> str | None:
    """The smallest tensor of those that fill a sample, or come closest.

    Never a large one: XLA copies a weight that is read beside the update that overwrites it.
    """
    moving = (path for path, x in weights.items() if trees.is_trainable(x) and path not in frozen)
    shapes = {path: shards[path].whole_shape for path in moving}
    ranks = [
        (-min(max(shape), _ENTRIES), math.prod(shape), path)
        for path, shape in shapes.items()
        if shape and all(isinstance(length, int) for length in shape)
        if math.prod(shape) <= _LARGEST_WITNESS
    ]
    return min(ranks)[-1] if ranks else None


def _sample(tensor: jax.Array, shard: Shard) -> jax.Array:
    """Entries spread along the first line of the longest axis, however the tensor is split."""
    tensor, shape = jax.lax.stop_gradient(jnp.asarray(tensor)), shard.whole_shape
    axis = shape.index(max(shape))
    line = tuple(slice(None) if index == axis else 0 for index in range(len(shape)))
    if stacking.is_whole(tensor, shard):
        entries = tensor[line]
    else:  # An index could gather the tensor, which a mask never does.
        elsewhere = jnp.ones((*shape[:axis], 1, *shape[axis + 1 :]), bool).at[line].set(False)
        entries = shard.whole_sum(put(shard.local(elsewhere), 0, tensor), (axis,)).ravel()
    entries = entries[:: max(len(entries) // _ENTRIES, 1)][:_ENTRIES]
    return jnp.pad(entries.astype(jnp.float32), (0, _ENTRIES - len(entries)))


@jax.jit
def _misses(receipt: Receipt, found: jax.Array, precision: float) -> jax.Array:
    before, meant = receipt.samples
    sent, arrived = meant - before, found - before
    # Two explanations: the update was scaled; or the weights were, as by a decay or a projection.
    causes, effects = jnp.stack([sent, meant]), jnp.stack([arrived, found])
    products, squares = jnp.stack([causes * effects, causes * causes]).sum(-1, keepdims=True)
    factors = products / jnp.where(squares > 0, squares, 1)
    factor = factors[0, 0]
    rounding = precision / 2 * (abs(before) + abs(found) + abs(factor) * (abs(before) + abs(meant)))
    rows = [*(effects - factors * causes), rounding + _SLACK * abs(arrived), arrived - sent]
    update_misfit, weight_misfit, slack, shortfall = jnp.linalg.norm(jnp.stack(rows), axis=-1)
    is_cleared = (update_misfit > slack) | (abs(factor - 1) < _TOLERANCE)
    has_moved = jnp.count_nonzero(abs(arrived) > slack) >= _LEAST_MOVED
    is_miss = has_moved & (shortfall > _MARGIN * slack) & (weight_misfit > slack)
    misses = jnp.minimum(receipt.misses + is_miss.astype(jnp.int32), _MOST_MISSES)
    return jnp.where(is_cleared, 0, misses)
