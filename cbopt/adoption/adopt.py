"""`adopt_state`: the one way from any earlier state to a new transformation's."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import optax

from cbopt._core.paths import PyTree, leaf_paths, nearest, replace_leaves
from cbopt.adoption import arrays, leaf_lists, matching, packing
from cbopt.adoption.carrying import Carrier
from cbopt.adoption.parts import Entry, Part, below, parts_of
from cbopt.adoption.releases import is_method_state
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.moments.roles import Role

_MOMENTS = {"mu", "nu", "trace", "sum_of_squares"}
_SHOWN = 4


def adopt_state(
    tx: optax.GradientTransformation, params: PyTree, saved: Any, *, drop: Sequence[str] = ()
) -> optax.OptState:
    """`tx.init(params)`, filled with all that `saved` holds.

    Use it to open a state of an earlier release, to add or change a method in a running job, to go
    on with a model that has grown, or to change the optimizer's format. What `tx` has anew starts
    afresh, and its schedules go on from the saved count. What has no place in it is refused by
    name. If the utility has changed, units keep their ages and are rated anew, which is logged.

    A tensor grows at the end of its axes. Its old entries step as before, and its new ones get
    second moments like the larger of their peers'.

    Args:
        tx: any optax transformation.
        params: the parameters to go on with.
        saved: a state that is live, unpickled, or restored without a target by orbax or
            `flax.serialization`; or a list of its leaves, in order.
        drop: the paths in `saved` to give up, as the refusal names them.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> params, old = jnp.ones(2), optax.adamw(1e-3)
        >>> _, saved = old.update(jnp.array([2.5, -5.0]), old.init(params), params)
        >>> tx = cbopt.l2_init(cbopt.adamw(1e-3, state_dtype=jnp.bfloat16), strength=0.1)
        >>> state = cbopt.adopt_state(tx, jnp.ones(3), saved).inner_state
        >>> int(state.count), state.mu.tolist()
        (1, [0.25, -0.5, 0.0])
    """
    if not callable(getattr(tx, "init", None)):
        raise ValueError(
            f"tx must be an optax transformation, not a {type(tx).__name__}. The order is "
            "adopt_state(tx, params, saved)."
        )
    target = tx.init(params)
    by_name, saved = packing.unpacked(target), packing.unpacked(_as_tree(saved, target), target)
    new = parts_of(by_name)
    old = parts_of(saved, lambda part: any(matching.fits(part, x) for x in new))
    old = _without(old, [drop] if isinstance(drop, str) else drop)
    sources = matching.matched(old, new)

    @functools.cache
    def probed() -> dict[str, Role]:
        slots, paths = Follower(tx).slots(target, params, tensors, "typical"), leaf_paths(target)
        return {paths[slot.index]: slot.role for slot in slots}

    tensors = leaf_paths(params)
    carrier = Carrier(tensors, lambda path: probed().get(path))
    for part, source in sources.items():
        carrier.carry(source, part)
    count = _count_of(old, sources)
    counts = [part for part in new if "count" in part.fields and not is_method_state(part.kind)]
    for part in counts if count is not None else ():
        goes_on = part in sources or part.is_clock or "hyperparams" in part.names
        if goes_on and (place := part.fields["count"][""]).path not in carrier.arrays:
            carrier.arrays[place.path] = arrays.placed(count, place.array)
    has_count = any(part.fields["count"][""].path in carrier.arrays for part in counts)

    def is_kept(entry: Entry) -> bool:
        """Whether it is one more copy of the run's count."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in (entry.array, count))
        return has_count and count is not None and (is_traced or bool((entry.array == count).all()))

    lost = [
        (entry.path, _advice(name, rest, tensors))
        for entry, name, rest in carrier.lost
        if name != "count" or (counts and not is_kept(entry))
    ]
    for part in (part for part in old if part not in sources.values()):
        names = [
            n for n, x in part.fields.items() if n != "count" or "" not in x or not is_kept(x[""])
        ]
        lost += [(below(part.path, name), "") for name in names]
    _refuse_losses(lost)
    _refuse_gaps(new, sources, bool(drop))
    if carrier.restarted:
        logging.getLogger("cbopt").warning(
            "adopt_state starts these afresh, since what they describe has changed: %s",
            _listed(carrier.restarted),
        )
    assert carrier.arrays.keys() <= set(leaf_paths(by_name))
    return packing.packed(replace_leaves(by_name, carrier.arrays), target)


def _as_tree(saved: Any, target: optax.OptState) -> PyTree:
    # A TrainState or an nnx.Optimizer. Its other fields are the trainer's, and stay with it.
    names = set(saved) if isinstance(saved, Mapping) else getattr(saved, "__dict__", {}).keys()
    if {"opt_state", "step"} <= names:
        saved = saved["opt_state"] if isinstance(saved, Mapping) else saved.opt_state
    return leaf_lists.named(saved, target) if leaf_lists.is_leaf_list(saved) else saved


def _without(parts: list[Part], drop: Sequence[str]) -> list[Part]:
    def covers(path: str, entry: Entry) -> bool:
        return f"{entry.path}/".startswith(f"{path}/")

    entries = [entry for part in parts for entry in part.entries]
    for path in drop:
        if not any(covers(path, entry) for entry in entries):
            raise ValueError(
                f"drop names {path!r}, but saved has nothing there. Its nearest paths are "
                f"{nearest(str(path), [entry.path for entry in entries])}."
            )

    def kept(part: Part) -> Part:
        fields = {
            name: {r: x for r, x in field.items() if not any(covers(path, x) for path in drop)}
            for name, field in part.fields.items()
        }
        return dataclasses.replace(part, fields={name: x for name, x in fields.items() if x})

    return [part for part in map(kept, parts) if part.fields]


def _count_of(old: list[Part], sources: Mapping[Part, Part]) -> Any:
    """The steps that the saved optimizer has taken, or else its first schedule."""
    own = [source for part, source in sources.items() if not is_method_state(part.kind)]
    parts = [part for part in old if part.is_clock or part in own]
    counts = (part.fields.get("count", {}) for part in sorted(parts, key=lambda x: x.is_clock))
    return next((count[""].array for count in counts if "" in count), None)


def _advice(field: str, rest: str, tensors: Sequence[str]) -> str:
    if field == "nu_max" and rest in tensors:
        return "Set amsgrad=True to keep AMSGrad's maxima. "
    if field in _MOMENTS and rest not in tensors:
        return f"params has no such leaf; its nearest paths are {nearest(rest, tensors)}. "
    return ""


def _refuse_losses(lost: list[tuple[str, str]]) -> None:
    if lost:
        paths = [path for path, _ in lost]
        raise ValueError(
            f"saved holds {_listed(paths)}, which would be lost: the new state has no place for "
            f"that. {max(advice for _, advice in lost)}Keep in tx and params what it belongs to, "
            f"or give it up with drop={paths}."
        )


def _refuse_gaps(new: list[Part], sources: Mapping[Part, Part], has_dropped: bool) -> None:
    """A run whose optimizer would start anew as a whole is most likely the wrong one."""
    optimizers = [part for part in new if part.fields.keys() & _MOMENTS]
    if optimizers and not has_dropped and not any(part in sources for part in optimizers):
        part = optimizers[0]
        raise ValueError(
            f"saved holds nothing for {part.kind.__name__ if part.kind else part.path}, so there "
            "is no run to go on from. Pass the state of the same optimizer, or use tx.init(params)."
        )


def _listed(paths: Sequence[str]) -> str:
    more = len(paths) - _SHOWN
    return ", ".join(map(repr, paths[:_SHOWN])) + f" and {more} more" * (more > 0)
