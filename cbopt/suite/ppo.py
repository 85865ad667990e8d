"""PPO on a CartPole whose observations shift from level to level (Muppidi et al., 2024)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.comparison.errors import InputError
from cbopt.suite import cartpole
from cbopt.suite.networks import MLP, ActorCritic
from cbopt.suite.problem import Fit, Learner, Problem


def _taken(values: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.where(right, values[..., 1], values[..., 0])


@dataclasses.dataclass(frozen=True)
class PPO(Problem):
    """Two carts run for 400 steps, then five epochs follow. `examples` counts a level's steps.

    The metric is the length of each cart's first episode, of at most 400 steps.
    """

    examples: int
    batch_size: int
    width: int

    metric = "return"
    vectorise_seeds = True
    CARTS, HORIZON, EPOCHS = 2, 400, 5
    DISCOUNT, TRACE, CLIP, ENTROPY, REWARD = 0.99, 0.95, 0.2, 0.01, 0.1

    def __post_init__(self) -> None:
        size = self.CARTS * self.HORIZON
        if self.examples % size or size % self.batch_size:
            raise InputError(
                f"PPO collects {size} steps at a time: the examples must be a multiple of that, "
                "and the batch size must divide it"
            )

    @property
    def network(self) -> ActorCritic:
        return ActorCritic(*(MLP((4, self.width, self.width, outputs)) for outputs in (2, 1)))

    @property
    def steps(self) -> int:
        return self.EPOCHS * self.examples // self.batch_size

    def task(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(jax.random.fold_in(key, index), 3 + self.EPOCHS)
        size = self.CARTS * self.HORIZON
        shift = (index > 0) * 2 * jax.random.normal(keys[0], (4,))
        orders = jax.vmap(lambda key: jax.random.permutation(key, size))(keys[3:])
        noise = jax.random.uniform(keys[1], (self.examples // size, self.HORIZON, self.CARTS))
        starts = cartpole.start(keys[2], *noise.shape)
        return shift, orders.reshape(-1, self.batch_size), noise, starts

    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        shift, orders, *draws = task

        def iterate(learner: Learner, drawn: list[jax.Array]) -> Any:
            def policy(seen: jax.Array, noise: jax.Array) -> jax.Array:
                logits, _ = self.network.actor.apply(learner.params["actor"], seen)
                return noise < jax.nn.sigmoid(logits[:, 1] - logits[:, 0])

            rollout = cartpole.roll_out(policy, shift, *drawn)
            batch = [jax.lax.collapse(x, 0, 2) for x in self._targets(learner.params, rollout)]
            learned, _ = fit(learner, self._loss, tuple(x[orders] for x in batch))
            lengths = jnp.where(rollout.fell.any(0), rollout.fell.argmax(0) + 1, self.HORIZON)
            return learned, (lengths.mean(), batch[0])

        learner, (returns, seen) = jax.lax.scan(iterate, learner, draws)
        return learner, returns.mean(), seen[-1]

    def _targets(self, params: PyTree, rollout: cartpole.Rollout) -> tuple[jax.Array, ...]:
        def accumulate(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> Any:
            error, fell = now
            advantage = error + self.DISCOUNT * self.TRACE * ~fell * later
            return advantage, advantage

        output, after = (self.network.apply(params, x)[0] for x in (rollout.seen, rollout.after))
        value = output[..., 2]
        error = self.REWARD + self.DISCOUNT * ~rollout.fell * after[..., 2] - value
        _, gain = jax.lax.scan(accumulate, 0 * error[0], (error, rollout.fell), reverse=True)
        log_prob = _taken(jax.nn.log_softmax(output[..., :2]), rollout.action)
        return rollout.seen, rollout.action, log_prob, jax.nn.standardize(gain, None), value + gain

    def _loss(self, params: PyTree, *batch: jax.Array) -> Any:
        seen, action, old_log_prob, advantage, target = batch
        output, hidden = self.network.apply(params, seen)
        log_policy = jax.nn.log_softmax(output[:, :2])
        ratio = jnp.exp(_taken(log_policy, action) - old_log_prob)
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - self.CLIP, 1 + self.CLIP) * advantage)
        entropy = -(jnp.exp(log_policy) * log_policy).sum(-1)
        loss = jnp.mean((output[:, 2] - target) ** 2 / 2 - gain - self.ENTROPY * entropy)
        return loss, (loss, hidden)
