"""One saved array, in the format, the size and the place of a new one."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.blocks import Blocks
from cbopt._core.leaves import Stored
from cbopt._core.meshes import replicated
from cbopt.adoption.parts import Entry
from cbopt.optimizers import formats
from cbopt.plasticity.shards import put

# Too large a second moment only slows a new entry for a while. Too small a one throws it far.
_QUANTILE = 0.9


def is_within(saved: Entry, new: Entry) -> bool:
    old, shape = saved.array.shape, new.array.shape
    return len(old) == len(shape) and all(a <= b for a, b in zip(old, shape, strict=True))


def is_same_size(saved: Entry, new: Entry) -> bool:
    return _is_key_data(saved, new) or saved.array.shape == new.array.shape


def converted(field: str, saved: Entry, new: Entry, is_coded: bool) -> dict[str, Any]:
    """By path, the arrays for `new`. `is_coded` says that its owner has cbopt's formats."""
    if _is_key_data(saved, new):
        key = jax.random.wrap_key_data(saved.array, impl=jax.random.key_impl(new.array))
        return {new.path: placed(key, new.array)}
    if saved.scales is not None and new.scales is not None:
        pairs = (saved, new), (saved.scales, new.scales)
        return {to.path: placed(old.array, to.array) for old, to in pairs}
    if saved.array.dtype == new.array.dtype:
        return {new.path: placed(saved.array, new.array)}
    return written(field, read(field, saved), new, is_coded)


def grown(field: str, saved: Entry, new: Entry, is_second_moment: bool) -> jax.Array:
    """The saved values, followed along each axis by those of the new entries."""
    old, fresh = replicated(read(field, saved)), read(field, new)
    widths = [(0, b - a) for a, b in zip(old.shape, fresh.shape, strict=True)]
    is_old = jnp.pad(jnp.ones(old.shape, bool), widths)
    if not is_second_moment:
        return put(is_old, placed(jnp.pad(old, widths), fresh), fresh)
    for axis, (_, more) in enumerate(widths):
        if more:
            peers = jnp.where(jnp.isfinite(old), old, 0)
            usual = jnp.maximum(jnp.quantile(peers, _QUANTILE, axis, keepdims=True), peers.mean())
            old = jnp.concatenate([old, jnp.repeat(usual, more, axis)], axis)
    values = placed(old, fresh)
    return put(is_old, values, jnp.maximum(values, fresh))


def like_others(field: str, others: Iterable[Entry], new: Entry) -> jax.Array:
    """A second moment for a new tensor, from those of the saved ones."""
    values = (read(field, entry) for entry in others)
    means = jnp.stack([replicated(jnp.where(jnp.isfinite(x), x, 0).mean()) for x in values])
    fresh = read(field, new)
    return jnp.maximum(fresh, placed(jnp.full(fresh.shape, jnp.quantile(means, _QUANTILE)), fresh))


def read(field: str, entry: Entry) -> jax.Array:
    if entry.scales is None and not jnp.issubdtype(entry.array.dtype, jnp.floating):
        return jnp.asarray(entry.array)
    return formats.read(field, _stored(entry))


def written(field: str, values: jax.Array, new: Entry, is_coded: bool) -> dict[str, Any]:
    if not is_coded or (new.scales is None and not jnp.issubdtype(new.array.dtype, jnp.floating)):
        return {new.path: placed(values, new.array)}
    arrays = jax.tree.leaves(formats.write(field, values, _stored(new)))
    places = [new] if new.scales is None else [new, new.scales]
    return {to.path: placed(x, to.array) for x, to in zip(arrays, places, strict=True)}


def placed(values: Any, like: jax.Array) -> jax.Array:
    # A copy, so that donating the new state does not delete the saved one.
    values = jnp.array(values, like.dtype)
    if isinstance(like, jax.core.Tracer):
        return put(True, values, like) if any(jax.typeof(like).sharding.spec) else values
    return jax.device_put(values, like.sharding) if getattr(like, "committed", False) else values


def _stored(entry: Entry) -> Stored:
    array = jnp.asarray(entry.array)
    return array if entry.scales is None else Blocks(array, jnp.asarray(entry.scales.array))


def _is_key_data(saved: Entry, new: Entry) -> bool:
    return saved.array.dtype == jnp.uint32 and jnp.issubdtype(new.array.dtype, jax.dtypes.prng_key)
