"""`reset_units`: replaces the units that the caller has chosen, once."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt._core.validation import check_choice
from cbopt.plasticity import nesting, pipeline
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.reset import fresh as fresh_weights
from cbopt.plasticity.reset import noise, slices
from cbopt.plasticity.reset.frozen import check_trained
from cbopt.plasticity.reset.units import Chosen, unit_resets
from cbopt.plasticity.step import Step
from cbopt.units.binding import Networks, bind, candidates
from cbopt.units.layout import Group


def reset_units(
    tx: optax.GradientTransformation,
    params: PyTree,
    state: optax.OptState,
    units: Networks,
    chosen: Mapping[str, ArrayLike],
    *,
    key: jax.Array,
    moments: Moments = "typical",
    fresh: PyTree | None = None,
    initial: fresh_weights.Initial | None = None,
) -> tuple[PyTree, optax.OptState]:
    """Replaces the chosen units between two steps, and returns `(params, state)`.

    Their incoming weights are redrawn and their outgoing weights zeroed, as by
    `continual_backprop`. The optimizer's moments follow, and so do the anchors, averages and ages
    of all methods in `tx`. It works inside `jit`.

    Args:
        tx: the transformation that you train with. It needs no method of cbopt's.
        params: the parameters.
        state: the state of `tx`.
        units: the groups of units, from `cbopt.find_units` or declared with `cbopt.Units`.
        chosen: for some of the groups, by name, a mask with a flag for each unit.
        key: the random key for fresh weights.
        moments: as in `continual_backprop`.
        fresh: as in `continual_backprop`.
        initial: as in `continual_backprop`. Without it or `fresh`, new weights have the spread of
            the present ones, or variance 1 / fan-in if those are far larger.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params, tx = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}, optax.adam(0.1)
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> dead, key = {"hidden": jnp.array([False, True, False])}, jax.random.key(0)
        >>> params, state = cbopt.reset_units(tx, params, tx.init(params), units, dead, key=key)
        >>> params["w2"].ravel().tolist()
        [1.0, 0.0, 1.0]
    """
    noise.check_key(key)
    check_choice(("typical", "zero", "keep"), moments=moments)
    fresh_weights.check_source(fresh, initial)
    masks, groups = _checked(chosen, bind(candidates(units), params))
    seed = noise.seed_from(key)
    kept = fresh_weights.remember(groups, leaves_by_path(params), fresh, initial, seed)
    sources = {name: _as_source(source) for name, source in kept.items()}

    def reset(step: Step) -> Step:
        check_trained(groups, step.frozen)
        resets = unit_resets(groups, masks, sources, seed, step, takes_one=lambda group: False)
        return slices.reset(step, resets, moments)

    tx = nesting.checked_inner(tx, "tx")
    return (pipeline.nest_of(tx) or pipeline.Nest((), tx)).between_steps(params, state, reset)


def _checked(
    chosen: Any, groups: Mapping[str, Group]
) -> tuple[dict[str, Chosen], dict[str, Group]]:
    """The masks, and the groups that have one."""
    if not isinstance(chosen, Mapping) or not chosen:
        raise ValueError(f"chosen must map some of the groups {list(groups)} to masks.")
    masks = {}
    for name, given in chosen.items():
        if name not in groups:
            raise ValueError(
                f"There is no group {name!r}. The nearest are {nearest(name, groups)}."
            )
        mask = jnp.asarray(given)
        if (mask.shape, mask.dtype) != (groups[name].shape, jnp.bool_):
            raise ValueError(
                f"chosen[{name!r}] must be a mask of bools with the shape {groups[name].shape}; "
                f"got {mask.dtype} with {mask.shape}. For indices, pass "
                f"jnp.zeros({groups[name].shape}, bool).at[indices].set(True)."
            )
        masks[name] = Chosen(mask[None], np.uint32(0))
    return masks, {name: group for name, group in groups.items() if name in masks}


def _as_source(source: fresh_weights.Spread | jax.Array) -> Any:
    if not isinstance(source, fresh_weights.Spread):
        return source
    table = fresh_weights.packed([source])
    return fresh_weights.PackedSpread(table, np.uint32(0), source.mean.shape)
