"""What is summed over the examples: small, whatever the batch and the width, and additive."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree
from cbopt.units.layout import Group
from cbopt.units.observing import taps
from cbopt.units.observing.marks import Mark
from cbopt.units.observing.observe import tapped
from cbopt.units.observing.operations import Context
from cbopt.units.observing.taps import Mask, Tap
from cbopt.units.program import grids
from cbopt.units.program.tracing import trace
from cbopt.units.stats import ActivationStats

MOST_FEATURES = 256
"""A wider layer's rank is that of this many of its features, evenly spaced."""


class LayerSums(NamedTuple):
    """`gram` is HᵀH for each copy in the stack, or `None` where examples are routed.

    Activations that are not finite count as zeros, and `nonfinite` says how many there were.
    """

    stats: ActivationStats
    saturated: ActivationStats
    nonfinite: ActivationStats
    gram: jax.Array | None


class OutputSums(NamedTuple):
    examples: jax.Array
    squares: jax.Array
    saturated: jax.Array
    nonfinite: jax.Array


Sums = tuple[dict[str, LayerSums], list[OutputSums]]


def summed(
    fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...], groups: Mapping[str, Group]
) -> Sums:
    def measure(h: jax.Array, mark: Mark, origin: int, features: set[int], mask: Mask) -> Tap:
        is_lost = ~jnp.isfinite(h)
        h = jnp.where(is_lost, 0, h)
        tap = taps.measure(h, mark, origin, features, mask)
        # An adapter's units are linear, and `h` is not theirs but their input.
        saturated, nonfinite = (
            taps.measure(
                (flag & (mark.factor is None)).astype(h.dtype), mark, origin, features, mask
            ).sums
            for flag in (_at_bound(h), is_lost)
        )
        gram = _gram(h, mark.units, groups[str(mark.group)].size) if mark.is_static else None
        return dataclasses.replace(tap, sums=LayerSums(tap.sums, saturated, nonfinite, gram))  # type: ignore[arg-type]

    program = trace(fn, (params, *args), {}, abstract=False)
    values, by_group = tapped(program, groups, Context(dict.fromkeys(groups, Mask(None)), measure))
    layers = {name: _pooled(groups[name], found) for name, found in by_group.items() if found}
    return layers, [*map(_of_output, predictions(values[: program.returned]))]


def predictions(outputs: Sequence[Any]) -> list[jax.Array]:
    return [y for y in outputs if hasattr(y, "dtype") and jnp.issubdtype(y.dtype, jnp.floating)]


def is_masked(y: jax.Array) -> jax.Array:
    """Logits that rule a choice out: −∞, or a number such as −1e4 or −1e9 far below the best."""
    best = jnp.abs(y.max(-1, keepdims=True) if y.ndim > 1 else y)
    # Padding may rule out every choice.
    return ((y < -9e3) & (y < -100 * best)) | (y < -9e8)


def _at_bound(x: jax.Array) -> jax.Array:
    return (jnp.abs(x) >= 0.99) & (jnp.abs(x) <= 1)


def _gram(h: jax.Array, units: np.ndarray, size: int) -> jax.Array | None:
    kept, copies = sorted(grids.varying(units)), _copies(units, size)
    columns = [np.flatnonzero((units.ravel() - 1) // size == copy) for copy in copies]
    if len({len(each) for each in columns}) != 1:
        return None
    width = len(columns[0])
    sample = np.stack(columns)[:, np.linspace(0, width - 1, min(width, MOST_FEATURES)).astype(int)]
    features = jnp.moveaxis(replicated(jax.lax.stop_gradient(h)), kept, range(len(kept)))
    x = features.reshape(units.size, -1)[sample].astype(jnp.float32)
    return jnp.einsum("cie,cje->cij", x, x, precision="highest")


def _copies(units: np.ndarray, size: int) -> list[int]:
    """The copies of a stack that `units` has units of, in their order there."""
    return list(dict.fromkeys(((units[units > 0] - 1) // size).tolist()))


def _pooled(group: Group, found: Sequence[Any]) -> LayerSums:
    stats, saturated, nonfinite = (
        taps.pool(group, [dataclasses.replace(tap, sums=tap.sums[field]) for tap in found])
        for field in (0, 1, 2)
    )
    # Readers may lay the features out differently, so each copy takes its first.
    grams: dict[int, jax.Array] = {}
    for tap in (tap for tap in found if tap.sums.gram is not None):
        stacked = tap.sums.gram.reshape(-1, *tap.sums.gram.shape[-2:])
        for index, copy in enumerate(_copies(tap.mark.units, group.size)):
            grams.setdefault(copy, stacked[index])
    if len(grams) < math.prod(group.shape[:-1]) or len({g.shape for g in grams.values()}) > 1:
        return LayerSums(stats, saturated, nonfinite, None)
    gram = jnp.stack([grams[copy] for copy in sorted(grams)])
    return LayerSums(stats, saturated, nonfinite, gram.reshape(*group.shape[:-1], *gram.shape[1:]))


def _of_output(y: jax.Array) -> OutputSums:
    y = jnp.asarray(jax.lax.stop_gradient(y), jnp.float32)
    y = y[..., None] if y.ndim < 2 else y
    counts = ~is_masked(y)
    is_finite = (jnp.isfinite(y) | ~counts).all(-1)
    counts &= is_finite[..., None]
    y = jnp.where(counts, y, 0)
    # One choice that is left is no sign of certainty.
    is_certain = (jax.nn.softmax(y, where=counts).max(-1) > 0.99) & (counts.sum(-1) > 1)
    is_squashed = (jnp.abs(y) <= 1).all() & _at_bound(y).any(-1)
    return OutputSums(
        jnp.float32(is_certain.size),
        jnp.sum(jnp.square(y).sum(-1) / jnp.maximum(counts.sum(-1, dtype=jnp.float32), 1)),
        (is_certain | is_squashed).sum(dtype=jnp.float32),
        (~is_finite).sum(dtype=jnp.float32),
    )
