"""Ordinary work on images, at ordinary rates, where a cure could do harm."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from cbopt.suite.vision import Examples, Steady, training_size

SIDE = 14


class Seasons(Steady):
    """Four seasons return in turn: the plain images, shifted ones, dim ones and upturned ones."""

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().task(data, key, index)
        return _in_season(images, index % 4), labels

    def held_out(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().held_out(data, key, index)
        seasons = jnp.arange(len(images)) % jnp.minimum(index + 1, 4)
        return jax.vmap(_in_season)(images, seasons), labels


def _in_season(images: jax.Array, season: jax.Array) -> jax.Array:
    x = images.reshape(-1, SIDE, SIDE)
    looks = x, jnp.roll(x, 2, 2), 0.4 * x + 0.3, x[:, ::-1]
    return jax.lax.select_n(season, *looks).reshape(images.shape)


class NewClasses(Steady):
    """Each task brings two more classes. A tenth of its examples replay the earlier ones."""

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        arrivals = self._arrivals(key)[data[1][: training_size(data)]]
        is_new = arrivals == index % ((self.classes + 1) // 2)
        is_old = (arrivals < index) & ~is_new
        chances = 0.9 * is_new / is_new.sum().clip(1) + 0.1 * is_old / is_old.sum().clip(1)
        key = jax.random.fold_in(key, index)
        chosen = jax.random.choice(key, len(chances), (self.examples,), p=chances)
        return data[0][chosen], data[1][chosen]

    def held_out(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().held_out(data, key, index)
        has_arrived = self._arrivals(key)[labels] <= index
        chosen = jnp.argsort(~has_arrived)[jnp.arange(len(labels)) % has_arrived.sum().clip(1)]
        return images[chosen], labels[chosen]

    def _arrivals(self, key: jax.Array) -> jax.Array:
        """The task in which each class first comes."""
        return jax.random.permutation(key, self.classes) // 2


class Bursts(Steady):
    """Steady data, but in the last third of each task 5 to 20 batches in a row are corrupt.

    In turn their labels are random, their labels are all zero, and their images are noise.
    """

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().task(data, key, index)
        keys = jax.random.split(jax.random.fold_in(key, ~jnp.uint32(index)), 4)
        start = jax.random.randint(keys[0], (), 2 * self.steps // 3, self.steps)
        since = jnp.arange(self.examples) // self.batch_size - start
        is_corrupt = (since >= 0) & (since < jax.random.randint(keys[1], (), 5, 21))
        wrong = jax.random.randint(keys[2], labels.shape, 0, self.classes) * (index % 3 == 0)
        noise = jax.random.uniform(keys[3], images.shape)
        return (
            jnp.where((is_corrupt & (index % 3 == 2))[:, None], noise, images),
            jnp.where(is_corrupt & (index % 3 < 2), wrong, labels),
        )


@dataclasses.dataclass(frozen=True)
class LateBursts(Bursts):
    """`Bursts` under a cosine decay to zero, which leaves little time to recover."""

    tasks: int

    metric = "online loss"
    higher_is_better = False

    def schedule(self, learning_rate: jax.Array | float) -> optax.ScalarOrSchedule:
        decay = optax.cosine_decay_schedule(1.0, self.tasks * self.steps)
        return lambda count: learning_rate * decay(count)

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, _ = super().loss_and_metric(output, target)
        return loss, loss


class HeavyTails(Steady):
    """Steady data. Each batch's loss has a weight from a Pareto law of infinite variance."""

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().task(data, key, index)
        weights = jax.random.pareto(jax.random.fold_in(key, ~jnp.uint32(index)), 1.1, (self.steps,))
        return images, jnp.stack([labels, weights.repeat(self.batch_size)], -1)

    def held_out(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().held_out(data, key, index)
        return images, jnp.stack([labels, jnp.ones(len(labels))], -1)

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, accuracy = super().loss_and_metric(output, target[:, 0].astype(int))
        return target[0, 1] * loss, accuracy
