"""All that is known of earlier releases' states.

When a state's fields change, add a row to `LAYOUTS`. When its class moves, add one to `MOVED`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from cbopt.plasticity import nesting
from cbopt.plasticity.methods.clip_weights import ClipWeightsState
from cbopt.plasticity.methods.l2_init import L2InitState
from cbopt.plasticity.methods.rewind import RewindState
from cbopt.plasticity.methods.selective_reinit import SelectiveReinitState
from cbopt.plasticity.methods.shrink_and_perturb import ShrinkAndPerturbState
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.replacement.records import GroupState
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.reset.fresh import Spread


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
        retired: the fields that are gone, and that nothing goes on from.
    """

    state_type: Any
    fields: tuple[str, ...]
    upgrade: Callable[[Mapping[str, jax.Array], Any], Any] = lambda old, new: new
    retired: tuple[str, ...] = ()


LAYOUTS = [
    Layout(SelectiveReinitState, ("phase", "seed", "fresh", "inner_state")),
    # The retired averages were of another statistic, and the new ones settle in 20 steps.
    Layout(
        RewindState,
        ("anchor", "count", "spread", "trend", "echo", "level", "stalled", "owed", "inner_state"),
        lambda old, new: new._replace(actions=new.actions._replace(echo=old["echo"])),
        retired=("spread", "trend", "level", "stalled", "owed"),
    ),
]

# The classes that a pickle may look for in a module that is gone.
MOVED = {
    (f"cbopt.plasticity.{module}", kind.__name__): kind
    for module, kind in [
        ("clip_weights", ClipWeightsState),
        ("fresh", Spread),
        ("l2_init", L2InitState),
        ("replacement", UnitResetState),
        ("selection.records", GroupState),
        ("selective_reinit", SelectiveReinitState),
        ("shrink_and_perturb", ShrinkAndPerturbState),
        ("unit_resets", GroupState),
        ("unit_resets", UnitResetState),
    ]
}

# Under `optax.MultiSteps`, 0.3 kept these beside the signals: the sums of an unfinished step.
PENDING = {f"pending_{name}" for name in ("count", "sum", "abs_sum", "square_sum", "active")}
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


def with_pending(state: ReplacementState) -> ReplacementState:
    """The form in which 0.3 saved this state under `optax.MultiSteps`."""
    stacks = {
        key: record._replace(signals=record.signals | dict.fromkeys(PENDING, record.utility))
        for key, record in state.stacks.items()
    }
    return state._replace(stacks=stacks)


def is_method_state(state_type: type | None) -> bool:
    """In any format."""
    return state_type is UnitResetState or nesting.is_method_state(state_type)


def current_type(node: Any) -> type:
    """The class of a state, or the one that has taken its place."""
    return getattr(type(node), "successor", type(node))
