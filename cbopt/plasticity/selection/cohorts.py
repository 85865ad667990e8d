"""Groups that differ in nothing but their tensors' paths, rated and chosen from as one."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.plasticity import stacking
from cbopt.plasticity.selection import measuring
from cbopt.plasticity.selection.records import Chooser, GroupState, Measure
from cbopt.plasticity.step import Step
from cbopt.units.layout import Group


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Such groups. A cohort of one has no axis for its members."""

    members: list[Group]

    def stack(self, by_name: Mapping[str, PyTree]) -> PyTree:
        return stacking.stack([by_name.get(group.name) for group in self.members])

    def unstack(self, tree: PyTree, at: Sequence[Any] = ()) -> dict[str, PyTree]:
        """`at` may hold `stacking.indices`."""
        count = len(self.members)
        parts = stacking.unstack(tree, at[:count] or range(count))
        return {group.name: part for group, part in zip(self.members, parts, strict=True)}

    def map(
        self, fn: Callable[..., Any], chooser: Chooser, step: Step, seed: jax.Array, *stacks: Any
    ) -> Any:
        """`fn(group, chooser, measure, *trees)` for each member. `seed` is a stack, too."""
        first, count = self.members[0], len(self.members)
        if count == 1:
            return fn(first, chooser, measuring.of_step(first, step, seed), *stacks)

        def one(index: jax.Array, seed: jax.Array, *trees: Any) -> Any:
            own = chooser.for_member(self.members, index)
            return fn(first, own, self._measure(step, index, seed), *trees)

        return jax.vmap(one)(jnp.arange(count), seed, *stacks)

    def _measure(self, step: Step, index: jax.Array, seed: jax.Array) -> Measure:
        first = self.members[0]
        is_small = all(
            stacking.is_small(step.old[s.path], step.shards[s.path]) for s in first.spans
        )

        def measure(signal: str) -> jax.Array:
            if signal == "noise":
                return measuring.of_step(first, step, seed)(signal)
            if is_small:
                return measuring.of_stack(self.members, step, signal)[index]
            return jnp.stack([measuring.of_step(g, step, seed)(signal) for g in self.members])[
                index
            ]

        return measure


def cohorts(
    groups: Mapping[str, Group],
    step: Step,
    chooser: Chooser,
    records: Mapping[str, GroupState],
    stats: Mapping[str, Any],
) -> list[Cohort]:
    def likeness(group: Group) -> Hashable:
        paths = [span.path for span in group.spans]
        if not all(stacking.is_whole(step.old[path], step.shards[path]) for path in paths):
            return group.name
        spans = [
            dataclasses.replace(s, path=str(paths.index(s.path)), init=None) for s in group.spans
        ]
        arrays = (
            [[step.old[p], step.grads[p]] for p in paths],
            records[group.name],
            stats.get(group.name),
        )
        roles = len(group.incoming), len(group.outgoing)
        return *spans, roles, stacking.signature(arrays), chooser.likeness(group)

    return [*map(Cohort, stacking.sorts(groups.values(), likeness))]
