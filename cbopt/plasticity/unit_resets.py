"""The driver of every method that replaces units. A method itself is only a `Chooser`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.validation import check_static_int
from cbopt.plasticity import fresh as fresh_weights
from cbopt.plasticity import noise, rewriting
from cbopt.plasticity.guards import tick, when
from cbopt.plasticity.mending import check_moments
from cbopt.plasticity.patches import Patcher
from cbopt.plasticity.readings import checked_stats
from cbopt.plasticity.shards import Shard, find_shards, vary_like, varying_axes
from cbopt.plasticity.spans import unit_magnitudes
from cbopt.plasticity.state_map import find_slots
from cbopt.plasticity.tracking import Measure, Tracker
from cbopt.plasticity.wrapper import Step, Tensors, checked_inner, wrap
from cbopt.units.declare import Units
from cbopt.units.layout import Group, Span, check_units, resolve

_INT32_MAX = 2**31 - 1


class GroupState(NamedTuple):
    """One group's record. Its arrays have the group's stack shape, then one entry per unit.

    Attributes:
        age: steps since each unit was made.
        utility: each unit's utility.
        signals: the running averages and weight norms that the utility reads, by name.
        budget: the replacements owed, for each copy in the stack; `None` for ReDo.
        replacements: the number of replacements so far, a scalar.
    """

    age: jax.Array
    utility: jax.Array
    signals: dict[str, jax.Array]
    budget: jax.Array | None
    replacements: jax.Array


class UnitResetState(NamedTuple):
    """The state of `continual_backprop` and `redo`. Counters stop at the limit of int32.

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


class Chooser(Protocol):
    """Says when a group has units to replace, and which."""

    def initial_budget(self, group: Group) -> jax.Array | None: ...

    def takes_one(self, group: Group) -> bool:
        """Whether a round is certain to replace at most one unit of each copy in the stack."""

    def plan(
        self, name: str, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        """The record, and whether a replacement is due. It runs at every step."""

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        """The record, and a mask of the units to replace. `known` marks those with a utility."""


def replace_units(
    method: str,
    inner: optax.GradientTransformation,
    units: Mapping[str, Units],
    chooser: Chooser,
    tracker: Tracker,
    *,
    key: jax.Array,
    replace_every: int,
    sample_every: int,
    moments: str,
    fresh: PyTree | None,
) -> optax.GradientTransformationExtraArgs:
    inner = checked_inner(inner)
    check_units(units)
    noise.check_key(key)
    check_static_int(1, replace_every=replace_every, sample_every=sample_every)
    check_moments(moments)
    units = dict(units)

    def init(params: PyTree) -> UnitResetState:
        weights = leaves_by_path(params)
        shards = find_shards(weights)
        groups = resolve(units, params)
        inner_state = inner.init(params)
        find_slots(inner_state, shards, moments)
        seed = noise.seed_from(key)

        def record(group: Group) -> GroupState:
            signals = tracker.init(
                group.shape, _measure(group, weights.__getitem__, {}, shards, seed)
            )
            utility = jnp.array(tracker.utility_of(signals))  # a copy: it may be a signal itself
            age = jnp.zeros(group.shape, jnp.int32)
            return GroupState(age, utility, signals, chooser.initial_budget(group), _counter())

        records = {name: record(group) for name, group in groups.items()}
        # Where `shard_map` gives each device its own run, ages and budgets will differ too.
        records = vary_like(records, (records, seed))
        sources = fresh_weights.remember(
            _drawn(groups), weights, None if fresh is None else leaves_by_path(fresh)
        )
        return UnitResetState(
            _counter(), _counter(), _counter(), seed, records, sources, inner_state
        )

    def edit(
        step: Step, results: Tensors, state: UnitResetState, activations: Any, param_specs: PyTree
    ) -> tuple[Tensors, UnitResetState]:
        shards = find_shards(step.old, param_specs)
        groups = _resolve_for_step(units, step, results, shards, state)
        stats = checked_stats(activations, groups, method) if tracker.needs_activations else {}
        _check_replicas_agree(stats, step, shards, state)
        fresh_weights.check_sources(_drawn(groups), state.fresh, copies=fresh is not None)

        def measure(name: str, results: Tensors, seed: jax.Array) -> Measure:
            return _measure(
                groups[name], lambda p: step.weight(p, results[p]), step.grads, shards, seed
            )

        sample_phase, sampled = tick(state.sample_phase, sample_every)
        replace_phase, is_round = tick(state.replace_phase, replace_every)
        records, due = {}, {}
        for name, record in state.groups.items():
            tracker.check(record.signals)
            now = measure(name, results, state.seed)
            signals = tracker.read(record.signals, stats.get(name), now, sampled)
            age = optax.safe_increment(record.age)
            record = record._replace(age=age, signals=signals, utility=tracker.utility_of(signals))
            records[name], due[name] = chooser.plan(name, record, state.count, is_round)
        any_due = functools.reduce(jnp.logical_or, due.values())

        # An update made from state that is then mended has to be written out in any case.
        stateful = {slot.path for slot in find_slots(state.inner_state, shards, moments)}
        fusable = results.keys() - stateful if step.additive else set()
        patcher = Patcher.of(groups, fusable, chooser.takes_one, shards)

        def replace(carried: Any) -> Any:
            whole, _, inner_state, records, seed = carried
            next_seed, draw_seed, *group_seeds = noise.split(seed, 2 + len(groups))
            chosen, records = {}, dict(records)
            for name, group_seed in zip(groups, group_seeds, strict=True):
                now = measure(name, results | whole, group_seed)
                records[name], chosen[name] = _choose(
                    chooser, tracker, groups[name], records[name], due[name], now
                )
            resets = rewriting.unit_resets(groups, chosen, state.fresh, draw_seed, shards)
            tensors = patcher.split(results)[1] | whole
            tensors, inner_state = rewriting.rewrite(
                step, tensors, inner, inner_state, resets, moments, shards
            )
            whole, patches = patcher.split(tensors)[0], patcher.cut(tensors, chosen)
            return whole, patches, inner_state, records, jnp.where(any_due, next_seed, seed)

        whole, blanks = patcher.split(results)
        nobody = {name: jnp.zeros(group.shape, bool) for name, group in groups.items()}
        carried = (whole, patcher.cut(blanks, nobody), state.inner_state, records, state.seed)
        whole, patches, inner_state, records, seed = when(any_due, replace, carried)
        results = patcher.apply(results | whole, patches)
        count = optax.safe_increment(state.count)
        return results, UnitResetState(
            count, sample_phase, replace_phase, seed, records, state.fresh, inner_state
        )

    return wrap(method, inner, UnitResetState, init, edit, ("activations", "param_specs"))


def _drawn(groups: Mapping[str, Group]) -> list[Span]:
    return [span for group in groups.values() for span in group.incoming + group.attached]


def _counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def _choose(
    chooser: Chooser,
    tracker: Tracker,
    group: Group,
    record: GroupState,
    due: jax.Array,
    measure: Measure,
) -> tuple[GroupState, jax.Array]:
    def choose(unchanged: tuple[GroupState, jax.Array]) -> tuple[GroupState, jax.Array]:
        signals = tracker.refresh(record.signals, measure)
        rated = record._replace(signals=signals, utility=tracker.utility_of(signals))
        rated, chosen = chooser.choose(group, rated, tracker.is_known(signals))
        room = _INT32_MAX - rated.replacements
        renewed = rated._replace(
            age=jnp.where(chosen, 0, rated.age),
            utility=jnp.where(chosen, 0, rated.utility),
            signals=tracker.forget(signals, chosen),
            replacements=rated.replacements + jnp.minimum(chosen.sum(dtype=jnp.int32), room),
        )
        return optax.tree.where(due, (renewed, chosen), unchanged)

    return when(due, choose, (record, jnp.zeros_like(record.age, bool)))


def _measure(
    group: Group, weight: Any, grads: Tensors, shards: Mapping[str, Shard], seed: jax.Array
) -> Measure:
    """Reads the signals that do not come from activations."""

    def measure(signal: str) -> jax.Array:
        if signal == "noise":
            return noise.uniform(seed, jnp.zeros(group.shape)) / 2 + 0.5
        spans = group.outgoing if signal == "outgoing" else group.incoming
        return unit_magnitudes(spans, grads.__getitem__ if signal == "gradient" else weight, shards)

    return measure


def _resolve_for_step(
    units: Mapping[str, Units],
    step: Step,
    results: Tensors,
    shards: Mapping[str, Shard],
    state: UnitResetState,
) -> dict[str, Group]:
    whole = {
        path: jax.ShapeDtypeStruct(shards[path].whole_shape, jnp.result_type(leaf))
        for path, leaf in step.old.items()
        if hasattr(leaf, "dtype")
    }
    groups = resolve(units, whole)
    expected = {name: group.shape for name, group in groups.items()}
    found = {name: record.age.shape for name, record in state.groups.items()}
    if found != expected:
        raise ValueError(
            f"The state is for the units {found}, but these parameters have {expected}. Use the "
            "units that the state was made with, or call init again. If shard_map splits the "
            "parameters, call init outside it and pass their PartitionSpecs as param_specs=."
        )
    for group in groups.values():
        for span in group.spans:
            if span.path not in results:
                raise ValueError(
                    f"Group {group.name!r} resets {span.path!r}, but its gradient is None, so it "
                    "could never learn again. Train that tensor, or drop the group."
                )
    return groups


def _check_replicas_agree(
    stats: Mapping[str, Any], step: Step, shards: Mapping[str, Shard], state: UnitResetState
) -> None:
    """Under `shard_map`, devices that share a network must choose the same units."""
    own_run = varying_axes(state.groups)
    if axes := varying_axes(stats) - own_run:
        raise ValueError(
            f"The activations differ along the mesh axes {sorted(axes)}, so the devices would "
            "replace different units. Merge them first with jax.lax.psum over those axes."
        )
    for path, weight in step.old.items():
        if axes := varying_axes(weight) - own_run - set(shards[path].mesh_axes):
            raise ValueError(
                f"{path!r} is split along the mesh axes {sorted(axes)}. Inside shard_map, pass "
                "the parameters' PartitionSpecs as param_specs=."
            )
