"""All that is known of earlier releases' states.

When a state's fields change, add a row to `LAYOUTS`. When its class moves, add one to `MOVED`.
"""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt.plasticity import nesting
from cbopt.plasticity.methods.clip_weights import ClipWeightsState
from cbopt.plasticity.methods.l2_init import L2InitState
from cbopt.plasticity.methods.rewind import RewindState
from cbopt.plasticity.methods.selective_reinit import SelectiveReinitState
from cbopt.plasticity.methods.shrink_and_perturb import ShrinkAndPerturbState
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.need.evidence import Evidence
from cbopt.plasticity.need.slope import Slope
from cbopt.plasticity.receipts import Receipt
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
        fields: the old names, in their order. Their number must differ from today's, since a
            pickle has nothing else to go by.
        upgrade: `(old, new) -> state`. `old` has the arrays of the fields that are gone, by path.
            `new` is a state from `init`, into which the other fields have been carried.
        retired: the paths among those that nothing goes on from.
        records: the classes of the fields that are gone and that held more than one array.
    """

    state_type: Any
    fields: tuple[str, ...]
    upgrade: Callable[[Mapping[str, jax.Array], Any], Any] = lambda old, new: new
    retired: tuple[str, ...] = ()
    records: Mapping[str, Any] = MappingProxyType({})


_ACTED = ("active", "alarm_steps", "damping", "growth", "pull", "total_pull")
_ECHO = ("since_pull", "since_collapse", "echo", "owed")
# What `rewind` found and did, in 0.3.
Actions = collections.namedtuple("Actions", (*_ACTED[:3], "swing", *_ACTED[3:], *_ECHO))  # type: ignore[misc]


def _from_actions(old: Mapping[str, jax.Array], new: RewindState) -> RewindState:
    """0.3 kept two views of the slope. The first is today's, in units of a running size."""
    spread, score, trend = (old[f"evidence/{x}"][0] for x in ("spread", "score", "trend"))
    usual = spread * jnp.exp(old["evidence/log_size"])
    slope = Slope(old["evidence/readings"], usual, score, trend, old["actions/swing"])
    acted: dict[str, Any] = {x: old[f"actions/{x}"].astype(getattr(new, x).dtype) for x in _ACTED}
    return new._replace(slope=slope, **acted)


_FIRST_AVERAGES = ("spread", "trend", "echo", "level", "stalled", "owed")
LAYOUTS = [
    Layout(SelectiveReinitState, ("phase", "seed", "fresh", "inner_state")),
    # These averages were of another statistic, and the new ones settle in 100 steps.
    Layout(
        RewindState, ("anchor", "count", *_FIRST_AVERAGES, "inner_state"), retired=_FIRST_AVERAGES
    ),
    Layout(
        RewindState,
        ("anchor", "count", "evidence", "actions", "receipt", "inner_state"),
        _from_actions,
        retired=(*(f"actions/{x}" for x in _ECHO), *(f"receipt/{x}" for x in Receipt._fields)),
        records={"evidence": Evidence, "actions": Actions, "receipt": Receipt},
    ),
]

# The classes that a pickle may look for where they no longer are.
MOVED = {
    (f"cbopt.plasticity.{module}", kind.__name__): kind
    for module, kind in [
        ("clip_weights", ClipWeightsState),
        ("fresh", Spread),
        ("l2_init", L2InitState),
        ("methods.rewind", Actions),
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
# What `plastic` kept of its units in 0.2, and in 0.3.
_PLASTIC_SIGNALS = {"mass", "gradient", "outgoing"}
_LATER_PLASTIC_SIGNALS = _PLASTIC_SIGNALS | {"outgoing_gradient", "step", "silence", "due"}

ANY_ARRAY = object()


def earlier_forms(state: Any) -> Iterator[dict[str, Any]]:
    """The fields, in order, with which an earlier release may have saved this state."""
    for layout in LAYOUTS:
        if layout.state_type is type(state):
            gone = {k: x(*[ANY_ARRAY] * len(x._fields)) for k, x in layout.records.items()}
            yield {
                name: getattr(state, name) if name in state._fields else gone.get(name, ANY_ARRAY)
                for name in layout.fields
            }
    if isinstance(state, UnitResetState):
        now = {name for group in state.groups.values() for name in group.signals}
        had_default = now & _SIGNALS == _DEFAULT_SIGNALS | {"mean", "deviation"}
        usual = _PLASTIC_SIGNALS if "pulled" in now else now & _SIGNALS
        for kept in (usual, _DEFAULT_SIGNALS) if had_default else (usual,):
            yield state._asdict() | {"groups": _keeping(state.groups, kept)}


def earlier_packings(state: ReplacementState) -> Iterator[ReplacementState]:
    """The forms in which 0.3 saved this state: under `optax.MultiSteps`, or as `plastic`'s."""
    now = {name for record in state.stacks.values() for name in record.signals}
    kept = _LATER_PLASTIC_SIGNALS if "pulled" in now else now | PENDING
    yield state._replace(stacks=_keeping(state.stacks, kept))


def _keeping(records: Mapping[str, GroupState], names: Collection[str]) -> dict[str, GroupState]:
    return {
        key: record._replace(signals={x: record.signals.get(x, record.utility) for x in names})
        for key, record in records.items()
    }


def is_method_state(state_type: type | None) -> bool:
    """In any format."""
    return state_type is UnitResetState or nesting.is_method_state(state_type)


def current_type(node: Any) -> type:
    """The class of a state, or the one that has taken its place."""
    return getattr(type(node), "successor", type(node))
