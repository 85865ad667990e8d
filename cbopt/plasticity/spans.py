"""Between a tensor's entries and its units: sums one way, masks the other."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cbopt.plasticity.shards import Shard
from cbopt.units.layout import Span


def unit_magnitudes(
    spans: Sequence[Span], tensor: Callable[[str], jax.Array], shards: Mapping[str, Shard]
) -> jax.Array:
    """Σ|x| over each unit's entries in all the spans, in float32."""
    return unit_sums(spans, lambda path: jnp.abs(tensor(path).astype(jnp.float32)), shards)


def unit_sums(
    spans: Sequence[Span], tensor: Callable[[str], jax.Array], shards: Mapping[str, Shard]
) -> jax.Array:
    """Σx over each unit's entries in all the spans."""
    totals = []
    for span in spans:
        kept = (*span.stack, span.axis)
        sums = shards[span.path].whole_sum(tensor(span.path), kept)
        sums = jnp.moveaxis(sums, kept, range(len(kept)))
        sums = sums.reshape(*span.stack_shape, -1)[..., span.start : span.stop]
        sums = sums.reshape(*span.stack_shape, span.repeats, span.size, span.block)
        totals.append(sums.sum((-3, -1)))
    return sum(totals[1:], totals[0])


def entry_mask(span: Span, units: jax.Array, shard: Shard) -> jax.Array:
    """Each unit's flag or number at its entries, as an array that broadcasts against the tensor."""
    mask = jnp.tile(jnp.repeat(units, span.block, axis=-1), span.repeats)
    outside = (span.start, span.shape[span.axis] - span.stop)
    mask = jnp.pad(mask, [(0, 0)] * len(span.stack) + [outside])
    kept = (*span.stack, span.axis)
    others = tuple(axis for axis in range(len(span.shape)) if axis not in kept)
    return shard.local(jnp.expand_dims(mask.transpose(*np.argsort(kept)), others))
