"""The entries that a replacement rewrites, and what it writes there."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.meshes import has_one_device
from cbopt.plasticity import stacking
from cbopt.plasticity.moments.mending import Region
from cbopt.plasticity.reset import fresh, noise
from cbopt.plasticity.reset.rewriting import Reset
from cbopt.plasticity.shards import Shard, Window
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.step import Step
from cbopt.units.layout import Group, Span


class Chosen(NamedTuple):
    """A mask of a group's units, as a row in a stack. Equal groups then share their code."""

    stack: jax.Array
    row: Any

    @property
    def mask(self) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(self.stack, self.row, keepdims=False)


def unit_resets(
    groups: Mapping[str, Group],
    chosen: Mapping[str, Chosen],
    sources: Mapping[str, Any],
    seed: jax.Array,
    step: Step,
    takes_one: Callable[[Group], bool],
) -> dict[str, list[Reset]]:
    """Each tensor's resets: first the draws and then the zeros, which win where they cross."""
    drawn = [(group, span) for group in groups.values() for span in group.incoming + group.attached]
    zeroed = [(group, span) for group in groups.values() for span in group.outgoing]
    seeds = noise.split(seed, len(drawn))
    resets = defaultdict(list)
    for index, (group, span) in enumerate(drawn + zeroed):
        shard, is_drawn = step.shards[span.path], index < len(drawn)
        # On several devices an index could gather the tensor, which a mask never does.
        is_slice = (
            has_one_device()
            and stacking.is_whole(step.old[span.path], shard)
            and not stacking.is_small(step.old[span.path], shard)
            and takes_one(group)
            and not span.stack
            and span.repeats == 1
        )
        nameless = dataclasses.replace(span, path="")
        recipe = _UnitRecipe(nameless, shard, is_drawn, span in group.incoming, is_slice)
        source = sources.get(fresh.state_key(span.path))
        draw = (source, seeds, np.uint32(index)) if is_drawn else ()
        resets[span.path].append(Reset(recipe, _Units(chosen[group.name], *draw)))
    return resets


class _Units(NamedTuple):
    chosen: Chosen
    source: Any = None
    seeds: Any = None
    row: Any = None  # of its own seed


@dataclasses.dataclass(frozen=True)
class _UnitRecipe:
    span: Span
    shard: Shard
    is_drawn: bool
    is_incoming: bool
    is_slice: bool

    def happens(self, units: _Units) -> jax.Array:
        return jnp.any(units.chosen.mask)

    def region(self, units: _Units) -> Region:
        span, mask = self.span, units.chosen.mask
        reset, peers = (entry_mask(span, m, self.shard) for m in (mask, ~mask))
        return Region(reset, peers, (span.axis,), self._window(units))

    def value(self, units: _Units, like: jax.Array) -> Any:
        if not self.is_drawn:
            return 0
        shard, window = self.shard, self._window(units)
        if window is not None and isinstance(units.source, fresh.PackedSpread):
            shard, like = shard._replace(window=window), window.cut(like)
        seed = units.seeds[units.row]
        return fresh.draw(self.span, self.is_incoming, units.source, seed, like, shard)

    def _window(self, units: _Units) -> Window | None:
        span = self.span
        if not self.is_slice:
            return None
        return Window(
            span.axis, span.start + span.block * jnp.argmax(units.chosen.mask), span.block
        )
