"""Keeps whole update tensors out of the `cond` that resets units.

XLA writes out whatever passes through a `cond`. An update that it would have fused with its
gradient and with `apply_updates` then costs several times as much, which shows in plain SGD on
small batches. Where a step replaces at most one slice along an axis, only that slice passes
through, and a mask puts it in place outside. `Step.rewrite` still decides every value.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp

from cbopt.plasticity.shards import Shard, put
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.step import Tensors
from cbopt.units.layout import Group, Span

Patch = tuple[jax.Array, jax.Array]
"""A mask of one slice of a tensor, and the values of that slice."""


@dataclasses.dataclass(frozen=True)
class Patcher:
    """The spans, each with its group's name, whose tensors are patched."""

    spans: list[tuple[str, Span]]
    shards: Mapping[str, Shard]

    @classmethod
    def of(
        cls,
        groups: Mapping[str, Group],
        paths: Collection[str],
        takes_one: Callable[[Group], bool],
        shards: Mapping[str, Shard],
    ) -> "Patcher":
        """For those of `paths` where each group resets one slice at most."""
        spans = [(name, span) for name, group in groups.items() for span in group.spans]
        wide = {s.path for n, s in spans if s.block * s.repeats > 1 or not takes_one(groups[n])}
        return cls([(n, s) for n, s in spans if s.path in paths and s.path not in wide], shards)

    def split(self, results: Tensors) -> tuple[Tensors, Tensors]:
        """The tensors that pass through whole, and blanks that stand in for the others."""
        blanks = {span.path: jnp.zeros_like(results[span.path]) for _, span in self.spans}
        return {path: x for path, x in results.items() if path not in blanks}, blanks

    def cut(self, tensors: Tensors, chosen: Mapping[str, jax.Array]) -> list[Patch]:
        patches = []
        for name, span in self.spans:
            shard = self.shards[span.path]
            mask = entry_mask(span, chosen[name], shard)
            patches.append((mask, shard.sum(put(~mask, 0, tensors[span.path]), (span.axis,))))
        return patches

    def apply(self, results: Tensors, patches: list[Patch]) -> Tensors:
        results = dict(results)
        for (_, span), (mask, values) in zip(self.spans, patches, strict=True):
            results[span.path] = put(mask, values, results[span.path])
        return results
