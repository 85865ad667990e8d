"""Trains a user's model with one transformation, a stretch at a time, for all seeds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core import stepping
from cbopt._core.paths import PyTree
from cbopt.averaging import evaluation_params
from cbopt.comparison import records, stacks
from cbopt.comparison.models import Arrays
from cbopt.comparison.programs import Program
from cbopt.comparison.stacks import Segment, Span
from cbopt.comparison.streams import Batch
from cbopt.comparison.stretches import Schedule, Stretch
from cbopt.comparison.trial import Trial
from cbopt.plasticity.nesting import checked_inner
from cbopt.replay import Reservoir, reservoir

# A loss can overflow while the weights stay finite. Fewer batches than this may just be bad.
_LEAST_BAD_LOSSES = 10


class Learner(NamedTuple):
    """All that a step changes.

    Attributes:
        served_state: the model's state for the evaluation weights, if they are not `params`.
    """

    params: PyTree
    model_state: Arrays
    served_state: Arrays | None
    state: optax.OptState
    memory: Reservoir | None


class Run(NamedTuple):
    learner: Learner
    has_diverged: np.ndarray


class Trainer:
    """Seeds take turns on one compiled program, so the model may be sharded as its `init` likes."""

    def __init__(
        self,
        trial: Trial,
        schedule: Schedule,
        name: str,
        given: Any,
        capacity: int | None,
        replayed: int | None,
    ) -> None:
        self._trial, self._schedule, self._name, self._given = trial, schedule, name, given
        self._capacity, self._replayed = capacity, replayed
        self._train = Program(self._steps, donates=True)
        self._init, self._evaluation_params = Program(self._first), Program(evaluation_params)

    def start(self) -> list[Run]:
        return [Run(self.learner(i), np.zeros((), bool)) for i in range(len(self._trial.seeds))]

    def advance(self, run: list[Run], data: Stretch, index: int) -> tuple[list[Run], np.ndarray]:
        results = [self._advance(own, data, seed) for seed, own in enumerate(run)]
        return [own for own, _ in results], np.stack([row for _, row in results])

    def learner(self, seed: int) -> Learner:
        """Before the first step."""
        network_key, method_key, data_key = self._trial.keys[seed]
        params, model_state = self._trial.start(network_key)
        served_state, state = self._init(params, model_state, method_key)
        memory = None
        if self._capacity is not None:
            memory = reservoir(self._trial.example.arrays, capacity=self._capacity, key=data_key)
        # Each array is donated, so none may be the user's, or another's.
        return jax.tree.map(jnp.copy, Learner(params, model_state, served_state, state, memory))

    def programs(
        self, learner: Learner, learnt: Sequence[Batch], held_out: Sequence[Batch]
    ) -> Iterator[str]:
        """The fingerprint of the program that trains on each batch, or that scores it."""
        trial, keys = self._trial, self._trial.keys[0]
        for batch in learnt:
            (segment,) = stacks.segments([(batch, batch)], self._schedule.every)
            yield self._train.fingerprint(learner, *self._spans(segment), _raw(keys))
        for batch in held_out:
            given = learner.params, learner.model_state, batch.arrays, keys[2]
            yield trial.batch_scores.fingerprint(*given)

    def _build(self, key: jax.Array) -> optax.GradientTransformationExtraArgs:
        is_built = hasattr(self._given, "init") or not callable(self._given)
        return checked_inner(self._given if is_built else self._given(key), repr(self._name))

    def _first(self, params: PyTree, model_state: Arrays, key: jax.Array) -> tuple[Any, Any]:
        """`Learner.served_state` and `Learner.state`."""
        state = self._build(key).init(params)
        pairs = zip(*map(jax.tree.leaves, (params, evaluation_params(state, params))), strict=True)
        return None if all(own is served for own, served in pairs) else model_state, state

    def _served(self, learner: Learner, is_traced: bool = False) -> tuple[PyTree, Arrays]:
        """The weights and the state to score."""
        if learner.served_state is None:
            return learner.params, learner.model_state
        find = evaluation_params if is_traced else self._evaluation_params
        return find(learner.state, learner.params), learner.served_state

    def _advance(self, run: Run, data: Stretch, seed: int) -> tuple[Run, np.ndarray]:
        trial, stream = self._trial, seed % len(data.turns)
        turns, count = data.turns[stream], len(trial.scores)
        online = np.full((sum(bool(turn.scored) for turn in turns), count), np.nan)
        if turns and not run.has_diverged:
            run, online = self._trained(run.learner, data.segments[stream], trial.keys[seed])
        held_out = np.full((len(trial.held_out[seed]), count), np.nan)
        if len(held_out) and data.evaluates and not run.has_diverged:
            served = self._served(run.learner)
            held_out = trial.evaluate(
                lambda x, key: trial.batch_scores(*served, x.arrays, key), seed
            )
        return run, records.row(data, turns, online, held_out, bool(run.has_diverged))

    def _trained(
        self, learner: Learner, segments: Sequence[Segment], keys: Sequence[jax.Array]
    ) -> tuple[Run, np.ndarray]:
        """The run, and batches × scores. Nothing is fetched until all calls have been made."""
        trial, raw_keys, scores, losses = self._trial, _raw(keys), [], []
        for segment in segments:
            if segment.learnt:
                learner, found, loss = self._train(learner, *self._spans(segment), raw_keys)
                losses.append((loss, segment.count))
            elif segment.scored:
                span = segment.span(segment.scored)
                found = trial.span_scores(span, keys[2], *self._served(learner))
            if segment.scored:
                scores.append((found, segment.count))
        values = [value for x, count in losses for value in np.asarray(x)[:count]]
        has_loss = len(values) < _LEAST_BAD_LOSSES or np.isfinite(values).any()
        has_diverged = np.array(not (has_loss and trial.is_finite(learner.params)))
        online = [np.asarray(x)[:count] for x, count in scores]
        return Run(learner, has_diverged), np.vstack([np.empty((0, len(trial.scores))), *online])

    def _spans(self, segment: Segment) -> tuple[Span, Span | None]:
        """What to learn, and what to score if that is not the same."""
        assert segment.learnt
        # With nothing to score, it scores what it learns, and so needs no program of its own.
        scored = segment.span(segment.scored or segment.learnt) if self._schedule.delay else None
        return segment.span(segment.learnt), scored

    def _steps(
        self, learner: Learner, learnt: Span, scored: Span | None, raw_keys: Sequence[jax.Array]
    ) -> tuple[Learner, jax.Array, jax.Array]:
        """The learner, and each step's scores and loss."""
        method_key, data_key = map(jax.random.wrap_key_data, raw_keys)
        tx = self._build(method_key)

        def step(index: jax.Array, carry: Any) -> Any:
            learner, scores, losses = carry
            own = learnt.at(index, data_key)
            other = scored.at(index, data_key) if scored else own
            found = self._trial.scores_of(*self._served(learner, is_traced=True), *other)
            learner, loss = self._step(tx, learner, *own)
            return learner, scores.at[index].set(found), losses.at[index].set(jnp.float32(loss))

        start = learner, self._trial.no_scores(learnt), jnp.zeros(learnt.length, jnp.float32)
        return jax.lax.fori_loop(0, learnt.bounds[2], step, start)

    def _step(
        self, tx: Any, learner: Learner, batch: PyTree, key: jax.Array
    ) -> tuple[Learner, jax.Array]:
        trial, (params, old_state, served_state, state, memory) = self._trial, learner
        extra = dict(trial.extra(batch)) if trial.extra else {}
        if memory is not None:
            batch, memory = memory.mix(batch, self._replayed)
        model_state, found = trial.gradient(params, old_state, batch, key)
        found["value_fn"] = lambda params: trial.loss_of(params, old_state, batch, key)[0]
        params, state = stepping.step(tx, params, state, found["grad"], **found | extra)
        if served_state:  # The batch statistics of the weights that train do not fit others.
            served = evaluation_params(state, params)
            served_state = trial.state_after(served, served_state, batch, key)
        return Learner(params, model_state, served_state, state, memory), found["value"]


def _raw(keys: Sequence[jax.Array]) -> list[jax.Array]:
    """The method's and the data's. Typed keys would double the cost of a call for one step."""
    return [jax.random.key_data(key) for key in keys[1:]]
