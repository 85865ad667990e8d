"""Q-learning at a high replay ratio, on a game of Catch whose screen is scrambled in each level."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.comparison.errors import InputError
from cbopt.suite.networks import MLP
from cbopt.suite.problem import Fit, Learner, Problem

_FALL, _COLUMNS = 4, 5
_CELLS = (_FALL + 1) * _COLUMNS


@dataclasses.dataclass(frozen=True)
class DQN(Problem):
    """A ball falls for four steps, and a paddle below it moves left, stays or moves right.

    A round is two games, then four updates for each step played, against the network as it was
    before the round. Each level starts with an empty replay buffer, and `examples` counts its
    steps. The game is that of bsuite (Osband et al., 2020).
    """

    examples: int
    batch_size: int
    width: int

    metric = "balls caught (%)"
    GAMES, REPLAY_RATIO, DISCOUNT, EXPLORATION = 2, 4, 0.9, 0.1

    def __post_init__(self) -> None:
        if self.examples % (self.GAMES * _FALL):
            raise InputError(f"the examples must be a multiple of a round, {self.GAMES * _FALL}")

    @property
    def network(self) -> MLP:
        return MLP((_CELLS, self.width, self.width, 3))

    @property
    def steps(self) -> int:
        return self.REPLAY_RATIO * self.examples

    def task(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(jax.random.fold_in(key, index), 4)
        size = self.GAMES * _FALL
        played = jnp.arange(0, self.examples, size)
        balls = jax.random.randint(keys[1], (len(played), self.GAMES), 0, _COLUMNS)
        noise = jax.random.uniform(keys[2], (len(played), _FALL, self.GAMES))
        shape = (len(played), self.REPLAY_RATIO * size, self.batch_size)
        replayed = jax.random.randint(keys[3], shape, 0, (played + size)[:, None, None])
        return jax.random.permutation(keys[0], _CELLS), played, balls, noise, replayed

    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        cells, *draws = task

        def iterate(carry: Any, drawn: list[jax.Array]) -> Any:
            (learner, buffer), (played, balls, noise, replayed) = carry, drawn
            buffer = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, jax.lax.collapse(new, 0, 2), played, 0)
                for old, new in zip(
                    buffer, self.play(learner.params, cells, balls, noise), strict=True
                )
            )
            seen, action, reward, after = buffer
            later = self.network.apply(learner.params, after)[0].max(-1)
            target = jnp.where(reward != 0, reward, self.DISCOUNT * later)
            learner, _ = fit(
                learner, self._loss, tuple(x[replayed] for x in (seen, action, target))
            )
            return (learner, buffer), None

        screens, zeros = jnp.zeros((self.examples, _CELLS)), jnp.zeros(self.examples)
        buffer = screens, zeros.astype(int), zeros, screens
        (learner, (seen, _, reward, _)), _ = jax.lax.scan(iterate, (learner, buffer), draws)
        return learner, 100 * _FALL * jnp.mean(reward > 0), seen

    def play(
        self, params: PyTree, cells: jax.Array, balls: jax.Array, noise: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Screens, actions, rewards and next screens, over steps and then games."""

        def screen(row: jax.Array, paddle: jax.Array) -> jax.Array:
            lit = jnp.stack([row * _COLUMNS + balls, _FALL * _COLUMNS + paddle], -1)
            return (lit[..., None] == cells).any(-2).astype(jnp.float32)

        def act(paddle: jax.Array, now: tuple[jax.Array, jax.Array]) -> Any:
            row, chance = now[0], now[1] / self.EXPLORATION
            best = self.network.apply(params, screen(row, paddle))[0].argmax(-1)
            action = jnp.where(chance < 1, (3 * chance).astype(int), best)
            moved = jnp.clip(paddle + action - 1, 0, _COLUMNS - 1)
            reward = (row == _FALL - 1) * jnp.where(moved == balls, 1.0, -1.0)
            return moved, (screen(row, paddle), action, reward, screen(row + 1, moved))

        return jax.lax.scan(act, jnp.full_like(balls, _COLUMNS // 2), (jnp.arange(_FALL), noise))[1]

    def _loss(self, params: PyTree, seen: jax.Array, action: jax.Array, target: jax.Array) -> Any:
        values, hidden = self.network.apply(params, seen)
        loss = jnp.mean(((values * jax.nn.one_hot(action, 3)).sum(-1) - target) ** 2)
        return loss, (loss, hidden)
