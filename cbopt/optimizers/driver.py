"""The driver: makes an optax transformation of a rule for one leaf."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from cbopt import kernels
from cbopt._core import stepping, trees, validation
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.optimizers.rule import (
    SQUARES,
    Rule,
    Scalar,
    Shape,
    Slots,
    leaf_step,
    leaf_update,
    working_dtype,
)


def optimizer(
    rule: Rule,
    *,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: Scalar,
    mask: trees.Mask | None,
    clip: optax.GradientTransformation | None,
    state_dtype: DTypeLike | None,
    **hyperparameters: Any,
) -> optax.GradientTransformationExtraArgs:
    """`rule` over whole trees. `hyperparameters` go to `rule.coefficients`, already checked."""
    validation.check_schedule(validation.NONNEGATIVE, learning_rate=learning_rate)
    validation.check(validation.NONNEGATIVE, weight_decay=weight_decay)
    _check_options(clip, state_dtype)
    if (
        state_dtype is not None
        and jnp.dtype(state_dtype).itemsize < 2
        and SQUARES & {*rule.state._fields}
    ):
        raise ValueError(
            f"Second moments vanish in {jnp.dtype(state_dtype).name}, and the steps explode. Use "
            "state_dtype=jnp.bfloat16."
        )
    decays = validation.is_traced(weight_decay) or bool(weight_decay != 0)
    slot_names = [name for name in rule.state._fields if name != "count"]

    def init(params: PyTree) -> optax.OptState:
        if trees.is_placeholder(params):
            return _outline(rule, params)
        moving = trees.trainable(leaves_by_path(params))
        if moving:
            rule.check_params(params)
            trees.masked_paths(mask, params, moving)
            _clip_state(clip, trees.mirror(params, moving))
        fields: dict[str, dict[str, jax.Array]] = {name: {} for name in slot_names}
        for path, param in moving.items():
            dtype = working_dtype(param) if state_dtype is None else state_dtype
            for name, shape in rule.slots(path, param.shape).items():
                fields[name][path] = _new_slot(param, shape, rule.initial_value, dtype)

        def field(name: str) -> PyTree:
            if name in rule.reduced:
                return fields[name] or None
            return trees.mirror(params, fields[name]) if fields[name] else None

        return rule.state(jnp.zeros((), jnp.int32), *map(field, slot_names))

    def advance(
        leaf_fn: Callable[..., tuple[jax.Array, Slots]], params: PyTree, state: Any, grads: PyTree
    ) -> tuple[dict[str, jax.Array], optax.OptState]:
        if not isinstance(state, rule.state):
            raise TypeError(
                f"Expected a state of type {rule.state.__name__}, as init makes, but got "
                f"{type(state).__name__}. The orders are update(grads, state, params) and "
                "step(tx, params, state, grads); restore a checkpoint into a target from init."
            )
        count = optax.safe_increment(state.count)

        @functools.cache
        def coefficients(dtype: jnp.dtype, decayed: bool) -> Any:
            values = dict(hyperparameters, learning_rate=learning_rate)
            values["weight_decay"] = weight_decay if decayed else None
            scalars = {name: _scalar(name, x, state.count, dtype) for name, x in values.items()}
            return rule.coefficients(count.astype(dtype), **scalars)

        pairs = _clipped(clip, grads, trees.pair(grads, params))
        decayed = trees.masked_paths(mask, params, pairs) if decays else set()
        fields = {name: leaves_by_path(getattr(state, name)) for name in slot_names}
        results = {}
        for path, (param, grad) in pairs.items():
            slots = {name: field[path] for name, field in fields.items() if path in field}
            _check_slots(rule, path, param, slots)
            dtype = working_dtype(param, grad, *slots.values())
            scalars = coefficients(dtype, path in decayed)
            results[path], slots = leaf_fn(path, scalars, param, grad, slots)
            for name, slot in slots.items():
                fields[name][path] = slot
        new = (replace_leaves(getattr(state, name), fields[name]) for name in slot_names)
        return results, rule.state(count, *new)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        del extra  # A chain hands every keyword to each of its members.
        if params is None:
            if rule.reads_params or decays:
                cause = "This optimizer" if rule.reads_params else "Weight decay"
                raise ValueError(
                    f"{cause} reads the parameters: call update(grads, state, params)."
                )
            params = updates  # Only their shapes and dtypes are read.

        def leaf_fn(path: str, c: Any, param: jax.Array, *rest: Any) -> tuple[jax.Array, Slots]:
            return leaf_update(rule.at(path, param.shape).update, c, param, *rest)

        deltas, state = advance(leaf_fn, params, state, updates)
        return trees.as_updates(updates, params, deltas), state

    def tuned_step(
        params: PyTree, state: optax.OptState, grads: PyTree, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        del extra
        routed = dataclasses.replace(rule, kernel=kernels.for_tree(rule.kernel, params))

        def leaf_fn(path: str, c: Any, param: jax.Array, *rest: Any) -> tuple[jax.Array, Slots]:
            return leaf_step(routed.at(path, param.shape), c, param, *rest)

        new, state = advance(leaf_fn, params, state, grads)
        return replace_leaves(params, new), state

    return stepping.transformation(init, update, tuned_step)


def _outline(rule: Rule, placeholder: PyTree) -> optax.OptState:
    """A state with `placeholder` in each field that mirrors the parameters."""
    used = rule.slots("", (2,)) | rule.slots("", (2,) * 8)  # Some rules go by rank.
    fields = {name: placeholder if name in used else None for name in rule.state._fields}
    return rule.state(**fields | dict.fromkeys(("count", *rule.reduced), 0))


def _scalar(name: str, value: Any, count: jax.Array, dtype: jnp.dtype) -> Any:
    """A hyperparameter at this step. Concrete ones become floats, so that 1 - b2 is precise."""
    if callable(value):
        value = value(count)
        validation.check(validation.NONNEGATIVE, **{f"{name}(count)": value})
    if value is None or isinstance(value, bool | str):
        return value
    return value.astype(dtype) if validation.is_traced(value) else float(value)


def _check_options(clip: Any, state_dtype: Any) -> None:
    if clip is not None and not isinstance(clip, optax.GradientTransformation):
        raise ValueError(
            "clip must be a transformation, such as optax.clip(1.0), cbopt.clip_by_tensor_norm(1.0)"
            f" or optax.clip_by_global_norm(1.0); got {clip!r}."
        )
    if state_dtype is None:
        return
    try:
        is_float = not isinstance(state_dtype, jax.Array) and jnp.issubdtype(
            state_dtype, jnp.floating
        )
    except TypeError:
        is_float = False
    if not is_float:
        raise ValueError(
            f"state_dtype must be a floating-point dtype; got {state_dtype!r}. "
            "Under optax.inject_hyperparams, pass static_args=('state_dtype',)."
        )


def _check_slots(rule: Rule, path: str, param: jax.Array, slots: Slots) -> None:
    shapes = {name: np.shape(slot) for name, slot in slots.items()}
    expected = rule.slots(path, param.shape)
    if shapes != expected:
        raise ValueError(
            f"The state does not fit the parameter {path!r}: expected the shapes {expected}, got "
            f"{shapes}. Make the state with this optimizer's init, on these parameters."
        )


def _new_slot(param: jax.Array, shape: Shape, value: Scalar, dtype: DTypeLike) -> jax.Array:
    # Derived from the parameter, not from its shape, so that the slot inherits its sharding.
    cut = tuple(axis for axis, length in enumerate(shape) if length != param.shape[axis])
    return jnp.full_like(param.sum(cut, keepdims=True) if cut else param, value, dtype)


def _clip_state(clip: optax.GradientTransformation | None, params: PyTree) -> optax.OptState:
    state = None if clip is None else clip.init(params)
    if jax.tree.leaves(state):
        raise ValueError(
            "clip must be stateless, but this transformation keeps arrays between steps. "
            "Put it in front of the optimizer with optax.chain instead."
        )
    return state


def _clipped(
    clip: optax.GradientTransformation | None,
    grads: PyTree,
    pairs: dict[str, tuple[jax.Array, jax.Array]],
) -> dict[str, tuple[jax.Array, jax.Array]]:
    if clip is None or not pairs:
        return pairs
    params = trees.mirror(grads, {path: param for path, (param, _) in pairs.items()})
    # Widened first: the squared norm of a float16 gradient overflows beyond a norm of 256.
    wide = {path: grad.astype(working_dtype(grad)) for path, (_, grad) in pairs.items()}
    clipped, _ = clip.update(trees.mirror(grads, wide), _clip_state(clip, params), params)
    return {path: (pairs[path][0], grad) for path, grad in leaves_by_path(clipped).items()}
