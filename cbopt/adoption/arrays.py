"""One saved array, in the format, the size and the place of a new one."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.blocks import Blocks
from cbopt._core.leaves import Stored
from cbopt._core.meshes import replicated
from cbopt.adoption.parts import Entry
from cbopt.optimizers import formats
from cbopt.plasticity.shards import put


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


def rearranged(
    field: str, saved: Entry, new: Entry, rows: Mapping[int, np.ndarray], is_mean_square: bool
) -> jax.Array:
    """The saved values in their new places. Axes that are not in `rows` have grown at the end."""
    values, fresh = replicated(read(field, saved)), read(field, new)
    is_old = jnp.ones((1,) * values.ndim, bool)
    for axis, (before, after) in enumerate(zip(values.shape, fresh.shape, strict=True)):
        if axis not in rows and before == after:
            continue
        sources = rows.get(axis, np.where(np.arange(after) < before, np.arange(after), -1))
        has_source = np.expand_dims(sources >= 0, [x for x in range(values.ndim) if x != axis])
        taken = jnp.take(values, np.maximum(sources, 0), axis)
        if is_mean_square and not has_source.all():
            taken = jnp.where(has_source, taken, _usual(values, axis))
        values, is_old = taken, is_old & has_source
    values = placed(values, fresh)
    return put(is_old, values, jnp.maximum(values, fresh) if is_mean_square else fresh)


def usual_square(peers: Iterable[tuple[str, Entry]]) -> jax.Array:
    """A mean square for a new tensor, from the saved ones and their fields' names."""
    values = (read(field, entry) for field, entry in peers)
    means = [replicated(jnp.where(jnp.isfinite(x), x, 0).mean()) for x in values]
    return _usual(jnp.stack(means), 0)[0]


def filled(field: str, square: jax.Array, new: Entry) -> jax.Array:
    fresh = read(field, new)
    return jnp.maximum(fresh, placed(jnp.full(fresh.shape, square), fresh))


@functools.partial(jax.jit, static_argnums=1)
def _usual(squares: jax.Array, axis: int) -> jax.Array:
    """The median of those that have had a gradient.

    Too small a mean square lengthens Adam's steps a few times at most, and briefly. Too large a one
    shortens them without limit and for thousands of steps, so a few busy peers must not set it.
    """
    peers = jnp.where(jnp.isfinite(squares) & (squares > 0), squares, jnp.nan)
    medians = jnp.nanmedian(peers, axis, keepdims=True)
    return jnp.nan_to_num(jnp.where(jnp.isnan(medians), jnp.nanmedian(medians), medians))


def are_equal(one: Any, other: Any) -> bool | None:
    """`None` if that cannot be seen while they are traced."""
    if jnp.shape(one) != jnp.shape(other):
        return False
    if any(isinstance(x, jax.core.Tracer) for x in (one, other)):
        return None
    with jax.ensure_compile_time_eval():
        return bool((one == other).all())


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
