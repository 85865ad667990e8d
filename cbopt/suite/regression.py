"""Regression problems that make their own data."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cbopt.suite.networks import MLP
from cbopt.suite.problem import Supervised


@dataclasses.dataclass(frozen=True)
class SlowBits(Supervised):
    """A fixed network of 100 threshold units maps 20 bits to a number; 15 bits change slowly.

    From Dohare et al. (Nature 632, 2024).

    Attributes:
        examples: examples between changes of the slow bits.
        width: the learner's hidden units.
        flip: a change flips `"one"` slow bit, as in Nature, or redraws `"all"`.
        target: the thresholds of the `"paper"`, or of the authors' `"code"`, which counts the
            bias with the other sign.
    """

    examples: int
    batch_size: int
    width: int
    flip: str
    target: str
    activation: Callable[[jax.Array], jax.Array] = jax.nn.relu

    metric = "squared error"
    higher_is_better = False
    vectorise_seeds = True

    @property
    def network(self) -> MLP:
        return MLP((20, self.width, 1), self.activation)

    def task(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        target_key, slow_key, fast_key = jax.random.split(key, 3)
        slow = jnp.broadcast_to(self._slow_bits(slow_key, index), (self.examples, 15))
        fast = jax.random.bernoulli(jax.random.fold_in(fast_key, index), shape=(self.examples, 5))
        x = jnp.concatenate([slow, fast], axis=1).astype(jnp.float32)
        return x, self.targets(target_key, x)

    def targets(self, key: jax.Array, x: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(key, (23, 100), jnp.float32)
        weights, bias, readout, offset = signs[:20], signs[20], signs[21], signs[22, 0]
        negatives = (weights < 0).sum(0) + ((bias < 0) if self.target == "paper" else bias / 2)
        return (x @ weights + bias > 0.7 * 21 - negatives) @ readout + offset

    def _slow_bits(self, key: jax.Array, index: jax.Array) -> jax.Array:
        if self.flip == "all":
            return jax.random.bernoulli(jax.random.fold_in(key, index), shape=(15,))

        def flip_one(task: jax.Array, bits: jax.Array) -> jax.Array:
            return bits ^ (
                jnp.arange(15) == jax.random.randint(jax.random.fold_in(key, task), (), 0, 15)
            )

        first = jax.random.bernoulli(jax.random.fold_in(key, 0), shape=(15,))
        return jax.lax.fori_loop(1, index + 1, flip_one, first)

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        error = jnp.mean((output[:, 0] - target) ** 2)
        return error, error


@dataclasses.dataclass(frozen=True)
class DriftingScale(Supervised):
    """Each task is a new random function, times a scale that swings from 1 to 100 and back.

    A swing takes ten tasks. The loss is the squared error as it comes, as for a value function
    whose rewards grow and shrink. The metric is relative to the targets' mean square.
    """

    examples: int
    batch_size: int
    width: int

    metric = "held-out relative error (%)"
    higher_is_better = False

    @property
    def network(self) -> MLP:
        return MLP((8, self.width, self.width, 1), jax.nn.gelu, norm=True)

    def task(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        input_key, teacher_key = jax.random.split(jax.random.fold_in(key, index))
        x = jax.random.normal(input_key, (self.examples + 500, 8))
        teacher = MLP((8, 8, 1), jnp.sin)
        y = jax.nn.standardize(teacher.apply(teacher.init(teacher_key), x)[0][:, 0])
        scale = 10 ** (1 - jnp.cos(2 * jnp.pi * index / 10))
        targets = jnp.stack([scale * y, jnp.full_like(y, scale)], -1)
        return x[500:], targets[500:], x[:500], targets[:500]

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        error = jnp.mean((output[:, 0] - target[:, 0]) ** 2)
        return error, 100 * error / target[0, 1] ** 2


@dataclasses.dataclass(frozen=True)
class SteadyRegression(Supervised):
    """One smooth function of eight inputs, learnt for very long. Nothing changes between tasks."""

    examples: int
    batch_size: int
    width: int

    metric = "relative error (%)"
    higher_is_better = False

    @property
    def network(self) -> MLP:
        return MLP((8, self.width, 1))

    def task(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._draw(key, index + 1, self.examples)

    def held_out(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._draw(key, 0, 2000)

    def _draw(
        self, key: jax.Array, part: jax.Array | int, size: int
    ) -> tuple[jax.Array, jax.Array]:
        input_key, teacher_key = jax.random.split(key)
        x = jax.random.normal(jax.random.fold_in(input_key, part), (size, 8))
        return x, jnp.tanh(x @ jax.random.normal(teacher_key, (8, 2)) / 2).sum(-1)

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        error = jnp.mean((output[:, 0] - target) ** 2)
        return error, 100 * error / jnp.mean(target**2)
