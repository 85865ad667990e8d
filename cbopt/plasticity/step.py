"""`Step`: one step in progress, and the only two ways in which a method changes weights.

Both bring every other state along, and both serve `cbopt.step`, whose results are the new weights,
and `update`, whose results are updates.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core import rounding
from cbopt._core.blocks import Blocks
from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree, nearest, replace_leaves
from cbopt._core.storage import widen
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import check_choice
from cbopt.plasticity import guards, rehearsal
from cbopt.plasticity.moments import mending
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.moments.roles import Role
from cbopt.plasticity.moments.slots import Change, Moments, Slot, scales_of
from cbopt.plasticity.reset import rewriting
from cbopt.plasticity.reset.rewriting import Job, Reset
from cbopt.plasticity.shards import Shard, put

Tensors = dict[str, jax.Array]
State = TypeVar("State")
_FROM_INIT = (Role.INITIAL, Role.HISTORY, Role.CACHE)


@dataclasses.dataclass(frozen=True)
class Step:
    """One step in progress, as a method sees it. Tensors are in dicts keyed by path.

    Attributes:
        old: the weights before the step.
        grads: the gradients of the loss, without any method's penalty.
        extra: the keywords given to `update` or `cbopt.step`.

    Examples:
        See `cbopt.extend.wrap`.
    """

    old: Tensors
    grads: Tensors
    extra: Mapping[str, Any]
    params: PyTree
    shards: Mapping[str, Shard]
    frozen: frozenset[str]
    groups: frozenset[str] = frozenset()
    # Whether the optimizer's kernels find the slopes from an anchor, at next to no cost.
    measures: bool = False
    # For those of `grads` that a chain has only scaled: the gradient before, and the factor.
    scalings: Mapping[str, tuple[jax.Array, Scalar]] = dataclasses.field(default_factory=dict)
    additive: bool = False
    noise_count: jax.Array | None = None
    results: Tensors = dataclasses.field(default_factory=dict)
    followers: Sequence[Follower] = ()
    states: tuple[PyTree, ...] = ()

    @property
    def weights(self) -> Tensors:
        """The new weights, of those tensors that have a gradient and are not frozen."""
        return {path: self.weight(path) for path in self.results if path not in self.frozen}

    def move(self, values: Mapping[str, jax.Array]) -> "Step":
        """Gives tensors new values. Moments and anchors stay; copies of the weights move too."""
        self._check_paths(values)
        results, shifts = dict(self.results), {}
        for path, value in values.items():
            before = self.weight(path)
            value = rounding.moved(before, jnp.asarray(value), self.noise_count, path)
            results[path] = put(
                value != before, rewriting.as_result(self._base(path), value), results[path]
            )
            shifts[path] = widen(rewriting.weight(self._base(path), results[path])) - widen(before)
        step, states = dataclasses.replace(self, results=results), []
        for follower, state, slots in self._slots(values, "move"):
            leaves, treedef = jax.tree.flatten(state)
            outdated = {}
            for index, _, owner, _ in slots:
                if owner is None:
                    outdated[index] = _any(jnp.any(shift != 0) for shift in shifts.values())
                else:
                    moved = widen(leaves[index]) + shifts[owner]
                    leaves[index] = moved.astype(leaves[index].dtype)
            states.append(
                follower.restart(jax.tree.unflatten(treedef, leaves), self.params, outdated)
            )
        return dataclasses.replace(step, states=tuple(states))

    def reset(
        self, values: Mapping[str, tuple[ArrayLike, ArrayLike]], moments: Moments = "typical"
    ) -> "Step":
        """Starts entries afresh, from `(mask, values)` by path. Moments, anchors and ages follow.

        `moments` is as in `cbopt.continual_backprop`.
        """
        check_choice(("typical", "zero", "keep"), moments=moments)

        def entries(path: str, mask: ArrayLike, value: ArrayLike) -> list[Reset]:
            full = put(mask, True, jnp.zeros_like(self.old[path], bool))
            return [Reset.of(full, lambda _: value)]

        self._check_paths(values)
        return self.rewrite({p: entries(p, *pair) for p, pair in values.items()}, moments)

    def when(
        self, due: jax.Array | bool, change: Callable[["Step", State], tuple["Step", State]],
        state: State,
    ) -> tuple["Step", State]:  # fmt: skip
        """`change(step, state)` if `due`. Other steps skip the work, under `vmap` too."""
        if due is True:
            return change(self, state)

        def changed(old: Any) -> Any:
            step, state = change(dataclasses.replace(self, results=old[0], states=old[1]), old[2])
            return guards.choose(due, (step.results, step.states, state), old)

        results, states, state = guards.when(due, changed, (self.results, self.states, state))
        return dataclasses.replace(self, results=results, states=states), state

    # The rest is for cbopt's own methods.

    def weight(self, path: str) -> jax.Array:
        return rewriting.weight(self._base(path), self.results[path])

    def factored_grad(self, path: str) -> tuple[jax.Array, Scalar]:
        """`grads[path]` as an array and a factor, which saves writing their product out."""
        return self.scalings.get(path, (self.grads[path], 1.0))

    def editable(self, mask: Mask | None) -> list[str]:
        """Those tensors of `weights` that `mask` marks."""
        return [
            p for p in selected(mask, self.params) if p in self.results and p not in self.frozen
        ]

    def tick(self, phase: jax.Array, period: int) -> tuple[jax.Array, jax.Array | bool]:
        """`guards.tick`, except that in `cbopt.check` every period ends now."""
        phase, due = guards.tick(phase, period)
        return phase, True if rehearsal.current() else due

    def followed(self, paths: Collection[str], moments: Moments) -> set[str | None]:
        """Those of `paths` for which some state has to follow a reset."""
        return {slot.path for _, _, slots in self._slots(paths, moments) for slot in slots}

    def rewrite(
        self, resets: Mapping[str, Sequence[Reset]], moments: Moments, keep: ArrayLike | None = None
    ) -> "Step":
        """`reset` at full depth. A partial reset has kept the share `keep` of each weight."""
        if not resets:
            return self
        found = self._slots(resets, moments)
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
            return Job(
                resets[path], self.shards[path], slots, self._base(path), self.results[path], arrays
            )

        results = dict(self.results)
        jobs = {path: job(path) for path in resets}
        for path, (result, new) in rewriting.rewritten(jobs, keep, self.noise_count).items():
            results[path] = result
            for (owner, slot), leaf in zip(mended[path], new, strict=True):
                leaves[owner][slot.index] = leaf

        @functools.cache
        def mask_of(path: str | None) -> jax.Array:
            if path is None:
                return _any(x.recipe.happens(x.arrays) for each in resets.values() for x in each)
            return mending.union([x.recipe.region(x.arrays) for x in resets[path]])

        step = dataclasses.replace(self, results=results)
        states = []
        for (follower, state, slots), own, coded in zip(found, leaves, scales, strict=True):
            for index, other in coded.items():
                own[index], own[other] = own[index]
            state = jax.tree.unflatten(jax.tree.structure(state), own)
            masks = {slot.index: mask_of(slot.path) for slot in slots if slot.role in _FROM_INIT}
            if moments == "restart" and not follower.is_method:
                masks = dict.fromkeys(range(len(own)), mask_of(None))
            if masks:
                weights = {path: step.weight(path) for path in results}
                state = follower.restart(state, replace_leaves(self.params, weights), masks)
            if follower.follow is not None:
                is_whole = True if keep is None else jnp.asarray(keep) == 0
                state = follower.follow(step, state, {p: mask_of(p) & is_whole for p in resets})
            states.append(state)
        return dataclasses.replace(step, states=tuple(states))

    def _slots(
        self, paths: Collection[str], change: Change
    ) -> list[tuple[Follower, PyTree, list[Slot]]]:
        pairs = zip(self.followers, self.states, strict=True)
        return [(f, state, f.slots(state, self.params, paths, change)) for f, state in pairs]

    def _base(self, path: str) -> jax.Array | None:
        return self.old[path] if self.additive else None

    def _check_paths(self, paths: Collection[str]) -> None:
        known = self.results.keys() - self.frozen
        if unknown := set(paths) - known:
            raise ValueError(
                f"A method can change only the tensors in step.weights, and {min(unknown)!r} is "
                f"not among them. The nearest are {nearest(min(unknown), known)}."
            )


def _any(flags: Any) -> jax.Array:
    return functools.reduce(jnp.logical_or, flags, jnp.zeros((), bool))
