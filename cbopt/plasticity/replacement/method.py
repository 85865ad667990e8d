"""`Replacement`: the methods that replace units. Each brings only a `Rater` and a `Chooser`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core.meshes import vary_like
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.validation import INT32_MAX, check_choice, check_count
from cbopt.plasticity import stacking
from cbopt.plasticity.check.trial import tried_units
from cbopt.plasticity.conditionals import when
from cbopt.plasticity.edits import Proposal
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change, Moments
from cbopt.plasticity.replacement import measuring, replicas
from cbopt.plasticity.replacement.cohorts import Cohort, cohorts, packed
from cbopt.plasticity.replacement.layout import Layout
from cbopt.plasticity.replacement.readings import checked_stats
from cbopt.plasticity.replacement.records import Chooser, GroupState, Measure, Rater
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.reset import fresh, noise
from cbopt.plasticity.reset.frozen import check_trained
from cbopt.plasticity.reset.slices import UnitEdit
from cbopt.plasticity.reset.units import Chosen, unit_resets
from cbopt.plasticity.shards import find_shards, put
from cbopt.plasticity.spans import unit_sums
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.binding import bind, trained
from cbopt.units.declare import Units
from cbopt.units.layout import Group
from cbopt.units.stats import ActivationStats

Groups = Mapping[str, Group]


class Plan(NamedTuple):
    """The groups that train in a step; and by cohort, their records and whether each is due."""

    groups: Groups
    chooser: Chooser
    cohorts: list[Cohort]
    records: list[GroupState]
    due: list[jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replacement(Method):
    """Rates units at every step, and replaces those that the chooser picks."""

    label: str
    networks: Sequence[Mapping[str, Units] | None]
    rater: Rater
    chooser: Chooser
    key: jax.Array
    replace_every: int = 1
    sample_every: int = 1
    moments: Moments = "typical"
    fresh: PyTree | None = None
    initial: Any = None
    axis_name: replicas.AxisName = None

    state_type = ReplacementState
    keywords = ("activations",)
    resets: ClassVar[Literal["units"] | None] = "units"
    takes_blocks = True

    def __post_init__(self) -> None:
        noise.check_key(self.key)
        check_count(1, replace_every=self.replace_every, sample_every=self.sample_every)
        check_choice(("typical", "zero", "keep"), moments=self.moments)
        fresh.check_source(self.fresh, self.initial)

    @property
    def name(self) -> str:
        return self.label

    @property
    def replaces(self) -> Sequence[Mapping[str, Units] | None]:
        return self.networks

    def init(self, params: PyTree) -> ReplacementState:
        weights, groups = leaves_by_path(params), bind(self.networks, params)
        shards, seed = find_shards(weights), noise.seed_for(self.key, params)

        def record(group: Group) -> GroupState:
            measure = measuring.of_weights(group, weights.__getitem__, shards, seed)
            signals = self.rater.init(group.shape, measure)
            utility = jnp.array(self.rater.utility_of(signals))  # a copy: it may be a signal
            age, budget = jnp.zeros(group.shape, jnp.int32), self.chooser.initial_budget(group)
            return GroupState(age, utility, signals, budget, _counter())

        layout = self._layout(groups)
        stacks = layout.pack({name: record(group) for name, group in groups.items()})
        # Where `shard_map` gives each device its own run, ages and budgets will differ too.
        stacks = vary_like(stacks, (stacks, seed))
        sources: dict[str, Any] = fresh.remember(groups, weights, self.fresh, self.initial, seed)
        spreads = fresh.packed(sources.pop(key) for key in layout.spreads)
        clocks = _counter(), _counter(), _counter()
        stored = layout.stored()
        return ReplacementState(*clocks, seed, stored, stacks, spreads, sources, None, None)

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        groups = bind(self.networks, params).values()
        return {span.path for group in groups for span in group.spans}, self.moments

    def gradient(self, step: Step, state: ReplacementState) -> tuple[Tensors, ReplacementState]:
        # Before any method replaces one, so that afterwards age 0 means "replaced in this step".
        groups, layout = self._groups(step, state)
        check_trained(groups, step.frozen)
        training, stacks = trained(groups, step.grads), {}
        for key, record in state.stacks.items():
            age = optax.safe_increment(record.age)
            if not all(rows := [name in training for name in layout.stacks[key]]):
                trains = np.reshape(rows, (-1,) + (1,) * (age.ndim - 1))
                age = jnp.where(trains, age, jnp.maximum(record.age, 1))
            stacks[key] = record._replace(age=age)
        if training:
            state = state._replace(
                count=optax.safe_increment(state.count),
                sample_phase=step.tick(state.sample_phase, self.sample_every)[0],
                replace_phase=step.tick(state.replace_phase, self.replace_every)[0],
            )
        return {}, state._replace(stacks=stacks)

    def propose(self, step: Step, state: ReplacementState) -> tuple[Proposal, ReplacementState]:
        groups, layout = self._groups(step, state)
        if not (groups := trained(groups, step.grads)):
            return None, state
        stats = self._stats(step, groups, layout)
        replicas.check_agreement(stats, state.stacks, step, self.axis_name, self.label)
        state = self.rated(step, state, stats)
        return self.edit(step, state, self.planned(step, state, self.chooser))

    def follow(self, step: Step, state: ReplacementState, renewed: Tensors) -> ReplacementState:
        """A unit whose incoming weights are all new is a new unit."""

        def kept(path: str) -> jax.Array:
            return put(renewed[path], 0, jnp.ones_like(step.old[path], jnp.float32))

        groups, layout = self._groups(step, state)
        is_new = {
            name: unit_sums(group.incoming, kept, step.shards) == 0
            for name, group in groups.items()
            if all(span.path in renewed for span in group.incoming)
        }
        stacks = {k: self._renewed(state.stacks[k], x) for k, x in layout.pack(is_new).items()}
        return state._replace(stacks=state.stacks | stacks)

    def _layout(self, groups: Groups) -> Layout:
        spreads = fresh.source_shapes(groups) if self.fresh is None else {}
        return Layout({name: group.shape for name, group in groups.items()}, spreads)

    def _groups(self, step: Step, state: ReplacementState) -> tuple[dict[str, Group], Layout]:
        groups, found = bind(self.networks, step.shapes), state.read_layout()
        layout = self._layout(groups)
        if found.groups != layout.groups:
            raise ValueError(
                f"The state is for the units {found.groups}, but these parameters have "
                f"{layout.groups}. Carry it over with cbopt.adopt_state(tx, params, state). If "
                "shard_map splits the parameters, call init outside it and pass their "
                "PartitionSpecs as param_specs=."
            )
        copies = {} if self.fresh is None else fresh.source_shapes(groups)
        if found.spreads != layout.spreads or state.fresh.keys() != copies.keys():
            raise ValueError(
                "The state was made for other fresh weights: fresh=, an Axis(init=) or a group's "
                "tensors have changed. Carry it over with cbopt.adopt_state(tx, params, state)."
            )
        return groups, found

    def _stats(self, step: Step, groups: Groups, layout: Layout) -> dict[str, ActivationStats]:
        """By stack."""
        if not self.rater.needs_activations or not groups:
            return {}
        stats = checked_stats(step.extra.get("activations"), groups, step.group_names, self.label)
        return replicas.merged(layout.pack(stats), self.axis_name)

    def _cohorts(
        self, step: Step, state: ReplacementState, chooser: Chooser
    ) -> tuple[Groups, Chooser, list[Cohort]]:
        """The groups that train in this step, their chooser, and their cohorts."""
        groups, layout = self._groups(step, state)
        chooser = chooser.among(groups := trained(groups, step.grads))
        return groups, chooser, cohorts(groups, step, chooser, layout)

    def rater_at(self, state: ReplacementState) -> Rater:
        """The rater that takes this step's reading."""
        return self.rater

    def rated(
        self, step: Step, state: ReplacementState, stats: Mapping[str, ActivationStats]
    ) -> ReplacementState:
        """The state after this step's readings."""
        sampled = self.sample_every == 1 or state.sample_phase == 0
        for record in state.stacks.values():
            self.rater.check(record.signals)
        _, chooser, found = self._cohorts(step, state, self.chooser)
        rater = self.rater_at(state)

        def each(fn: Callable[..., GroupState], records: list[GroupState]) -> list[GroupState]:
            return [
                cohort.map(fn, chooser, step, cohort.each(state.seed), record, cohort.take(stats))
                for cohort, record in zip(found, records, strict=True)
            ]

        def read(_: Group, __: Chooser, measure: Measure, record: GroupState, stats: Any) -> Any:
            signals = rater.read(record.signals, stats, measure, sampled, record.age > 0)
            return record._replace(signals=signals)

        def rate(_: Group, __: Chooser, ___: Measure, record: GroupState, stats: Any) -> Any:
            return record._replace(utility=self.rater.utility_of(record.signals))

        # A condition costs more than a reading of activations.
        guard = sampled if self.rater.reads_tensors else True
        records = when(guard, functools.partial(each, read), [x.take(state.stacks) for x in found])
        return state._replace(stacks=packed(found, each(rate, records), state.stacks))

    def planned(self, step: Step, state: ReplacementState, chooser: Chooser) -> Plan:
        groups, chooser, found = self._cohorts(step, state, chooser)
        is_round = self.replace_every == 1 or state.replace_phase == 0

        def plan(group: Group, chooser: Chooser, _: Measure, record: GroupState) -> Any:
            record, due = chooser.plan(group, record, state.count - 1, is_round)
            return record, due | step.forced

        plans = [
            x.map(plan, chooser, step, x.each(state.seed), x.take(state.stacks)) for x in found
        ]
        return Plan(groups, chooser, found, [x[0] for x in plans], [x[1] for x in plans])

    def edit(
        self, step: Step, state: ReplacementState, plan: Plan
    ) -> tuple[Proposal, ReplacementState]:
        groups, chooser, found, records, dues = plan
        if not groups:
            return None, state
        chooser = _EveryOther() if step.forced else chooser
        any_due = functools.reduce(jnp.logical_or, map(jnp.any, dues))
        places = state.read_layout().places
        rows = {name: np.uint32(index) for index, name in enumerate(groups, 2)}

        def choose(step: Step, own: tuple[list[GroupState], jax.Array]) -> Any:
            seeds, picks = noise.split(own[1], 2 + len(groups)), []
            for cohort, *rest in zip(found, own[0], dues, strict=True):
                seed = seeds[stacking.stack([rows[group.name] for group in cohort.members])]
                picks.append(cohort.map(self._choose, chooser, step, seed, *rest))
            nobody = {key: jnp.zeros(x.age.shape, bool) for key, x in state.stacks.items()}
            masks = packed(found, [units for _, units in picks], nobody)
            chosen = {x: Chosen(masks[places[x][0]], np.uint32(places[x][1])) for x in groups}
            resets = unit_resets(groups, chosen, state.sources(), seeds[1], step, chooser.takes_one)
            return chosen, resets, ([x for x, _ in picks], jnp.where(any_due, seeds[0], own[1]))

        def stored(own: tuple[list[GroupState], jax.Array]) -> ReplacementState:
            return state._replace(stacks=packed(found, own[0], state.stacks), seed=own[1])

        own = records, state.seed
        return UnitEdit(
            any_due, choose, own, stored, groups, chooser.takes_one, self.moments
        ), state

    def _choose(
        self, group: Group, chooser: Chooser, measure: Measure, record: GroupState, due: jax.Array
    ) -> tuple[GroupState, jax.Array]:
        def choose(unchanged: tuple[GroupState, jax.Array]) -> tuple[GroupState, jax.Array]:
            signals = self.rater.refresh(record.signals, measure)
            rated = record._replace(signals=signals, utility=self.rater.utility_of(signals))
            # A unit that another method has just replaced has had its turn.
            rated, chosen = chooser.choose(
                group, rated, self.rater.is_known(signals) & (rated.age > 0)
            )
            room = INT32_MAX - rated.replacements
            total = rated.replacements + jnp.minimum(chosen.sum(dtype=jnp.int32), room)
            renewed = self._renewed(rated, chosen)._replace(replacements=total)
            return optax.tree.where(due, (renewed, chosen), unchanged)

        return when(due, choose, (record, jnp.zeros_like(record.age, bool)))

    def _renewed(self, record: GroupState, units: jax.Array) -> GroupState:
        return record._replace(
            age=jnp.where(units, 0, record.age),
            utility=jnp.where(units, 0, record.utility),
            signals=self.rater.forget(record.signals, units),
        )


class _EveryOther(Chooser):
    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, jnp.asarray(tried_units(group))


def _counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)
