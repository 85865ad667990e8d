"""What a problem is: a network, and a way to train it on one task after another."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

import cbopt
from cbopt._core.paths import PyTree
from cbopt.suite.networks import Hidden, Network

Loss: TypeAlias = Callable[..., tuple[jax.Array, tuple[jax.Array, Hidden]]]
"""From the parameters and a batch to `loss, (metric, hidden activations)`."""


class Learner(NamedTuple):
    """A network's parameters, and its optimizer's state."""

    params: PyTree
    state: optax.OptState


class Fit(NamedTuple):
    """The training loop, around a problem's `optimizer`."""

    tx: Any

    def __call__(
        self, learner: Learner, loss: Loss, batches: tuple[jax.Array, ...]
    ) -> tuple[Learner, jax.Array]:
        """Takes a step on each batch along the arrays' first axis. Also returns the mean metric."""

        def step(learner: Learner, batch: tuple[jax.Array, ...]) -> Any:
            grads, (metric, hidden) = jax.grad(loss, has_aux=True)(learner.params, *batch)
            return Learner(*cbopt.step(self.tx, *learner, grads, activations=hidden)), metric

        learner, metrics = jax.lax.scan(step, learner, batches)
        return learner, metrics.mean()


class Problem(abc.ABC):
    """A task depends on the run's key and its own index alone, so a run can resume anywhere."""

    metric: ClassVar[str]
    higher_is_better: ClassVar[bool] = True
    # Tiny networks share each operation's overhead. Larger ones run faster alone, in the cache.
    vectorise_seeds: ClassVar[bool] = False
    # Another package's trainer passes none to the optimizer.
    gives_activations: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def network(self) -> Network: ...

    @property
    @abc.abstractmethod
    def steps(self) -> int:
        """The optimizer's steps in a task."""

    @abc.abstractmethod
    def task(self, data: Any, key: jax.Array, index: jax.Array) -> Any:
        """All that is random in a task. It is compiled once, for all methods."""

    @abc.abstractmethod
    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        """The learner after the task, its metric there, and some inputs to probe it with."""

    def schedule(self, learning_rate: jax.Array | float) -> optax.ScalarOrSchedule:
        """The optimizer's learning rate over the run, from its largest value."""
        return learning_rate

    def clipped(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        """The plain optimizer, behind any clipping that is usual for this work."""
        return inner

    def optimizer(self, build: Callable[..., Any], key: jax.Array) -> Any:
        """What `Fit` holds. `build` makes a transformation from a problem and a key."""
        return build(self, key)

    def kept(self, params: PyTree, data: Any, key: jax.Array, index: jax.Array) -> jax.Array:
        """The metric on held-out data from all tasks so far. NaN if the old ones cannot be kept."""
        return jnp.float32("nan")


class Supervised(Problem):
    """A task is inputs and targets for one pass, and the metric is taken before each update.

    If a task also has held-out inputs and targets, the metric is taken on those, at its end.
    """

    metric = "online accuracy (%)"
    examples: int
    batch_size: int

    @property
    def steps(self) -> int:
        return self.examples // self.batch_size

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_target = jax.nn.one_hot(target, output.shape[-1])
        loss = optax.softmax_cross_entropy(output, is_target).mean()
        return loss, 100 * jnp.mean(output.argmax(-1) == target)

    def held_out(
        self, data: Any, key: jax.Array, index: jax.Array
    ) -> tuple[jax.Array, jax.Array] | None:
        """Inputs and targets from all tasks so far, if one network could do them all."""
        return None

    def kept(self, params: PyTree, data: Any, key: jax.Array, index: jax.Array) -> jax.Array:
        examples = self.held_out(data, key, index)
        if examples is None:
            return super().kept(params, data, key, index)
        return self.loss_and_metric(self.network.apply(params, examples[0])[0], examples[1])[1]

    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        def loss(params: PyTree, x: jax.Array, y: jax.Array) -> Any:
            output, hidden = self.network.apply(params, x)
            value, metric = self.loss_and_metric(output, y)
            return value, (metric, hidden)

        batches = tuple(part.reshape(-1, self.batch_size, *part.shape[1:]) for part in task[:2])
        learner, metric = fit(learner, loss, batches)
        if len(task) == 2:
            return learner, metric, task[0]
        output, _ = self.network.apply(learner.params, task[2])
        return learner, self.loss_and_metric(output, task[3])[1], task[2]
