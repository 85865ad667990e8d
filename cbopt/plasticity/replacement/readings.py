"""Checks the `activations` argument, and turns it into signals."""

from collections.abc import Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.meshes import replicated
from cbopt.units.layout import Group
from cbopt.units.stats import ActivationStats, activation_stats


def checked_stats(
    activations: Any, groups: Mapping[str, Group], known: Set[str], method: str
) -> dict[str, ActivationStats]:
    """One replicated `ActivationStats` of the right shape for each group.

    `known` are the names of the groups of all the methods that get these activations.
    """
    if activations is None:
        raise ValueError(
            f"{method} needs activations: call tx.update(grads, state, params, activations=stats) "
            "with the statistics from cbopt.observe. If you do, something on the way drops them: "
            "use cbopt.linen.TrainState for flax's, and cbopt.accumulate for optax.MultiSteps. In "
            "a loop that you cannot change, utility='gradient' needs no activations."
        )
    if not isinstance(activations, Mapping) or not set(groups) <= set(activations) <= known:
        got = (
            sorted(activations) if isinstance(activations, Mapping) else type(activations).__name__
        )
        raise ValueError(
            f"activations must be a mapping with one entry for each group, {list(groups)}; got "
            f"{got}. Give cbopt.observe the same units as {method}."
        )
    return {name: group_stats(activations[name], name, x.shape) for name, x in groups.items()}


def group_stats(given: Any, name: str, shape: tuple[int, ...]) -> ActivationStats:
    """The entry of `activations` for a group of units with this name and shape."""
    is_raw = hasattr(given, "shape")
    if is_raw and not shape[:-1] and given.shape[-1:] == shape:
        given = activation_stats(given)
    if not isinstance(given, ActivationStats):
        got = f"an array of shape {given.shape}" if is_raw else f"a {type(given).__name__}"
        raise ValueError(
            f"activations[{name!r}] must be an array with its {shape[-1]} units last, or "
            f"cbopt.ActivationStats; got {got}. For another layout, and for stacked units, pass "
            "cbopt.activation_stats(h, axis=..., block=..., stack=...)."
        )
    if any(jnp.shape(field) != shape for field in given):
        raise ValueError(
            f"The statistics in activations[{name!r}] have shape {jnp.shape(given.sum)}, "
            f"but the group's units {shape}. Check axis, block and stack in "
            "cbopt.activation_stats. Sum the statistics over any axis that vmap or scan added, "
            "and all_gather them where shard_map splits the units."
        )
    return ActivationStats(*(replicated(jnp.asarray(field, jnp.float32)) for field in given))


def activation_signal(name: str, stats: ActivationStats) -> jax.Array:
    """The signal `mean`, `magnitude` or `active` in one batch. NaN if nothing was counted."""
    return {"mean": stats.sum, "magnitude": stats.abs_sum, "active": stats.active}[
        name
    ] / stats.count


def deviation(stats: ActivationStats, centre: jax.Array) -> jax.Array:
    """The root mean square distance from `centre`."""
    mean = stats.sum / stats.count
    # The variance of one value is zero, but the root would magnify its rounding error.
    variance = jnp.maximum(stats.square_sum / stats.count - mean**2, 0) * (stats.count > 1).astype(
        mean.dtype
    )
    return jnp.sqrt(variance + (mean - centre) ** 2)
