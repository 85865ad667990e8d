"""Rewrites the weights of chosen units, and has the optimizer's state mended to match.

Masks do the work, not indices, so a sharded tensor is never gathered and any number of units
costs the same: one pass over each tensor that has one of them.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt.plasticity import fresh, mending, noise
from cbopt.plasticity.guards import when
from cbopt.plasticity.shards import Shard
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.state_map import find_slots
from cbopt.plasticity.wrapper import Step, Tensors
from cbopt.units.layout import Group, Span


class Reset(NamedTuple):
    """Entries of one tensor that are given new values.

    Attributes:
        happens: whether there are any.
        region: builds their masks.
        value: builds the new values, from an array like the tensor.
    """

    happens: jax.Array
    region: Callable[[], mending.Region]
    value: Callable[[jax.Array], Any]


def unit_resets(
    groups: Mapping[str, Group],
    chosen: Mapping[str, jax.Array],
    sources: Mapping[str, Any],
    seed: jax.Array,
    shards: Mapping[str, Shard],
) -> dict[str, list[Reset]]:
    """Each tensor's resets: first the draws and then the zeros, which win where they cross."""
    drawn = [(name, span) for name, g in groups.items() for span in g.incoming + g.attached]
    zeroed = [(name, span) for name, g in groups.items() for span in g.outgoing]
    happens = {name: jnp.any(units) for name, units in chosen.items()}
    seeds = noise.split(seed, len(drawn))

    def region(name: str, span: Span) -> mending.Region:
        reset, peers = (
            entry_mask(span, m, shards[span.path]) for m in (chosen[name], ~chosen[name])
        )
        return mending.Region(reset, peers, (span.axis,))

    def value(index: int, span: Span, like: jax.Array) -> Any:
        if index >= len(drawn):
            return 0
        return fresh.draw(span, sources, seeds[index], like, shards[span.path])

    resets = defaultdict(list)
    for index, (name, span) in enumerate(drawn + zeroed):
        builders = functools.partial(region, name, span), functools.partial(value, index, span)
        resets[span.path].append(Reset(happens[name], *builders))
    return resets


def rewrite(
    step: Step,
    results: Tensors,
    inner: optax.GradientTransformation,
    inner_state: optax.OptState,
    resets: Mapping[str, Sequence[Reset]],
    moments: str,
    shards: Mapping[str, Shard],
) -> tuple[Tensors, optax.OptState]:
    """The step's results and the inner state, after the resets."""
    slots = find_slots(inner_state, shards, moments)
    restarted = [s for s in slots if s.role in mending.RESTARTED and s.path in (None, *resets)]
    mended = defaultdict(list)
    for slot in slots:
        if slot.role not in mending.RESTARTED:
            mended[slot.path].append(slot)
    leaves, treedef = jax.tree.flatten(inner_state)

    def regions(path: str | None) -> list[mending.Region]:
        return [] if path is None else [reset.region() for reset in resets[path]]

    def rewrite_tensor(path: str, tensors: Any) -> Any:
        result, moments = tensors
        places = regions(path)
        for reset, place in zip(resets[path], places, strict=True):
            result = step.assign(path, result, place.reset, reset.value(result))
        pairs = zip(mended[path], moments, strict=True)
        return result, [mending.mend(slot, leaf, places, shards[path]) for slot, leaf in pairs]

    results = dict(results)
    for path in resets:
        results[path], new = when(
            jnp.stack([reset.happens for reset in resets[path]]),
            functools.partial(rewrite_tensor, path),
            (results[path], [leaves[slot.index] for slot in mended[path]]),
        )
        for slot, leaf in zip(mended[path], new, strict=True):
            leaves[slot.index] = leaf

    if restarted:
        happened = jnp.stack([reset.happens for each in resets.values() for reset in each]).any()
        initial = jax.tree.leaves(inner.init(step.new_params(results)))
        for slot in restarted:
            pair = jnp.asarray(leaves[slot.index]), initial[slot.index]
            leaves[slot.index] = mending.restart(slot, *pair, regions(slot.path), happened)
    return results, jax.tree.unflatten(treedef, leaves)
