"""Replaces units that no longer respond, but only where that is needed and does no harm."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt.plasticity.edits import Proposal
from cbopt.plasticity.methods.rewind import Actions
from cbopt.plasticity.need.findings import Collapse
from cbopt.plasticity.replacement.method import Replacement
from cbopt.plasticity.replacement.records import Chooser, GroupState, Measure, Signals
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.replacement.tracking import Tracker
from cbopt.plasticity.replacement.typical import relative
from cbopt.plasticity.replacement.utilities import UTILITIES, parse
from cbopt.plasticity.step import Step
from cbopt.plasticity.writers import Sleeper
from cbopt.units.layout import Group

SAMPLE_EVERY, ROUND = 4, 100
_DECAY = 0.95
_NEGLIGIBLE = 0.01
# The share of stuck units at which a layer has collapsed, and the share that a round then replaces.
# Lower, it would take in the units that rest while one season lasts.
_COLLAPSED, _REVIVED = 0.75, 0.125
# After this much has been pulled back there is little to keep, and a smaller share is too many.
_UNDONE, _TOO_MANY = 1.0, 0.25
_LONG_SILENCE = 40  # rounds
_HARD_PULL = 0.1
_OWN_SIGNALS = ("step", "silence", "due")


def _response(gradient: jax.Array, outgoing: jax.Array, outgoing_gradient: jax.Array) -> jax.Array:
    """The third signal is named so that it is tracked: it is what the loss would miss."""
    return UTILITIES["response"](gradient, outgoing)


class Responses(Tracker):
    """Beside the averages, it keeps three signals that change only in a round.

    `step` is the optimizer's step on a unit's outgoing weights, `silence` the rounds in a row that
    found it silent, and `due` whether the latest found that it should go.
    """

    def __init__(self) -> None:
        super().__init__(parse(_response), _DECAY, False, bias_correction=True, damps_spikes=True)

    def init(self, shape: tuple[int, ...], measure: Measure) -> Signals:
        averages = {name: jnp.zeros(shape, jnp.float32) for name in ("mass", *self._averaged)}
        own = {name: jnp.zeros(shape, jnp.float32) for name in _OWN_SIGNALS}
        return super().refresh(averages, measure) | own

    def check(self, signals: Signals) -> None:
        super().check({name: x for name, x in signals.items() if name not in _OWN_SIGNALS})

    def refresh(self, signals: Signals, measure: Measure) -> Signals:
        return super().refresh(signals, measure) | {"step": measure("step")}

    def is_known(self, signals: Signals) -> jax.Array:
        """A new unit has most of a round in which to respond."""
        return signals["mass"] > 1 - _DECAY ** (0.75 * ROUND / SAMPLE_EVERY)

    def forget(self, signals: Signals, units: jax.Array) -> Signals:
        return super().forget(signals, units) | {"silence": jnp.where(units, 0, signals["silence"])}


@dataclasses.dataclass(frozen=True)
class _Needed(Chooser):
    actions: Actions
    trained: frozenset[str]

    def likeness(self, group: Group) -> Hashable:
        return all(span.path in self.trained for span in group.spans)

    def plan(
        self, group: Group, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, _is_failing(self.actions) | is_round

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        signals, actions, is_failing = record.signals, self.actions, _is_failing(self.actions)
        response, known = relative(record.utility, known)
        is_stuck = known & (response <= _NEGLIGIBLE)
        # A saturated unit still serves as a bias, so a working network would miss it.
        is_silent = is_stuck & (relative(signals["outgoing_gradient"], known)[0] <= _NEGLIGIBLE)
        silence = jnp.where(is_silent, signals["silence"] + jnp.float32(~is_failing), 0)
        share = is_stuck.mean(-1, jnp.float32, keepdims=True)
        rank = jnp.argsort(jnp.argsort(jnp.where(is_stuck, -silence, 1))).astype(jnp.float32)
        is_needed = (share >= _COLLAPSED) & (rank < _REVIVED * group.size)
        is_needed |= (share >= _TOO_MANY) & (actions.recent_pull > _UNDONE)
        is_needed |= (silence >= _LONG_SILENCE) & actions.has_pulled
        is_harmless = is_silent | (is_stuck & is_failing)
        trains = (signals["step"] > 0).any(-1, keepdims=True) & bool(self.likeness(group))
        due = is_needed & is_harmless & trains
        signals = signals | {"silence": silence, "due": due.astype(jnp.float32)}
        return record._replace(signals=signals), due & (actions.active > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Revival(Replacement, Sleeper):
    """Stands directly around a `rewind`, and each reads the other's findings."""

    mask: trees.Mask | None

    def wakes(self, step: Step, state: ReplacementState) -> jax.Array:
        # The step after a replacement rates the group without the units that have gone.
        is_young = jnp.array([(x.age <= 1).any() for x in state.stacks.values()], bool).any()
        return (state.sample_phase == 0) | (state.replace_phase == 0) | is_young

    def prepare(self, step: Step, state: ReplacementState) -> tuple[jax.Array, ReplacementState]:
        may_replace = (state.replace_phase == 0) | _is_failing(step.findings[1])
        return may_replace, self.rated(step, state, {})

    def propose(self, step: Step, state: ReplacementState) -> tuple[Proposal, ReplacementState]:
        chooser = _Needed(step.findings[1], frozenset(step.editable(self.mask)))
        return self.edit(step, state, self.planned(step, state, chooser))

    def findings(self, state: ReplacementState) -> Collapse:
        return Collapse([record.signals["due"] for record in state.stacks.values()])


def _is_failing(actions: Actions) -> jax.Array:
    """Whether the network is wrong enough, in this step, to be pulled back hard."""
    return actions.pull.max() >= _HARD_PULL
