"""Trains a user's model with one transformation, a stretch at a time, for all seeds."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core import stepping
from cbopt._core.paths import PyTree
from cbopt.comparison import seeds
from cbopt.comparison.checkpoints import checksum
from cbopt.comparison.models import Model, call
from cbopt.comparison.streams import Stretch
from cbopt.plasticity.nesting import checked_inner
from cbopt.replay import Reservoir, reservoir
from cbopt.units.declare import Units
from cbopt.units.observing.observe import observe

COLUMNS = ("online", "scored", "step", "evaluated", "diverged")
"""A stretch's measures. The score on each held-out set follows them."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """What all transformations share.

    Attributes:
        held_out: for each seed, each set's batches.
        example: the first batch.
    """

    model: Model
    loss: Callable[..., Any]
    score: Callable[..., Any] | None
    extra: Callable[[PyTree], Mapping[str, Any]] | None
    units: Mapping[str, Units] | None
    seeds: tuple[int, ...]
    held_out: Sequence[Mapping[str, Sequence[PyTree]]]
    example: PyTree

    def keys(self, index: int) -> list[jax.Array]:
        return [keys[index] for keys in seeds.keys(self.seeds)]

    def scored(self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array) -> jax.Array:
        model = self.model.merged(params, state, is_scored=True)
        function, name = (self.score, "score") if self.score else (self.loss, "loss")
        return call(function, name, model, batch, key)[0].astype(jnp.float32)

    @functools.cached_property
    def _scored(self) -> Callable[..., jax.Array]:
        return jax.jit(self.scored)

    def evaluate(self, params: PyTree, state: PyTree, index: int) -> list[float]:
        """The score on each held-out set, in which each example counts the same."""
        key, found = self.keys(index)[2], []
        for batches in self.held_out[index].values():
            sizes = [next((len(x) for x in jax.tree.leaves(b) if x.ndim), 1) for b in batches]
            scores = [self._scored(params, state, batch, key) for batch in batches]
            found.append(float(np.average(jax.device_get(scores), weights=sizes)))
        return found


class Run(NamedTuple):
    params: PyTree
    model_state: PyTree
    state: optax.OptState
    memory: Reservoir | None
    has_diverged: jax.Array


class Trainer:
    """Seeds take turns on one compiled program, so the model may be sharded as its `init` likes."""

    def __init__(
        self, trial: Trial, name: str, given: Any, capacity: int | None, replayed: int | None
    ) -> None:
        self._trial, self._name, self._given = trial, name, given
        self._capacity, self._replayed = capacity, replayed
        self._train = jax.jit(self._steps, donate_argnums=0)
        self._init = jax.jit(lambda params, key: self._build(key).init(params))

    def start(self) -> list[Run]:
        return [self._start(index) for index in range(len(self._trial.seeds))]

    def advance(self, run: list[Run], data: Stretch, index: int) -> tuple[list[Run], np.ndarray]:
        runs, rows, trial = [], [], self._trial
        for seed, own in enumerate(run):
            online, scored = np.nan, 0
            if not own.has_diverged:
                batches = data.batches[seed % len(data.batches)]
                own, *sums = self._train(own, batches, data.first, data.count, trial.keys(seed))
                total, scored = (x.item() for x in sums)
                online = total / max(scored, 1)
            held_out = [np.nan] * len(trial.held_out[seed])
            if has_diverged := bool(own.has_diverged):
                online = np.nan
            elif data.evaluates:
                held_out = trial.evaluate(own.params, own.model_state, seed)
            runs.append(own)
            step = data.first + data.count
            rows.append([online, scored, step, data.evaluates, has_diverged, *held_out])
        return runs, np.array(rows, float)

    def fingerprint(self) -> int:
        """Of the first weights, and of the operations and constants in a step, in any order."""
        run, batches = self._start(0), jax.tree.map(lambda x: x[None], self._trial.example)
        program = self._train.lower(run, batches, 0, 1, self._trial.keys(0)).as_text()
        parts = set(re.findall(r"dense<[^>]*>|stablehlo\.\w+", program))
        return zlib.crc32(" ".join(sorted(parts)).encode(), checksum(run[:3]))

    def _build(self, key: jax.Array) -> optax.GradientTransformationExtraArgs:
        is_built = hasattr(self._given, "init") or not callable(self._given)
        return checked_inner(self._given if is_built else self._given(key), repr(self._name))

    def _start(self, index: int) -> Run:
        network_key, method_key, data_key = self._trial.keys(index)
        params, model_state = self._trial.model.start(network_key)
        memory = None
        if self._capacity is not None:
            memory = reservoir(self._trial.example, capacity=self._capacity, key=data_key)
        run = Run(params, model_state, self._init(params, method_key), memory, jnp.zeros((), bool))
        return jax.tree.map(jnp.copy, run)  # Each array is donated, so none may be the user's.

    def _steps(
        self, run: Run, batches: PyTree, first: jax.Array, count: jax.Array, keys: list[jax.Array]
    ) -> tuple[Run, jax.Array, jax.Array]:
        """The run, and the sum and number of the finite scores."""
        tx = self._build(keys[1])

        def step(index: jax.Array, carry: Any) -> Any:
            run, total, scored, has_loss = carry
            batch = jax.tree.map(lambda x: x[index], batches)
            key = jax.random.fold_in(keys[2], first + index)
            score = self._trial.scored(run.params, run.model_state, batch, key)
            run, loss = self._step(tx, run, batch, key)
            counts = jnp.isfinite(score)
            total, scored = total + jnp.where(counts, score, 0), scored + counts.astype(jnp.int32)
            return run, total, scored, has_loss | jnp.isfinite(loss)

        start = run, jnp.float32(0), jnp.int32(0), jnp.zeros((), bool)
        run, total, scored, has_loss = jax.lax.fori_loop(0, count, step, start)
        # A loss can overflow while the weights stay finite. One batch alone may just be bad.
        is_sound = seeds.is_finite(run.params) & (has_loss | (count < 10))
        return run._replace(has_diverged=~is_sound), total, scored

    def _step(self, tx: Any, run: Run, batch: PyTree, key: jax.Array) -> tuple[Run, jax.Array]:
        trial, memory = self._trial, run.memory
        extra = dict(trial.extra(batch)) if trial.extra else {}
        if memory is not None:
            batch, memory = memory.mix(batch, self._replayed)

        def loss(params: PyTree, state: PyTree, batch: PyTree, key: jax.Array) -> Any:
            model = trial.model.merged(params, state)
            value, returned = call(trial.loss, "loss", model, batch, key)
            return value, trial.model.state_after(model, state, returned)

        given = run.model_state, batch, key
        observed = loss if trial.units is None else observe(loss, trial.units, has_aux=True)
        (value, model_state), grads = jax.value_and_grad(observed, has_aux=True)(run.params, *given)
        if trial.units is not None:
            model_state, extra["activations"] = model_state
        extra = {"value": value, "grad": grads, "value_fn": lambda p: loss(p, *given)[0]} | extra
        params, state = stepping.step(tx, run.params, run.state, grads, **extra)
        return run._replace(
            params=params, model_state=model_state, state=state, memory=memory
        ), value
