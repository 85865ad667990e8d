"""Two endless streams of tasks, from Dohare et al. (Nature 632, 2024)."""

import dataclasses
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import optax


class Problem(Protocol):
    """A task depends on the run's key and its own index alone, so a run can resume anywhere."""

    title: ClassVar[str]
    metric: ClassVar[str]
    vectorise_seeds: ClassVar[bool]

    @property
    def widths(self) -> tuple[int, ...]: ...

    def task(self, data: Any, key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The task's inputs and targets, in order."""

    def loss_and_metric(
        self, output: jax.Array, target: jax.Array
    ) -> tuple[jax.Array, jax.Array]: ...


@dataclasses.dataclass(frozen=True)
class Regression:
    """A fixed network of 100 threshold units maps 20 bits to a number; 15 bits change slowly.

    Attributes:
        examples: examples between changes of the slow bits.
        width: the learner's hidden units.
        flip: a change flips `"one"` slow bit, as in Nature, or redraws `"all"`.
        target: the thresholds of the `"paper"`, or of the authors' `"code"`, which counts the
            bias with the other sign.
    """

    examples: int
    width: int
    flip: str
    target: str

    title: ClassVar[str] = "Slowly-changing regression"
    metric: ClassVar[str] = "squared error"
    vectorise_seeds: ClassVar[bool] = True

    @property
    def widths(self) -> tuple[int, ...]:
        return (20, self.width, 1)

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
class Permuted:
    """Each task is one shuffled pass over some images, under a new permutation of the pixels."""

    examples: int
    width: int
    pixels: int
    classes: int

    title: ClassVar[str] = "Permuted images"
    metric: ClassVar[str] = "online accuracy (%)"
    vectorise_seeds: ClassVar[bool] = False  # one network at a time stays in the CPU's cache

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.pixels, self.width, self.width, self.width, self.classes)

    def task(self, data: Any, key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        images, labels = data
        order_key, pixel_key = jax.random.split(jax.random.fold_in(key, index))
        order = jax.random.permutation(order_key, len(images))[: self.examples]
        return images[order][:, jax.random.permutation(pixel_key, self.pixels)], labels[order]

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss = optax.softmax_cross_entropy_with_integer_labels(output, target).mean()
        return loss, 100 * jnp.mean(output.argmax(-1) == target)
