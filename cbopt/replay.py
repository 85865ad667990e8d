"""`reservoir`: a memory of past examples, for replay."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from cbopt._core.meshes import beside, vary_like
from cbopt._core.paths import PyTree, leaf_paths
from cbopt._core.validation import check_count, is_traced
from cbopt.plasticity.reset import noise


class Reservoir(NamedTuple):
    """What `reservoir` returns.

    Attributes:
        examples: a tree like a batch, with a row for each slot. Slots fill in order.
        seen: the number of examples so far, as its high and low 32 bits.
        seed: the state of the random choices.
    """

    examples: PyTree
    seen: jax.Array
    seed: jax.Array

    def mix(self, batch: PyTree, replayed: int | None = None) -> tuple[PyTree, "Reservoir"]:
        """The batch with old examples after its own, and the memory that has seen it.

        Args:
            batch: any number of examples, even none, of the form that the memory was made for.
            replayed: how many old examples to append. The default is as many as the batch has.
                They are drawn with replacement. While there are no old ones, as in the first step,
                they are drawn from this batch. If that is empty too, it is an error, under `jit` as
                well.
        """
        batch, count = _checked(batch, self.examples)
        replayed = count if replayed is None else replayed
        check_count(0, replayed=replayed)
        capacity = len(jax.tree.leaves(self.examples)[0])
        seed, store_seed, draw_seed = noise.split(self.seed, 3)
        if replayed and not count:
            draw_seed = _unless_unfilled(self.seen, draw_seed)
        slots = _slots(self.seen, count, capacity, noise.as_key(store_seed))
        examples = jax.tree.map(lambda old, new: _stored(old, slots, new), self.examples, batch)
        seen = jnp.stack(_plus(self.seen, jnp.uint32(count)))
        # To read before writing, XLA would copy the whole memory.
        before, after = _filled(self.seen, capacity), _filled(seen, capacity)
        drawn = _draw(slots, before, after, replayed, noise.as_key(draw_seed))
        mixed = jax.tree.map(lambda new, kept: _appended(new, kept, drawn), batch, examples)
        return mixed, Reservoir(examples, seen, seed)


def reservoir(batch: PyTree, *, capacity: int, key: jax.Array) -> Reservoir:
    """An empty memory, in which every example that it has seen is equally likely to be.

    `batch, memory = memory.mix(batch)` stores a batch, and appends as many old examples, or
    `replayed=n` of them. The memory is a tree of arrays: carry it through `jit` and `scan`, and
    save it with the optimizer's state. When it is donated, a step's cost does not depend on the
    capacity. On a mesh every device holds all slots, and other axes are split as in the batch.

    Args:
        batch: a tree of arrays, or of their shapes, with examples along the first axis. It gives
            the form alone, and is not stored.
        capacity: the number of examples to keep.
        key: the random key for what is kept and replayed.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> first, second = {"y": jnp.array([1, 1])}, {"y": jnp.array([2, 2])}
        >>> memory = cbopt.reservoir(first, capacity=100, key=jax.random.key(0))
        >>> _, memory = memory.mix(first)
        >>> batch, memory = memory.mix(second, replayed=3)
        >>> batch["y"].tolist()
        [2, 2, 1, 1, 1]

    Reference:
        Vitter, Random sampling with a reservoir, 1985 (Algorithm R). Chaudhry et al., On tiny
        episodic memories in continual learning, 2019.
    """
    check_count(1, capacity=capacity)
    noise.check_key(key)
    _count(batch)
    _check_room(batch, capacity)
    examples = jax.tree.map(lambda x: _empty(x, capacity), batch)
    memory = Reservoir(examples, jnp.zeros(2, jnp.uint32), noise.seed_from(key))
    return beside(batch, vary_like(memory, (batch, key)))


def _unless_unfilled(seen: jax.Array, seed: jax.Array) -> jax.Array:
    """`seed`, once it is known that there is something to draw. Else zeros would be replayed."""

    def checked(seen: Any, seed: Any) -> Any:
        if not np.any(seen, -1).all():
            raise ValueError(
                "This batch is empty, and so is the memory, which has nothing to replay. Skip the "
                "step until the first examples come, or pass replayed=0."
            )
        return seed

    if not is_traced(seen):
        return checked(seen, seed)
    shape = jax.ShapeDtypeStruct(seed.shape, seed.dtype)
    return jax.pure_callback(checked, shape, seen, seed, vmap_method="broadcast_all")


def _plus(seen: jax.Array, more: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The two words of seen + more. JAX has no 64-bit integers unless they are turned on."""
    low = seen[1] + more
    return seen[0] + (low < more).astype(jnp.uint32), low


def _filled(seen: jax.Array, capacity: int) -> jax.Array:
    return jnp.where(seen[0] > 0, capacity, jnp.minimum(seen[1], capacity)).astype(jnp.int32)


def _slots(seen: jax.Array, count: int, capacity: int, key: jax.Array) -> jax.Array:
    """Each example's slot, or `capacity` for none, as if they had come one at a time."""

    def number(high: jax.Array, low: jax.Array) -> jax.Array:
        return high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)

    chance_key, slot_key = jax.random.split(key)
    high, earlier = _plus(seen, jnp.arange(count, dtype=jnp.uint32))
    # A uniform float32 is a multiple of 2⁻²³, which would soon overstate capacity/n.
    chance = number(*jax.random.bits(chance_key, (2, count), jnp.uint32)) * 2.0**-64
    is_kept = chance * (number(high, earlier) + 1) < float(capacity)
    slots = jnp.where(is_kept, jax.random.randint(slot_key, (count,), 0, capacity, "i4"), capacity)
    slots = jnp.where((high == 0) & (earlier < capacity), earlier.astype(jnp.int32), slots)
    # Of several for one slot the last stays. A scatter promises no order, nor one for all leaves.
    order = jnp.argsort(slots, stable=True)
    is_last = slots[order] != jnp.append(slots[order], jnp.int32(capacity))[1:]
    return slots.at[order].set(jnp.where(is_last, slots[order], capacity))


def _draw(
    written: jax.Array, before: jax.Array, after: jax.Array, count: int, key: jax.Array
) -> jax.Array:
    """Slots that were filled before and not written now; if there are none, any filled ones."""
    is_taken = written < before
    old = before - is_taken.sum(dtype=jnp.int32)
    ranks = jax.random.randint(key, (count,), 0, jnp.where(old > 0, old, after), jnp.int32)
    # The old slot of a given rank lies beyond each taken one that has no more old slots below it.
    taken = jnp.sort(written)
    below = jnp.where(taken < before, taken - jnp.arange(len(taken), dtype=jnp.int32), before)
    skipped = jnp.searchsorted(below, ranks, side="right", method="sort").astype(jnp.int32)
    return jnp.where(old > 0, ranks + skipped, ranks)


def _explicit(x: Any) -> NamedSharding | None:
    """Its sharding on an Explicit mesh, where indexing has to be told the result's."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _all_rows(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec(None, *tuple(sharding.spec)[1:]))


def _stored(kept: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
    kept = jnp.asarray(kept)
    if sharding := _explicit(kept):
        new = jax.sharding.reshard(new, _all_rows(sharding))
    return kept.at[slots].set(new, mode="drop", out_sharding=sharding)


def _appended(new: jax.Array, kept: jax.Array, drawn: jax.Array) -> jax.Array:
    if not (sharding := _explicit(new)):
        return jnp.concatenate([new, kept[drawn]])
    old = kept.at[drawn].get(out_sharding=_all_rows(sharding))
    both = jnp.concatenate([jax.sharding.reshard(new, _all_rows(sharding)), old])
    return jax.sharding.reshard(both, sharding)


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)


def _empty(x: Any, capacity: int) -> jax.Array:
    shape = (capacity, *x.shape[1:])
    if isinstance(x, jax.core.Tracer):
        sharding = _explicit(x)
        return jnp.zeros(shape, x.dtype, out_sharding=sharding and _all_rows(sharding))
    sharding = getattr(x, "sharding", None)
    is_placed = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)
    return jnp.zeros(shape, _dtype(x), device=_all_rows(sharding) if is_placed else None)  # type: ignore[arg-type]


def _count(batch: PyTree) -> int:
    """The number of examples."""
    lengths = {}
    for path, x in zip(leaf_paths(batch), jax.tree.leaves(batch), strict=True):
        is_text = getattr(getattr(x, "dtype", None), "kind", "f") in "OSUMm"
        if not getattr(x, "shape", ()) or is_text:
            raise ValueError(
                "Every leaf of a batch must be an array of numbers, with examples along its first "
                f"axis; {path or 'the batch'!r} is {x!r}. Leave it out, or give each example one."
            )
        lengths[path] = x.shape[0]
    if len(set(lengths.values())) != 1:
        raise ValueError(
            "A batch needs equally many examples along each array's first axis; this one has "
            f"{lengths or 'no arrays'}."
        )
    return max(lengths.values())


def _checked(batch: PyTree, examples: PyTree) -> tuple[PyTree, int]:
    count = _count(batch)
    given, wanted = jax.tree.structure(batch), jax.tree.structure(examples)
    if given != wanted:  # type: ignore[operator]
        raise ValueError(f"This memory is for batches like {wanted}; got {given}.")
    batch = jax.tree.map(jnp.asarray, batch)
    for path, new, kept in zip(
        leaf_paths(batch), *map(jax.tree.leaves, (batch, examples)), strict=True
    ):
        if (new.shape[1:], new.dtype) != (kept.shape[1:], kept.dtype):
            raise ValueError(
                f"This memory's examples of {path or 'the batch'!r} are {kept.dtype} of shape "
                f"{kept.shape[1:]}; got {new.dtype} of shape {new.shape[1:]}. Pad or cast them, "
                "or make the memory from a batch like this one."
            )
    return batch, count


def _check_room(batch: PyTree, capacity: int) -> None:
    """The system would kill the process without a word, once enough slots had been filled."""
    import psutil

    each = sum(math.prod(x.shape[1:]) * _dtype(x).itemsize for x in jax.tree.leaves(batch))
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in jax.local_devices()]
    room = (sum(limits) if all(limits) else psutil.virtual_memory().total) * jax.process_count()
    if each * capacity > room:
        raise ValueError(
            f"capacity={capacity} needs {each * capacity / 1e9:.3g} GB, and the devices have "
            f"{room / 1e9:.3g} in all. Lower it, or store the examples in a narrower dtype."
        )
