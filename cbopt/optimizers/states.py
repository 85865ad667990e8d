"""Between an optimizer's state, which goes by field, and each leaf's slots.

`optax.tree_map_params` works on these states. A field holds None for a parameter that does not
need it, so to map a second tree beside it, pass `is_leaf=lambda x: x is None`.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core import trees
from cbopt._core.blocks import Blocks, Int8State, scales_shape
from cbopt._core.leaves import Stored
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.optimizers.formats import Format
from cbopt.optimizers.rule import Rule

Fields = dict[str, dict[str, Stored]]
"""Slots by field, and then by path."""


def new(rule: Rule, format: Format, params: PyTree) -> optax.OptState:
    fields: Fields = {name: {} for name in rule.state._fields[1:]}
    for path, param in trees.trainable(leaves_by_path(params)).items():
        for name, shape in rule.slots(path, param.shape).items():
            fields[name][path] = format.new_slot(name, param, shape, rule.initial_value)

    def field(name: str) -> PyTree:
        if name in rule.reduced:
            return fields[name] or None
        return trees.mirror(params, _codes(fields[name])) if fields[name] else None

    state = rule.state(jnp.zeros((), jnp.int32), *map(field, fields))
    return Int8State(state, _scales(fields)) if format.is_coded else state


def outline(rule: Rule, format: Format, placeholder: PyTree) -> optax.OptState:
    """A state with `placeholder` in each field that mirrors the parameters."""
    used = rule.slots("", (2,)) | rule.slots("", (2,) * 8)  # Some rules go by rank.
    fields = {name: placeholder if name in used else None for name in rule.state._fields}
    state = rule.state(**fields | dict.fromkeys(("count", *rule.reduced), 0))
    return Int8State(state, 0) if format.is_coded else state  # type: ignore[arg-type]


def plain(state: Any) -> Any:
    """The state with `count` and the rule's fields."""
    return state.codes if isinstance(state, Int8State) else state


def split(state: Any) -> Fields:
    own, scales = plain(state), getattr(state, "scales", None) or {}
    fields = {name: leaves_by_path(getattr(own, name)) for name in own._fields[1:]}
    for name, by_path in scales.items():
        fields[name] |= {path: Blocks(fields[name][path], x) for path, x in by_path.items()}
    return fields


def join(like: Any, count: jax.Array, fields: Fields) -> optax.OptState:
    own = plain(like)
    new = {name: replace_leaves(getattr(own, name), _codes(x)) for name, x in fields.items()}
    state = own._replace(count=count, **new)
    return Int8State(state, _scales(fields)) if isinstance(like, Int8State) else state


def check_is(state_type: type, state: Any) -> None:
    if not isinstance(state, state_type):
        raise TypeError(
            f"Expected a state of type {state_type.__name__}, as init makes, but got "
            f"{type(state).__name__}. The orders are update(grads, state, params) and "
            "step(tx, params, state, grads); restore a checkpoint into a target from init, or "
            "convert it with cbopt.adopt_state."
        )


def misfit(path: str, expected: Any, shapes: Any) -> ValueError:
    return ValueError(
        f"The state does not fit the parameter {path!r}: expected the shapes {expected}, got "
        f"{shapes}. Make the state with this optimizer's init, on these parameters. If the "
        "model has grown, carry it over with cbopt.adopt_state(tx, params, state)."
    )


def check_type(rule: Rule, format: Format, state: Any) -> None:
    check_is(rule.state, plain(state))
    if isinstance(state, Int8State) != format.is_coded:
        raise TypeError(
            "The state and the optimizer disagree on state_dtype=jnp.int8. Make the state with "
            "this optimizer's init, or convert Adam's with cbopt.adopt_state."
        )


def slots_at(rule: Rule, fields: Fields, path: str, param: jax.Array) -> dict[str, Stored]:
    slots = {name: field[path] for name, field in fields.items() if path in field}
    shapes = {name: np.shape(x) for name, x in _codes(slots).items()}
    expected = rule.slots(path, param.shape)
    if shapes != expected:
        raise misfit(path, expected, shapes)
    for slot in slots.values():
        if isinstance(slot, Blocks) and np.shape(slot.scales) != scales_shape(param.shape):
            raise ValueError(
                f"The int8 state of {path!r} has scales of shape {np.shape(slot.scales)}, not "
                f"{scales_shape(param.shape)}. If shard_map splits the parameters, call init "
                "inside it."
            )
    return slots


def _codes(slots: Mapping[str, Stored]) -> dict[str, jax.Array]:
    return {key: x.codes if isinstance(x, Blocks) else x for key, x in slots.items()}


def _scales(fields: Fields) -> dict[str, dict[str, jax.Array]] | None:
    scales = {
        name: {path: x.scales for path, x in field.items() if isinstance(x, Blocks)}
        for name, field in fields.items()
    }
    return {name: by_path for name, by_path in scales.items() if by_path} or None
