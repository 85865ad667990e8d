"""`Draft`: the weights and states of a step, while the methods are still changing them.

It serves both `cbopt.step`, whose results are the new weights, and `update`, whose results are
updates. Every change brings all other states along.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core import rounding
from cbopt._core.blocks import Blocks
from cbopt._core.paths import PyTree, replace_leaves
from cbopt._core.storage import widen
from cbopt.plasticity.conditionals import any_of
from cbopt.plasticity.moments import mending
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.moments.roles import Role
from cbopt.plasticity.moments.slots import Change, Moments, Slot, scales_of
from cbopt.plasticity.reset import broken, rewriting
from cbopt.plasticity.reset.rewriting import Job, Reset
from cbopt.plasticity.shards import Shard, put

Resets = Mapping[str, Sequence[Reset]]
_FROM_INIT = (Role.INITIAL, Role.HISTORY, Role.CACHE)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What stays the same while one method writes.

    Attributes:
        params: the parameters before the step.
        bases: those by path if the results are updates, and empty if they are weights.
        shards: each tensor's block.
        time: seeds the rounding of narrow weights, or is `None` to round to nearest.
        followers: the owner of each state.
        writer: the index of the method that writes. The draft has `None` for its state.
        may_reset: whether that method has declared its resets.
    """

    params: PyTree
    bases: Mapping[str, jax.Array]
    shards: Mapping[str, Shard]
    time: jax.Array | None
    followers: Sequence[Follower]
    writer: int = -1
    may_reset: bool = False


@dataclasses.dataclass(frozen=True)
class Draft:
    """The results so far by path, and each stage's state."""

    setting: Setting
    results: dict[str, jax.Array]
    states: tuple[PyTree, ...]

    @property
    def arrays(self) -> tuple[dict[str, jax.Array], tuple[PyTree, ...]]:
        """What passes through a conditional."""
        return self.results, self.states

    def with_arrays(self, results: dict[str, jax.Array], states: tuple[PyTree, ...]) -> Self:
        return dataclasses.replace(self, results=results, states=states)

    def weight(self, path: str) -> jax.Array:
        return rewriting.weight(self.setting.bases.get(path), self.results[path])

    def with_state(self, index: int, state: PyTree) -> Self:
        states = (*self.states[:index], state, *self.states[index + 1 :])
        return dataclasses.replace(self, states=states)

    def moved(self, values: Mapping[str, jax.Array]) -> Self:
        results, shifts = dict(self.results), {}
        for path, value in values.items():
            before, base = self.weight(path), self.setting.bases.get(path)
            value = rounding.moved(before, jnp.asarray(value), self.setting.time, path)
            results[path] = put(value != before, rewriting.as_result(base, value), results[path])
            shifts[path] = widen(rewriting.weight(base, results[path])) - widen(before)
        states = []
        for follower, state, slots in self.slots(values, "move"):
            leaves, treedef = jax.tree.flatten(state)
            outdated = {}
            for index, _, owner, _ in slots:
                if owner is None:
                    outdated[index] = any_of(jnp.any(shift != 0) for shift in shifts.values())
                else:
                    moved = widen(leaves[index]) + shifts[owner]
                    leaves[index] = moved.astype(leaves[index].dtype)
            state = jax.tree.unflatten(treedef, leaves)
            states.append(follower.restart(state, self.setting.params, outdated))
        return self.with_arrays(results, tuple(states))

    def reset(self, resets: Resets, moments: Moments, keep: ArrayLike | None) -> Self:
        """A partial reset has kept the share `keep` of each weight."""
        setting, found = self.setting, [*self.slots(resets, moments)]
        leaves = [jax.tree.leaves(state) for state in self.states]
        scales = [*map(scales_of, self.states)]
        for own, pairs in zip(leaves, scales, strict=True):
            for index, other in pairs.items():
                own[index] = Blocks(own[index], own[other])
        mended: dict[str | None, list[tuple[int, Slot]]] = {path: [] for path in resets}
        for owner, (_, _, slots) in enumerate(found):
            for slot in slots:
                if slot.role not in _FROM_INIT:
                    mended[slot.path].append((owner, slot))

        def job(path: str) -> Job:
            slots = [slot for _, slot in mended[path]]
            arrays = [leaves[owner][slot.index] for owner, slot in mended[path]]
            base, result = setting.bases.get(path), self.results[path]
            return Job(resets[path], setting.shards[path], slots, base, result, arrays)

        results = dict(self.results)
        done, stuck = rewriting.rewritten({path: job(path) for path in resets}, keep, setting.time)
        for path, (result, new) in done.items():
            results[path] = result
            for (owner, slot), leaf in zip(mended[path], new, strict=True):
                leaves[owner][slot.index] = leaf
        if done and broken.can_refuse_compiled(setting.bases):
            results |= broken.refusing(setting.bases, {path: results[path] for path in done}, stuck)

        draft, states = dataclasses.replace(self, results=results), []
        mask_of = functools.cache(functools.partial(_mask, resets))
        for (follower, state, slots), own, coded in zip(found, leaves, scales, strict=True):
            for index, other in coded.items():
                own[index], own[other] = own[index]
            state = jax.tree.unflatten(jax.tree.structure(state), own)
            masks = {slot.index: mask_of(slot.path) for slot in slots if slot.role in _FROM_INIT}
            if moments == "restart" and not follower.is_method:
                masks = dict.fromkeys(range(len(own)), mask_of(None))
            if masks:
                weights = {path: draft.weight(path) for path in results}
                state = follower.restart(state, replace_leaves(setting.params, weights), masks)
            states.append(state)
        return dataclasses.replace(draft, states=tuple(states))

    def followed(self, step: Any, resets: Resets, keep: ArrayLike | None) -> Self:
        """After the other methods' own `follow`. A partial reset renews nothing."""
        draft = self
        for index, follower in enumerate(self.setting.followers):
            if follower.follow is not None and index != self.setting.writer:
                is_whole = True if keep is None else jnp.asarray(keep) == 0
                renewed = {path: _mask(resets, path) & is_whole for path in resets}
                draft = draft.with_state(index, follower.follow(step, self.states[index], renewed))
        return draft

    def slots(
        self, paths: Collection[str], change: Change
    ) -> Iterator[tuple[Follower, PyTree, list[Slot]]]:
        """Each state with its owner, and its leaves that have to follow this change."""
        for follower, state in zip(self.setting.followers, self.states, strict=True):
            yield follower, state, follower.slots(state, self.setting.params, paths, change)


def _mask(resets: Resets, path: str | None) -> jax.Array:
    """The reset entries of a tensor, or for `None` whether there are any at all."""
    if path is None:
        return any_of(x.recipe.happens(x.arrays) for each in resets.values() for x in each)
    return mending.union([x.recipe.region(x.arrays) for x in resets[path]])
