"""Trains one method on one problem, a task at a time, for all seeds."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import cbopt
from cbopt._core.paths import PyTree
from cbopt.comparison import runner, seeds
from cbopt.suite.problem import Fit, Learner, Problem

# What plastic saw and did, in total, under its names in `cbopt.diagnostics.summary`.
ACTIONS = ("alarm_steps", "total_pull", "replacements")
# And what lifelong has learnt.
LEARNT = ("rate", "strong_rate", "decay")
MEASURES: tuple[str, ...] = (
    "metric",
    "dead_share",
    "effective_rank",
    "weight_magnitude",
    "held_out",
)
MEASURES += (*ACTIONS, *LEARNT)
# With no weight decay, AdamW is Adam.
OPTIMIZERS: dict[str, Callable[..., Any]] = {"sgd": cbopt.sgd, "adam": cbopt.adamw}
_PROBE_EXAMPLES = 2000

Build: TypeAlias = Callable[..., optax.GradientTransformation]
"""From the problem, a key and any traced numbers, by keyword, to a transformation."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """`start()` gives a run, and `advance(run, data, index)` trains it on one more task.

    Compiling costs more than training. So trainers that differ only in their seeds or `numbers`
    share a program, and what does not depend on the method is compiled once for each problem.

    Attributes:
        numbers: hyperparameters that `build` gets as traced values.
        renews: whether each task starts with a new network and optimizer.
    """

    problem: Problem
    build: Build
    seeds: Sequence[int]
    numbers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    renews: bool = False

    def start(self, index: int = 0) -> Any:
        network_keys, method_keys, _ = seeds.keys(tuple(self.seeds))
        params = _draw_params(self.problem, network_keys, index)
        state = _init(self.problem, self.build, dict(self.numbers), params, method_keys)
        return {"params": params, "state": state}

    def advance(self, run: Any, data: Any, index: int) -> tuple[Any, np.ndarray]:
        """The run, and the task's `MEASURES` for each seed.

        All are NaN for a seed that has diverged, and so is one that does not apply.
        """
        run, metric, x = self._learn(run, data, index)
        health, kept = _probe(self.problem, run["params"], x), self._kept(run, data, index)
        measures = np.column_stack([metric, health, kept, _actions(run["state"], len(x))])
        return run, np.where(np.isnan(measures[:, :1]), np.float32("nan"), measures)

    def check(self, data: Any) -> None:
        """Traces a task, so that a method which does not fit the problem fails before any work."""
        jax.eval_shape(lambda data: self._learn(self.start(), data, 0), data)

    def metrics(self, data: Any, tasks: int) -> np.ndarray:
        """The metric and the held-out one alone, for a whole run: seeds × 2 × tasks."""
        (curve,) = train({"": _Unprobed(**vars(self))}, data, tasks)
        return curve.transpose(1, 2, 0)

    def _kept(self, run: Any, data: Any, index: int) -> jax.Array:
        return _kept(self.problem, run["params"], data, seeds.keys(tuple(self.seeds))[2], index)

    def _learn(self, run: Any, data: Any, index: int) -> tuple[Any, jax.Array, jax.Array]:
        run = self.start(index) if self.renews and index else run
        _, method_keys, task_keys = seeds.keys(tuple(self.seeds))
        task = _draw_task(self.problem, data, task_keys, index)
        learner, metric, x = _train(
            self.problem, self.build, dict(self.numbers), Learner(**run), task, method_keys
        )
        return learner._asdict(), _unless_diverged(metric, learner.params), x


class _Unprobed(Trainer):
    def advance(self, run: Any, data: Any, index: int) -> tuple[Any, np.ndarray]:
        run, metric, _ = self._learn(run, data, index)
        return run, np.column_stack([metric, self._kept(run, data, index)])


def train(
    trainers: Mapping[str, Trainer],
    data: Any,
    tasks: int,
    shows_progress: bool = False,
    manager: ocp.CheckpointManager | None = None,
) -> np.ndarray:
    """The measures, indexed by method, task, seed and measure."""
    metric = next(iter(trainers.values())).problem.metric
    progress = runner.Progress("task", metric, tasks) if shows_progress else None
    curves = runner.run(trainers, itertools.repeat(runner.Piece(data), tasks), progress, manager)
    return np.stack(list(curves.values()))


def by_measure(curve: np.ndarray) -> dict[str, np.ndarray]:
    """Seeds × tasks for each measure that applies, from tasks × seeds × `MEASURES`."""
    each = enumerate(zip(MEASURES, curve.T, strict=True))
    always = MEASURES.index("held_out")
    return {name: x for index, (name, x) in each if index < always or not np.isnan(x).all()}


def score(metric: np.ndarray) -> np.ndarray:
    """What methods are judged by: the mean over the second half of the tasks, the last axis."""
    return metric[..., metric.shape[-1] // 2 :].mean(-1)


def _over_seeds(problem: Problem, one: Callable[..., Any], *arrays: Any) -> Any:
    if problem.vectorise_seeds:
        return jax.vmap(one)(*arrays)
    return jax.lax.map(lambda each: one(*each), arrays)


@functools.partial(jax.jit, static_argnums=0)
def _draw_params(problem: Problem, keys: jax.Array, index: jax.Array) -> PyTree:
    later = jax.vmap(jax.random.fold_in, (0, None))(keys, ~jnp.uint32(index))
    return jax.vmap(problem.network.init)(jnp.where(index > 0, later, keys))


@functools.partial(jax.jit, static_argnums=0)
def _draw_task(problem: Problem, data: Any, keys: jax.Array, index: jax.Array) -> Any:
    return _over_seeds(problem, lambda key: problem.task(data, key, index), keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(problem: Problem, build: Build, numbers: Any, params: PyTree, keys: jax.Array) -> Any:
    build = functools.partial(build, **numbers)
    return jax.vmap(lambda own, key: problem.optimizer(build, key).init(own))(params, keys)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(problem: Problem, build: Build, numbers: Any, *each_seeds: Any) -> Any:
    def train_one(learner: Learner, task: Any, key: jax.Array) -> Any:
        fit = Fit(problem.optimizer(functools.partial(build, **numbers), key))
        learner, metric, x = problem.train(fit, learner, task)
        return learner, metric, x[:_PROBE_EXAMPLES]

    return _over_seeds(problem, train_one, *each_seeds)


@jax.jit
def _unless_diverged(metric: jax.Array, params: PyTree) -> jax.Array:
    return jnp.where(jax.vmap(seeds.is_finite)(params), metric, jnp.nan)


@functools.partial(jax.jit, static_argnums=0)
def _kept(problem: Problem, params: PyTree, data: Any, keys: jax.Array, index: jax.Array) -> Any:
    return _over_seeds(problem, lambda own, key: problem.kept(own, data, key, index), params, keys)


@functools.partial(jax.jit, static_argnums=1)
def _actions(states: optax.OptState, seeds: int) -> jax.Array:
    def of(state: optax.OptState) -> jax.Array:
        found = cbopt.diagnostics.summary(state=state)

        def each(name: str) -> jax.Array:
            """An actor and a critic may each have their own."""
            own = [x for key, x in found.items() if key.endswith(name)]
            return jnp.array(own or [jnp.nan], jnp.float32)

        actions = [each(f"plastic/{name}").sum() for name in ACTIONS]
        return jnp.stack([*actions, *(each(f"lifelong/{name}").mean() for name in LEARNT)])

    return jax.vmap(of, axis_size=seeds)(states)


@functools.partial(jax.jit, static_argnums=0)
def _probe(problem: Problem, params: PyTree, x: jax.Array) -> jax.Array:
    def probe_one(params: PyTree, x: jax.Array) -> jax.Array:
        hidden = [h.reshape(-1, h.shape[-1]) for h in problem.network.apply(params, x)[1].values()]
        dead = sum(cbopt.diagnostics.dead_share(h) * h.shape[1] for h in hidden)
        measures = [
            dead / sum(h.shape[1] for h in hidden),
            cbopt.diagnostics.effective_rank(hidden[-1]),
            cbopt.diagnostics.weight_magnitude(params),
        ]
        return jnp.stack(measures)

    return _over_seeds(problem, probe_one, params, x)
