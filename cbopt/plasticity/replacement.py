"""What all methods that replace units share. Each brings only a `Rater` and a `Chooser`."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.validation import INT32_MAX, check_choice, check_count
from cbopt.plasticity import callers, rehearsal, stacking
from cbopt.plasticity.guards import tick, when
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change, Moments
from cbopt.plasticity.reset import fresh, noise
from cbopt.plasticity.reset.slices import Patcher
from cbopt.plasticity.reset.units import unit_resets
from cbopt.plasticity.selection import measuring, micro_batches, replicas
from cbopt.plasticity.selection.binding import bind
from cbopt.plasticity.selection.cohorts import Cohort, cohorts
from cbopt.plasticity.selection.readings import checked_stats
from cbopt.plasticity.selection.records import Chooser, GroupState, Measure, Rater
from cbopt.plasticity.shards import find_shards, put, vary_like
from cbopt.plasticity.spans import unit_sums
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.declare import Units
from cbopt.units.layout import Group
from cbopt.units.stats import ActivationStats

Groups = Mapping[str, Group]


class UnitResetState(NamedTuple):
    """The state of `continual_backprop`, `redo` and `snr`. Counters stop at the limit of int32.

    Attributes:
        count: steps so far.
        sample_phase: steps since statistics were last read.
        replace_phase: steps since the last round of replacements.
        seed: the random stream, as two uint32 words.
        groups: a record for each group, by name.
        fresh: by path, a tensor's initial mean and deviation, or its copy in the fresh model.
        inner_state: the inner optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]
    sample_phase: jax.Array
    replace_phase: jax.Array
    seed: jax.Array
    groups: dict[str, GroupState]
    fresh: dict[str, Any]
    inner_state: optax.OptState


class Rated(NamedTuple):
    """For each cohort, its members' records and whether each is due for a replacement."""

    cohorts: list[Cohort]
    records: list[GroupState]
    due: list[jax.Array]

    def by_name(self, stacks: Sequence[Any], at: Sequence[Any] = ()) -> dict[str, Any]:
        parts = (cohort.unstack(x, at) for cohort, x in zip(self.cohorts, stacks, strict=True))
        return {name: own for part in parts for name, own in part.items()}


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

    state_type = UnitResetState
    keywords = ("activations",)
    resets: ClassVar[Literal["units"] | None] = "units"
    _handles_blocks = _replaces_units = True

    def __post_init__(self) -> None:
        noise.check_key(self.key)
        check_count(1, replace_every=self.replace_every, sample_every=self.sample_every)
        check_choice(("typical", "zero", "keep"), moments=self.moments)
        if self.fresh is not None and self.initial is not None:
            raise ValueError("Give fresh, for the new weights themselves, or initial, not both.")

    @property
    def name(self) -> str:
        return self.label

    def init(self, params: PyTree) -> UnitResetState:
        weights, groups = leaves_by_path(params), bind(self.networks, params)
        shards, seed = find_shards(weights), noise.seed_from(self.key)

        def record(group: Group) -> GroupState:
            measure = measuring.of_weights(group, weights.__getitem__, shards, seed)
            signals = self.rater.init(group.shape, measure)
            utility = jnp.array(self.rater.utility_of(signals))  # a copy: it may be a signal
            if self.rater.needs_activations:
                signals |= micro_batches.init(group.shape)
            age, budget = jnp.zeros(group.shape, jnp.int32), self.chooser.initial_budget(group)
            return GroupState(age, utility, signals, budget, _counter())

        records = {name: record(group) for name, group in groups.items()}
        # Where `shard_map` gives each device its own run, ages and budgets will differ too.
        records = vary_like(records, (records, seed))
        sources = fresh.remember(groups, weights, self.fresh, self.initial, seed)
        return UnitResetState(_counter(), _counter(), _counter(), seed, records, sources, None)

    def gradient(self, step: Step, state: UnitResetState) -> tuple[Tensors, UnitResetState]:
        # Before any method replaces one, so that afterwards age 0 means "replaced in this step".
        groups = self._groups(step, state)
        training, aged = _training(groups, step), dict(state.groups)
        if self.rater.needs_activations:
            micro_batches.add(state.groups, lambda: self._stats(step, training), self.label)
        for name in groups:
            age = aged[name].age
            age = optax.safe_increment(age) if name in training else jnp.maximum(age, 1)
            aged[name] = aged[name]._replace(age=age)
        return {}, state._replace(groups=aged)

    def weights(self, step: Step, state: UnitResetState) -> tuple[Step, UnitResetState]:
        groups = self._groups(step, state)
        if not groups:
            return step, state
        _check_trained(groups, step.frozen)
        fresh.check_sources(fresh.drawn_spans(groups), state.fresh, copies=self.fresh is not None)
        if not (groups := _training(groups, step)):
            return step, state
        if directions := rehearsal.current():
            directions.groups.update(groups)
        records, sums = micro_batches.taken(state.groups)
        stats = self._stats(step, groups)
        replicas.check_agreement(stats, records, step, self.axis_name, self.label)
        if sums and callers.multi_steps_states():
            stats = {name: sums[name] for name in stats}
        state, rated = self._rate(step, state._replace(groups=records), groups, stats)
        step, state = self._replace(step, state, groups, rated)
        records = micro_batches.emptied(state.groups, sums)
        return step, state._replace(count=optax.safe_increment(state.count), groups=records)

    def follow(self, step: Step, state: UnitResetState, renewed: Tensors) -> UnitResetState:
        """A unit whose incoming weights are all new is a new unit."""

        def kept(path: str) -> jax.Array:
            return put(renewed[path], 0, jnp.ones_like(step.old[path], jnp.float32))

        records = dict(state.groups)
        for name, group in self._groups(step, state).items():
            if all(span.path in renewed for span in group.incoming):
                is_new = unit_sums(group.incoming, kept, step.shards) == 0
                records[name] = self._renewed(records[name], is_new)
        return state._replace(groups=records)

    def _outlook(self, params: PyTree, frozen: frozenset[str]) -> tuple[Collection[str], Change]:
        groups = bind(self.networks, params)
        _check_trained(groups, frozen)
        return _paths(groups), self.moments

    def _group_names(self) -> set[str]:
        return {name for network in self.networks for name in network or ()}

    def _groups(self, step: Step, state: UnitResetState) -> dict[str, Group]:
        whole = {
            path: jax.ShapeDtypeStruct(step.shards[path].whole_shape, jnp.result_type(leaf))
            for path, leaf in step.old.items()
            if hasattr(leaf, "dtype")
        }
        groups = bind(self.networks, whole)
        expected = {name: group.shape for name, group in groups.items()}
        found = {name: record.age.shape for name, record in state.groups.items()}
        if found != expected:
            raise ValueError(
                f"The state is for the units {found}, but these parameters have {expected}. "
                "Carry it over with cbopt.adopt_state(tx, params, state). If shard_map splits "
                "the parameters, call init outside it and pass their PartitionSpecs as "
                "param_specs=."
            )
        return groups

    def _stats(self, step: Step, groups: Groups) -> dict[str, ActivationStats]:
        if not self.rater.needs_activations or not groups:
            return {}
        stats = checked_stats(step.extra.get("activations"), groups, step.groups, self.label)
        return replicas.merged(stats, self.axis_name)

    def _rate(
        self, step: Step, state: UnitResetState, groups: Groups, stats: dict[str, ActivationStats]
    ) -> tuple[UnitResetState, Rated]:
        """The state with its clocks moved on, and the records after this step's readings."""
        sample_phase, sampled = tick(state.sample_phase, self.sample_every)
        replace_phase, is_round = tick(state.replace_phase, self.replace_every)
        for record in state.groups.values():
            self.rater.check(record.signals)
        chooser = self.chooser.among(groups)
        found = cohorts(groups, step, chooser, state.groups, stats)
        seeds = [cohort.stack(dict.fromkeys(groups, state.seed)) for cohort in found]
        readings = [cohort.stack(stats) for cohort in found]

        def read(_: Group, __: Chooser, measure: Measure, record: GroupState, stats: Any) -> Any:
            signals = self.rater.read(record.signals, stats, measure, sampled, record.age > 0)
            return record._replace(signals=signals)

        def read_all(stacks: list[GroupState]) -> list[GroupState]:
            each = zip(found, seeds, stacks, readings, strict=True)
            return [cohort.map(read, chooser, step, seed, *rest) for cohort, seed, *rest in each]

        def plan(group: Group, chooser: Chooser, _: Measure, record: GroupState) -> Any:
            record = record._replace(utility=self.rater.utility_of(record.signals))
            record, due = chooser.plan(group, record, state.count, is_round)
            return record, due | bool(rehearsal.current())

        # A condition costs more than a reading of activations.
        stacks = [cohort.stack(state.groups) for cohort in found]
        stacks = when(sampled if self.rater.reads_tensors else True, read_all, stacks)
        each = zip(found, seeds, stacks, strict=True)
        plans = [cohort.map(plan, chooser, step, seed, stack) for cohort, seed, stack in each]
        state = state._replace(sample_phase=sample_phase, replace_phase=replace_phase)
        return state, Rated(found, [x[0] for x in plans], [x[1] for x in plans])

    def _replace(
        self, step: Step, state: UnitResetState, groups: Groups, rated: Rated
    ) -> tuple[Step, UnitResetState]:
        chooser = _Rehearsed() if rehearsal.current() else self.chooser.among(groups)
        any_due = functools.reduce(jnp.logical_or, map(jnp.any, rated.due), jnp.zeros((), bool))
        # An update made from state that is then mended has to be written out in any case.
        stateful = step.followed(_paths(groups), self.moments)
        fusable = step.results.keys() - stateful if step.additive else set()
        patcher = Patcher.of(groups, fusable, chooser.takes_one, step.shards)
        whole, blanks = patcher.split(step.results)
        nobody = {name: jnp.zeros(group.shape, bool) for name, group in groups.items()}
        rows = {name: np.uint32(row) for row, name in enumerate(groups, 2)}
        longest = max((len(x.members) for x in rated.cohorts if len(x.members) > 1), default=0)
        indices = functools.partial(stacking.indices, longest)

        def replace(carried: Any) -> Any:
            whole, _, states, stacks, seed, _ = carried
            seeds = noise.split(seed, 2 + len(groups))
            now = dataclasses.replace(step, results=step.results | whole, states=states)
            chosen, stacks = dict(nobody), list(stacks)
            for index, cohort in enumerate(rated.cohorts):
                own = seeds[cohort.stack(rows)], stacks[index], rated.due[index]
                stacks[index], units = cohort.map(self._choose, chooser, now, *own)
                chosen |= cohort.unstack(units)
            now = dataclasses.replace(now, results=patcher.split(step.results)[1] | whole)
            resets = unit_resets(groups, chosen, state.fresh, seeds[1], step, chooser.takes_one)
            now = now.rewrite(resets, self.moments)
            whole, patches = patcher.split(now.results)[0], patcher.cut(now.results, chosen)
            return whole, patches, now.states, stacks, jnp.where(any_due, seeds[0], seed), indices()

        # Only what may change passes through the condition.
        whole = {path: whole[path] for path in _paths(groups) if path in whole}
        carried = (
            whole,
            patcher.cut(blanks, nobody),
            step.states,
            rated.records,
            state.seed,
            indices(),
        )
        whole, patches, states, stacks, seed, at = when(any_due, replace, carried)
        results = patcher.apply(step.results | whole, patches)
        step = dataclasses.replace(step, results=results, states=states)
        return step, state._replace(groups=state.groups | rated.by_name(stacks, at), seed=seed)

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


class _Rehearsed(Chooser):
    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, jnp.asarray(rehearsal.cast(group))


def _counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def _paths(groups: Groups) -> list[str]:
    return list(dict.fromkeys(span.path for group in groups.values() for span in group.spans))


def _training(groups: Groups, step: Step) -> dict[str, Group]:
    """A group sits out a step in which one of its tensors has no gradient, and so must not move."""
    return {n: g for n, g in groups.items() if all(span.path in step.grads for span in g.spans)}


def _check_trained(groups: Groups, frozen: Collection[str]) -> None:
    for group in groups.values():
        for path in (span.path for span in group.spans):
            if path in frozen:
                raise ValueError(
                    f"Group {group.name!r} resets {path!r}, but the optimizer freezes it, so it "
                    "could never learn again. Train that tensor, or drop the group: "
                    f"units.without({group.name!r})."
                )
