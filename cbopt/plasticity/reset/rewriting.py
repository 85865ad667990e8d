"""Carries out resets on tensors and on the state that mirrors them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core import rounding
from cbopt._core.leaves import Stored
from cbopt._core.meshes import vary_like
from cbopt._core.storage import widen
from cbopt.plasticity import conditionals, stacking
from cbopt.plasticity.moments import mending
from cbopt.plasticity.moments.mending import Region
from cbopt.plasticity.moments.slots import Slot
from cbopt.plasticity.reset import broken
from cbopt.plasticity.shards import Shard


class Recipe(Hashable, Protocol):
    """Builds a reset from its arrays, only if it happens. Equal recipes share their code."""

    def happens(self, arrays: Any, /) -> jax.Array: ...
    def region(self, arrays: Any, /) -> Region: ...
    def value(self, arrays: Any, tensor: jax.Array, /) -> Any: ...


class Reset(NamedTuple):
    """Entries of one tensor that are given new values."""

    recipe: Recipe
    arrays: Any

    @classmethod
    def of(cls, mask: jax.Array, values: ArrayLike) -> "Reset":
        """The entries in `mask`, whose peers are all others, with their new values."""
        return cls(_Entries(values), mask)


@dataclasses.dataclass(frozen=True, eq=False)
class _Entries:
    values: ArrayLike

    def happens(self, mask: jax.Array) -> jax.Array:
        return mask.any()

    def region(self, mask: jax.Array) -> Region:
        return Region(mask, ~mask, tuple(axis for axis, n in enumerate(mask.shape) if n > 1))

    def value(self, _: jax.Array, tensor: jax.Array) -> Any:
        return self.values


class Job(NamedTuple):
    """One tensor to rewrite.

    Attributes:
        resets: in the order in which they are written.
        shard: the tensor's block.
        slots: the state that follows it.
        old: the weight before the step if `result` is an update, and None if it is the weight.
        result: what the step has made of the tensor so far.
        moments: the arrays of `slots`.
    """

    resets: Sequence[Reset]
    shard: Shard
    slots: Sequence[Slot]
    old: jax.Array | None
    result: jax.Array
    moments: list[Stored]

    @property
    def given(self) -> Any:
        return [reset.arrays for reset in self.resets], self.old

    @property
    def changing(self) -> Any:
        return self.result, self.moments


def weight(old: jax.Array | None, result: jax.Array) -> jax.Array:
    return result if old is None else (old.astype(result.dtype) + result).astype(old.dtype)


def as_result(old: jax.Array | None, value: Any) -> Any:
    """What leads to the weight `value`. To replace an update, not add to it, keeps a zero exact."""
    return value if old is None else jnp.asarray(value).astype(widen(old).dtype) - widen(old)


def rewritten(
    jobs: Mapping[str, Job], keep: ArrayLike | None, time: jax.Array | None
) -> tuple[dict[str, Any], jax.Array]:
    """By path, the new `Job.changing`; and how many broken weights no update could reset.

    A partial reset has kept the share `keep` of each weight.
    """

    def likeness(path: str) -> Hashable:
        job = jobs[path]
        recipes, slots = [x.recipe for x in job.resets], [(x.role, x.shape) for x in job.slots]
        return *recipes, *slots, job.shard, stacking.signature((job.given, job.changing))

    done: dict[str, Any] = {}
    stuck = jnp.zeros((), jnp.int32)
    for paths in stacking.sorts(jobs, likeness):
        first = jobs[paths[0]]
        rewrite = functools.partial(_rewrite, first, keep, time)
        if len(paths) > 1 and stacking.is_small(first.result, first.shard):
            parts, stuck = _as_a_stack(first, rewrite, [jobs[path] for path in paths], stuck)
            done |= dict(zip(paths, parts, strict=True))
            continue
        guarded = functools.partial(_if_it_happens, first, rewrite)
        shared = jax.jit(guarded) if len(paths) > 1 else guarded  # one trace for all
        for path in paths:
            done[path], stuck = shared(jobs[path].given, jobs[path].changing, stuck)
    return done, stuck


def _as_a_stack(
    like: Job, rewrite: Callable[..., Any], jobs: Sequence[Job], stuck: jax.Array
) -> tuple[list[Any], jax.Array]:
    def each(old: Any) -> Any:
        new, own = jax.vmap(rewrite)(given, old[0])
        return new, old[1] + own.sum(dtype=jnp.int32), stacking.indices(len(jobs))

    given, changing = stacking.stack([(job.given, job.changing) for job in jobs])
    happens = jax.vmap(functools.partial(_happens, like))(given)
    carried = changing, vary_like(stuck, given), stacking.indices(len(jobs))
    changed, stuck, at = conditionals.when(happens, each, carried)
    return stacking.unstack(changed, at), stuck


def _if_it_happens(
    like: Job, rewrite: Callable[..., Any], given: Any, changing: Any, stuck: jax.Array
) -> Any:
    def counted(old: Any) -> Any:
        new, own = rewrite(given, old[0])
        return new, old[1] + own

    return conditionals.when(_happens(like, given), counted, (changing, vary_like(stuck, given)))


def _happens(like: Job, given: Any) -> jax.Array:
    return jnp.stack([x.recipe.happens(own) for x, own in zip(like.resets, given[0], strict=True)])


def _rewrite(
    like: Job, keep: ArrayLike | None, time: jax.Array | None, given: Any, changing: Any
) -> Any:
    (each, old), (result, moments) = given, changing
    before, regions, stuck = weight(old, result), [], jnp.zeros((), jnp.int32)
    for (recipe, _), arrays in zip(like.resets, each, strict=True):
        regions.append(region := recipe.region(arrays))
        value = recipe.value(arrays, before)
        if keep is not None and rounding.is_narrow(before):  # A partial reset is a small pull.
            value = rounding.moved(before, value, time, "")
        value = region.cut(value)
        if old is not None:
            part = region.cut(old)
            value = jnp.where(jnp.isfinite(part), as_result(part, value), broken.STUCK)
            crossed = conditionals.any_of(region.cut(earlier.reset) for earlier in regions[:-1])
            stuck += broken.count(part, region.cut(region.reset) & ~crossed)
        result = region.put(value, result)
    context = regions, like.shard, (before, weight(old, result)), keep
    pairs = zip(like.slots, moments, strict=True)
    return (result, [mending.mend(slot, leaf, *context) for slot, leaf in pairs]), stuck
