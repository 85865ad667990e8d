"""Replaces the units that have stayed dormant while the network was pulled back."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt.plasticity.edits import Proposal
from cbopt.plasticity.need.findings import Pull
from cbopt.plasticity.need.slope import FEW_STEPS, ROUND
from cbopt.plasticity.replacement.method import Replacement
from cbopt.plasticity.replacement.records import Chooser, GroupState, Measure, Signals
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.step import Step
from cbopt.plasticity.writers import Sleeper
from cbopt.units.layout import Group
from cbopt.units.stats import DORMANT, ActivationStats


class Activity:
    """Rates units without their activations, to which their outgoing gradients are proportional.

    `activity` is the running mean of those gradients' share of the layer's mean, so that neither
    the loss's scale nor one wild batch matters. `pulled` is the sum of the pulls since the unit
    became dormant, and `considered` also counts those that an inactive `plastic` did not make.
    """

    needs_activations, reads_tensors = False, True

    def init(self, shape: tuple[int, ...], measure: Measure) -> Signals:
        return {name: jnp.full(shape, x, jnp.float32) for name, x in _FRESH.items()}

    def check(self, signals: Signals) -> None:
        if signals.keys() != _FRESH.keys():
            raise ValueError(
                f"The state tracks the signals {sorted(signals)}, which are not plastic's. Carry "
                "it over with cbopt.adopt_state(tx, params, state)."
            )

    def refresh(self, signals: Signals, measure: Measure) -> Signals:
        return signals | {"step": measure("step")}

    def forget(self, signals: Signals, units: jax.Array) -> Signals:
        return {name: jnp.where(units, _FRESH[name], x) for name, x in signals.items()}

    def utility_of(self, signals: Signals) -> jax.Array:
        return signals["activity"]

    def is_known(self, signals: Signals) -> bool:
        return True

    def read(
        self,
        signals: Signals,
        stats: ActivationStats | None,
        measure: Measure,
        sampled: jax.Array | bool,
        existed: jax.Array,
    ) -> Signals:
        """A layer with no gradient is out of use, like another task's head, and is not rated."""
        old, sizes = signals["activity"], measure("activity")
        new = old + (sizes / sizes.mean(-1, keepdims=True) - old) * (FEW_STEPS / ROUND)
        return signals | {"activity": jnp.where(jnp.isfinite(new) & existed & sampled, new, old)}


# `step` is the optimizer's latest step on a unit's outgoing weights.
_FRESH = {"activity": 1.0, "pulled": 0.0, "considered": 0.0, "step": 0.0}


@dataclasses.dataclass(frozen=True)
class _Forgotten(Chooser):
    """Until the pulls add up to the whole way back, a unit may only be resting for a season."""

    is_active: jax.Array
    trained: frozenset[str]

    def likeness(self, group: Group) -> Hashable:
        return all(span.path in self.trained for span in group.spans)

    def plan(
        self, group: Group, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, self.is_active & is_round & (record.signals["pulled"] >= 1).any()

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        trains = (record.signals["step"] > 0).any(-1, keepdims=True) & bool(self.likeness(group))
        return record, (record.signals["pulled"] >= 1) & trains & known


@dataclasses.dataclass(frozen=True, kw_only=True)
class Revival(Replacement, Sleeper):
    """Stands directly around a `rewind`, and reads its pulls."""

    mask: trees.Mask | None

    def wakes(self, step: Step, state: ReplacementState) -> jax.Array:
        return (state.sample_phase == 0) | (state.replace_phase == 0)

    def prepare(self, step: Step, state: ReplacementState) -> tuple[jax.Array, ReplacementState]:
        state = self.rated(step, state, {})
        stacks = {key: _after(x, step.findings[1]) for key, x in state.stacks.items()}
        return state.replace_phase == 0, state._replace(stacks=stacks)

    def propose(self, step: Step, state: ReplacementState) -> tuple[Proposal, ReplacementState]:
        chooser = _Forgotten(step.findings[1].is_active, frozenset(step.editable(self.mask)))
        return self.edit(step, state, self.planned(step, state, chooser))

    def _renewed(self, record: GroupState, units: jax.Array) -> GroupState:
        """With the utility that the next rating would give, since that may be steps away."""
        record = super()._renewed(record, units)
        return record._replace(utility=self.rater.utility_of(record.signals))


def _after(record: GroupState, pull: Pull) -> GroupState:
    shares = {"pulled": jnp.where(pull.is_active, pull.share, 0), "considered": pull.share}
    is_dormant = record.signals["activity"] <= DORMANT
    sums = {name: jnp.where(is_dormant, record.signals[name] + x, 0) for name, x in shares.items()}
    return record._replace(signals=record.signals | sums)
