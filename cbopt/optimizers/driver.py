"""The driver: makes an optax transformation of a rule for one leaf."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from cbopt import clipping, kernels
from cbopt._core import meshes, stepping, trees, validation
from cbopt._core.leaves import Adjustment, Leaf, Scalar, Stepped
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.rounding import Dither, is_narrow
from cbopt.optimizers import states
from cbopt.optimizers.formats import Format, Rounding
from cbopt.optimizers.rule import Rule, step_all


def optimizer(
    rule: Rule,
    *,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: Scalar,
    mask: trees.Mask | None,
    clip: optax.GradientTransformation | None,
    state_dtype: DTypeLike | None,
    rounding: Rounding | None,
    **hyperparameters: Any,
) -> optax.GradientTransformationExtraArgs:
    """`rule` over whole trees. `hyperparameters` go to `rule.coefficients`, already checked."""
    validation.check_schedule(validation.NONNEGATIVE, learning_rate=learning_rate)
    validation.check(validation.NONNEGATIVE, weight_decay=weight_decay)
    if clip is not None and not isinstance(clip, optax.GradientTransformation):
        raise ValueError(
            "clip must be a transformation, such as optax.clip(1.0), cbopt.clip_by_tensor_norm(1.0)"
            f" or optax.clip_by_global_norm(1.0); got {clip!r}."
        )
    format = Format.of(state_dtype, rounding, rule.state._fields, rule.against_int8)
    decays = validation.is_traced(weight_decay) or bool(weight_decay != 0)

    def init(params: PyTree) -> optax.OptState:
        if trees.is_placeholder(params):
            return states.outline(rule, format, params)
        if moving := trees.trainable(leaves_by_path(params)):
            rule.check_params(params)
            trees.masked_paths(mask, params, moving)
            _clip_state(clip, trees.mirror(params, moving))
        return states.new(rule, format, params)

    def advance(
        additive: bool, params: PyTree, state: Any, grads: PyTree, changes: Mapping[str, Adjustment]
    ) -> tuple[dict[str, Stepped], optax.OptState]:
        states.check_type(rule, format, state)
        earlier, fields = states.plain(state).count, states.split(state)
        count = optax.safe_increment(earlier)
        if not rule.is_entrywise:
            meshes.refuse_blocks(rule.state.__name__.removesuffix("State"), params, count)
        elif clip is not None and clipping.only_scales(clip):
            meshes.refuse_blocks("A clip by norm", params, count)

        @functools.cache
        def coefficients(dtype: jnp.dtype, decayed: bool) -> Any:
            values = dict(hyperparameters, learning_rate=learning_rate)
            values["weight_decay"] = weight_decay if decayed else None
            scalars = {name: _scalar(name, x, earlier, dtype) for name, x in values.items()}
            return rule.coefficients(count.astype(dtype), **scalars)

        leaves = {}
        for path, (param, grad) in trees.pair(grads, params).items():
            slots = states.slots_at(rule, fields, path, param)
            rounds = format.is_coded or any(map(is_narrow, (param, *slots.values())))
            dither = Dither.of(count, path) if format.is_stochastic and rounds else None
            leaves[path] = Leaf(param, grad, slots, changes.get(path, Adjustment()), dither)
        leaves = _clipped(clip, grads, leaves)
        decayed = trees.masked_paths(mask, params, leaves) if decays else set()
        scalars = {path: coefficients(x.dtype, path in decayed) for path, x in leaves.items()}
        routed = dataclasses.replace(rule, kernel=kernels.for_tree(rule.kernel, params))
        stepped = step_all(routed, scalars, leaves, additive)
        for path, leaf in stepped.items():
            for name, slot in leaf.slots.items():
                fields[name][path] = slot
        return stepped, states.join(state, count, fields)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        del extra  # A chain hands every keyword to each of its members.
        return adjusted_update(params, state, updates, {})

    def adjusted_update(
        params: PyTree, state: Any, grads: PyTree, changes: Mapping[str, Adjustment], /, **_: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            # Half-precision gradients are the only sign of such parameters.
            rounds = format.is_stochastic and any(map(is_narrow, jax.tree.leaves(grads)))
            causes = {
                "This optimizer": rule.reads_params,
                "Weight decay": decays,
                "Stochastic rounding": rounds or rounding == "stochastic" or format.is_coded,
            }
            if cause := next(filter(causes.get, causes), None):
                raise ValueError(
                    f"{cause} reads the parameters: call update(grads, state, params). If your "
                    "trainer does not pass them, use cbopt.keep_params(tx)."
                )
            params = grads  # Only their shapes and dtypes are read.
        stepped, state = advance(True, params, state, grads, changes)
        return trees.as_updates(grads, params, {p: x.result for p, x in stepped.items()}), state

    def adjusted_step(
        params: PyTree, state: Any, grads: PyTree, changes: Mapping[str, Adjustment], /, **_: Any
    ) -> tuple[PyTree, optax.OptState]:
        stepped, state = advance(False, params, state, grads, changes)
        return replace_leaves(params, {p: x.result for p, x in stepped.items()}), state

    tuning = stepping.Tuning(adjusted_step, adjusted_update, format.is_stochastic)
    return stepping.optimizer(init, update, tuning)


def _scalar(name: str, value: Any, count: jax.Array, dtype: jnp.dtype) -> Any:
    """A hyperparameter at this step. Concrete ones become floats, so that 1 - b2 is precise."""
    if callable(value):
        value = value(count)
        validation.check(validation.NONNEGATIVE, **{f"{name}(count)": value})
    if value is None or isinstance(value, bool | str):
        return value
    return value.astype(dtype) if validation.is_traced(value) else float(value)


def _clip_state(clip: optax.GradientTransformation | None, params: PyTree) -> optax.OptState:
    state = None if clip is None else clip.init(params)
    if jax.tree.leaves(state):
        raise ValueError(
            "clip must be stateless, but this transformation keeps arrays between steps. "
            "Put it in front of the optimizer with optax.chain instead."
        )
    return state


def _clipped(
    clip: optax.GradientTransformation | None, grads: PyTree, leaves: dict[str, Leaf]
) -> dict[str, Leaf]:
    if clip is None or not leaves:
        return leaves
    if clipping.only_scales(clip):
        changes = clipping.as_adjustments(clip, leaves)
        return {path: leaf._replace(adjustment=changes[path]) for path, leaf in leaves.items()}
    params = trees.mirror(grads, {path: leaf.param for path, leaf in leaves.items()})
    # Widened first: the squared norm of a float16 gradient overflows beyond a norm of 256.
    wide = {path: leaf.adjustment.of(leaf.param, leaf.grad) for path, leaf in leaves.items()}
    clipped, _ = clip.update(trees.mirror(grads, wide), _clip_state(clip, params), params)
    return {
        path: leaves[path]._replace(grad=grad, adjustment=Adjustment())
        for path, grad in leaves_by_path(clipped).items()
    }
