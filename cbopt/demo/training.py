"""Trains one method on one problem, a task at a time, for all seeds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import cbopt
from cbopt.demo import network
from cbopt.demo.methods import Method
from cbopt.demo.problems import Problem

MEASURES = ("metric", "dead_share", "effective_rank", "weight_magnitude")
_PROBE_EXAMPLES = 2000


class Trainer:
    """`start()` gives a run, and `advance(run, data, index)` trains it on one more task."""

    def __init__(self, problem: Problem, method: Method, seeds: Sequence[int], batch_size: int):
        self.problem, self.method, self.batch_size = problem, method, batch_size
        self.units = network.units(problem.widths)
        self.keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), 3))(
            jnp.array(seeds)
        )
        self.start = jax.jit(lambda: jax.vmap(self._start_one)(self.keys))
        self.advance = jax.jit(self._advance, donate_argnums=0)

    def _start_one(self, keys: jax.Array) -> Any:
        params = network.init(keys[0], self.problem.widths)
        return {"params": params, "state": self.method.build(self.units, keys[1]).init(params)}

    def _advance(self, run: Any, data: Any, index: jax.Array) -> tuple[Any, jax.Array]:
        """The run, and the task's `MEASURES` for each seed."""
        one: Callable[..., Any] = functools.partial(self._advance_one, data, index)
        if self.problem.vectorise_seeds:
            return jax.vmap(one)((run, self.keys))
        return jax.lax.map(one, (run, self.keys))

    def _advance_one(self, data: Any, index: jax.Array, seed: Any) -> tuple[Any, jax.Array]:
        run, keys = seed
        tx = self.method.build(self.units, keys[1])

        def loss(params: network.Params, x: jax.Array, y: jax.Array) -> Any:
            output, hidden = network.apply(params, x)
            value, metric = self.problem.loss_and_metric(output, y)
            return value, (metric, hidden)

        def train_step(carry: Any, batch: Any) -> Any:
            params, state = carry
            grads, (metric, hidden) = jax.grad(loss, has_aux=True)(params, *batch)
            return cbopt.step(tx, params, state, grads, activations=hidden), metric

        x, y = self.problem.task(data, keys[2], index)
        batches = [part.reshape(-1, self.batch_size, *part.shape[1:]) for part in (x, y)]
        (params, state), metrics = jax.lax.scan(train_step, (run["params"], run["state"]), batches)
        hidden = list(network.apply(params, x[:_PROBE_EXAMPLES])[1].values())
        measures = [
            metrics.mean(),
            cbopt.diagnostics.dead_share(jnp.concatenate(hidden, axis=-1)),
            cbopt.diagnostics.effective_rank(hidden[-1]),
            cbopt.diagnostics.weight_magnitude(params),
        ]
        return {"params": params, "state": state}, jnp.stack(measures)
