"""The entries that a replacement rewrites, and what it writes there."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt.plasticity.moments.mending import Region
from cbopt.plasticity.reset import fresh, noise
from cbopt.plasticity.shards import Shard
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.step import Reset
from cbopt.units.layout import Group, Span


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

    def region(name: str, span: Span) -> Region:
        reset, peers = (
            entry_mask(span, m, shards[span.path]) for m in (chosen[name], ~chosen[name])
        )
        return Region(reset, peers, (span.axis,))

    def value(index: int, name: str, span: Span, like: jax.Array) -> Any:
        if index >= len(drawn):
            return 0
        is_incoming = span in groups[name].incoming
        return fresh.draw(span, is_incoming, sources, seeds[index], like, shards[span.path])

    resets = defaultdict(list)
    for index, (name, span) in enumerate(drawn + zeroed):
        builders = (
            functools.partial(region, name, span),
            functools.partial(value, index, name, span),
        )
        resets[span.path].append(Reset(happens[name], *builders))
    return resets
