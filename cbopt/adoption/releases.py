"""All that is known of earlier releases' states.

When a state's fields change, add a row to `LAYOUTS`. When its class moves, add one to `_MOVED`.
"""

import collections
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from cbopt.plasticity import nesting
from cbopt.plasticity.methods.rewind import RewindState
from cbopt.plasticity.methods.selective_reinit import SelectiveReinitState
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.replacement.records import GroupState


class UnitResetState(NamedTuple):
    """`ReplacementState` in format 1: a record for each group, and a source for each tensor."""

    count: jax.Array  # type: ignore[assignment]
    sample_phase: jax.Array
    replace_phase: jax.Array
    seed: jax.Array
    groups: dict[str, GroupState]
    fresh: dict[str, Any]
    inner_state: Any


_shared: dict[str, Any] = dict.fromkeys(UnitResetState._fields[:-1], "shared")
register_state(UnitResetState, **_shared)


class Layout(NamedTuple):
    """The fields that a type of state once had.

    Attributes:
        state_type: today's class.
        fields: the old names, in their order. Each that today's class lacks held one array, and
            their number must differ from today's, since a pickle has nothing else to go by.
        upgrade: `(old, new) -> state`. `old` has the arrays of the fields that are gone, by name.
            `new` is a state from `init`, into which the other fields have been carried.
    """

    state_type: Any
    fields: tuple[str, ...]
    upgrade: Callable[[Mapping[str, jax.Array], Any], Any] = lambda old, new: new


LAYOUTS = [
    Layout(SelectiveReinitState, ("phase", "seed", "fresh", "inner_state")),
    # The averages that are gone were of another statistic, and the new ones settle in 20 steps.
    Layout(
        RewindState,
        ("anchor", "count", "spread", "trend", "echo", "level", "stalled", "owed", "inner_state"),
    ),
]

_METHODS = "cbopt.plasticity.methods"
_MOVED = {
    "clip_weights": {"ClipWeightsState": f"{_METHODS}.clip_weights"},
    "fresh": {"Spread": "cbopt.plasticity.reset.fresh"},
    "l2_init": {"L2InitState": f"{_METHODS}.l2_init"},
    "selective_reinit": {"SelectiveReinitState": f"{_METHODS}.selective_reinit"},
    "shrink_and_perturb": {"ShrinkAndPerturbState": f"{_METHODS}.shrink_and_perturb"},
    "replacement": {"UnitResetState": __name__},
    "selection.records": {"GroupState": GroupState.__module__},
    "unit_resets": {"GroupState": GroupState.__module__, "UnitResetState": __name__},
}

# What groups of units could keep in 0.1 and 0.2, and what continual_backprop kept by default.
_SIGNALS = {"mass", "mean", "magnitude", "deviation", "active", "gradient", "outgoing_gradient"}
_SIGNALS |= {"incoming", "outgoing", "noise", "utility", "gap", "silence"}
_DEFAULT_SIGNALS = {"mass", "magnitude", "outgoing"}
_PLASTIC_SIGNALS = {"mass", "gradient", "outgoing"}

ANY_ARRAY = object()


def earlier_forms(state: Any) -> Iterator[dict[str, Any]]:
    """The fields, in order, with which an earlier release may have saved this state."""
    for layout in LAYOUTS:
        if layout.state_type is type(state):
            yield {
                name: getattr(state, name) if name in state._fields else ANY_ARRAY
                for name in layout.fields
            }
    if isinstance(state, UnitResetState):
        now = {name for group in state.groups.values() for name in group.signals}
        had_default = now & _SIGNALS == _DEFAULT_SIGNALS | {"mean", "deviation"}
        usual = _PLASTIC_SIGNALS if "due" in now else _SIGNALS
        for kept in (usual, _DEFAULT_SIGNALS) if had_default else (usual,):
            groups = {
                name: group._replace(signals={k: x for k, x in group.signals.items() if k in kept})
                for name, group in state.groups.items()
            }
            yield state._asdict() | {"groups": groups}


def is_method_state(state_type: type | None) -> bool:
    """In any format."""
    return state_type is UnitResetState or nesting.is_method_state(state_type)


def current_type(node: Any) -> type:
    """The class of a state, or the one that has taken its place."""
    return getattr(type(node), "successor", type(node))


def _let_unpickle(layout: Layout) -> None:
    """A pickle calls today's class with the old fields. That gives a record with the old names."""
    today, build = layout.state_type, layout.state_type.__new__
    assert len(layout.fields) != len(today._fields)
    record = collections.namedtuple("record", layout.fields)  # type: ignore[misc]
    members = {"successor": today, "__reduce__": lambda self: (today, tuple(self))}
    earlier = type(f"Earlier{today.__name__}", (record,), members)

    def new(cls: type, /, *values: Any, **named: Any) -> Any:
        is_earlier = len(values) == len(layout.fields) and not named
        return earlier(*values) if is_earlier else build(cls, *values, **named)

    today.__new__ = staticmethod(new)


for _layout in LAYOUTS:
    _let_unpickle(_layout)

for _name, _classes in _MOVED.items():
    _path = f"cbopt.plasticity.{_name}"
    _module = sys.modules.setdefault(_path, types.ModuleType(_path, __doc__))
    vars(_module).update({c: getattr(importlib.import_module(at), c) for c, at in _classes.items()})
