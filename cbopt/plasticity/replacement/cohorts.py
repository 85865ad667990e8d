"""Cohorts: groups that differ only in their tensors' paths, rated and chosen from as one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.meshes import kept_whole
from cbopt._core.paths import PyTree
from cbopt.plasticity import stacking
from cbopt.plasticity.replacement import measuring
from cbopt.plasticity.replacement.layout import Layout
from cbopt.plasticity.replacement.records import Chooser, Measure
from cbopt.plasticity.step import Step
from cbopt.units.layout import Group


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Such groups, and their rows in a stack. A cohort of one has no axis for its members."""

    members: list[Group]
    key: str
    rows: list[int]

    def take(self, stacks: Mapping[str, PyTree]) -> PyTree:
        """Its members' rows, or `None` if their stack is missing."""
        if len(self.rows) == 1:
            return jax.tree.map(lambda x: kept_whole(x[self.rows[0]]), stacks.get(self.key))
        return jax.tree.map(lambda x: _rows(x, self.rows), stacks.get(self.key))

    def each(self, tree: PyTree) -> PyTree:
        """`tree` for each member."""
        return stacking.stack([tree] * len(self.members))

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


def packed(
    cohorts: Sequence[Cohort], trees: Sequence[PyTree], old: Mapping[str, PyTree]
) -> dict[str, PyTree]:
    """The stacks `old`, with each cohort's tree in its rows."""

    def joined(own: list[Cohort], stack: jax.Array, *parts: jax.Array) -> jax.Array:
        order = [row for cohort in own for row in cohort.rows]
        pieces = [kept_whole(x.reshape(-1, *stack.shape[1:])) for x in parts]
        if rest := [row for row in range(len(stack)) if row not in order]:
            pieces.append(_rows(stack, rest))
        return kept_whole(_rows(jnp.concatenate(pieces), np.argsort(order + rest).tolist()))

    new = dict(old)
    for indices in stacking.sorts(range(len(cohorts)), lambda index: cohorts[index].key):
        own, parts = [cohorts[i] for i in indices], [trees[i] for i in indices]
        new[own[0].key] = jax.tree.map(functools.partial(joined, own), old[own[0].key], *parts)
    return new


def _rows(stack: jax.Array, rows: list[int]) -> jax.Array:
    is_range = rows == list(range(rows[0], rows[0] + len(rows)))
    return stack[rows[0] : rows[-1] + 1] if is_range else stack[np.array(rows)]


def cohorts(
    groups: Mapping[str, Group], step: Step, chooser: Chooser, layout: Layout
) -> list[Cohort]:
    def likeness(group: Group) -> Hashable:
        paths = [span.path for span in group.spans]
        if not all(stacking.is_whole(step.old[path], step.shards[path]) for path in paths):
            return group.name
        spans = [
            dataclasses.replace(s, path=str(paths.index(s.path)), init=None) for s in group.spans
        ]
        arrays = [[step.old[path], step.grads[path]] for path in paths]
        roles = len(group.incoming), len(group.outgoing)
        return *spans, roles, stacking.signature(arrays), chooser.likeness(group)

    def cohort(members: list[Group]) -> Cohort:
        rows = [layout.places[group.name][1] for group in members]
        return Cohort(members, layout.places[members[0].name][0], rows)

    return [*map(cohort, stacking.sorts(groups.values(), likeness))]
