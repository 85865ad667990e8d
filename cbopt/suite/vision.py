"""Problems on labelled images. Their data are flattened images and class numbers."""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp

from cbopt.suite.networks import MLP, ConvNet, Network
from cbopt.suite.problem import Supervised

Examples: TypeAlias = tuple[jax.Array, jax.Array]


def training_size(data: Examples) -> int:
    """How many of the images are for training. The rest are held out."""
    return max(len(data[0]) // 2, len(data[0]) - 5000)


@dataclasses.dataclass(frozen=True)
class Images(Supervised):
    """A network that classifies images."""

    examples: int
    batch_size: int
    width: int
    pixels: int
    classes: int

    @property
    def network(self) -> Network:
        return MLP((self.pixels, self.width, self.width, self.classes))

    def draw(self, data: Examples, key: jax.Array, among: int | jax.Array) -> Examples:
        """A task's worth of the first `among` examples."""
        chosen = jax.random.randint(key, (self.examples,), 0, among)
        return data[0][chosen], data[1][chosen]


class Steady(Images):
    """Images drawn at random, with their own labels. Nothing changes between tasks."""

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        return self.draw(data, jax.random.fold_in(key, index), training_size(data))

    def held_out(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        return data[0][training_size(data) :], data[1][training_size(data) :]


class Permuted(Images):
    """Each task is one shuffled pass over some images, under a new permutation of the pixels.

    From Dohare et al. (Nature 632, 2024).
    """

    @property
    def network(self) -> Network:
        return MLP((self.pixels, self.width, self.width, self.width, self.classes))

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        order_key, pixel_key = jax.random.split(jax.random.fold_in(key, index))
        images, labels = self.draw(data, order_key, len(data[0]))
        return images[:, jax.random.permutation(pixel_key, self.pixels)], labels


class PermutedOnce(Permuted):
    """The paper's own protocol, in which a task shows no image twice."""

    def draw(self, data: Examples, key: jax.Array, among: int | jax.Array) -> Examples:
        order = jax.random.permutation(key, len(data[0]))[: self.examples]
        return data[0][order], data[1][order]


class LongPermuted(PermutedOnce):
    """Elsayed and Mahmood's (2024): pixels span [−1, 1], and the second layer is half as wide."""

    @property
    def network(self) -> Network:
        return MLP((self.pixels, self.width, max(1, self.width // 2), self.classes))

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().task(data, key, index)
        return 2 * images - 1, labels


class RandomLabels(Images):
    """The same 128 images, with labels drawn anew for each task (Kumar et al., 2023)."""

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        image_key, task_key = jax.random.split(key)
        label_key, order_key = jax.random.split(jax.random.fold_in(task_key, index))
        images = data[0][jax.random.randint(image_key, (128,), 0, len(data[0]))]
        labels = jax.random.randint(label_key, (128,), 0, self.classes)
        return self.draw((images, labels), order_key, 128)


class ShuffledClasses(Images):
    """Each task gives the classes new numbers. The network is convolutional."""

    @property
    def network(self) -> Network:
        return ConvNet(self.width, self.classes)

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        order_key, class_key = jax.random.split(jax.random.fold_in(key, index))
        images, labels = self.draw(data, order_key, len(data[0]))
        return images, jax.random.permutation(class_key, self.classes)[labels]


class Related(Steady):
    """Each short task swaps one more pair of pixels, so most of what was learnt still holds."""

    @property
    def network(self) -> Network:
        return MLP((self.pixels, self.width, self.width, self.classes), jnp.tanh, norm=True)

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().task(data, jax.random.split(key)[0], index)
        return images[:, self._order(key, index)], labels

    def held_out(self, data: Examples, key: jax.Array, index: jax.Array) -> Examples:
        images, labels = super().held_out(data, key, index)
        # Each image is from one of eight tasks, spread over those so far.
        orders = jax.vmap(self._order, (None, 0))(key, index * jnp.arange(8) // 7)
        return jnp.take_along_axis(images, orders[jnp.arange(len(images)) % 8], 1), labels

    def _order(self, key: jax.Array, index: jax.Array) -> jax.Array:
        swap_key = jax.random.split(key)[1]

        def swap(task: jax.Array, order: jax.Array) -> jax.Array:
            pair = jax.random.randint(jax.random.fold_in(swap_key, task), (2,), 0, self.pixels)
            return order.at[pair].set(order[pair[::-1]])

        return jax.lax.fori_loop(0, index, swap, jnp.arange(self.pixels))


class WarmStart(Images):
    """The data improve: task t has 200·(t + 1) images, of which 100 - 25·t have random labels.

    After Ash and Adams (2020) and Lee et al. (2024).
    """

    metric = "held-out accuracy (%)"

    def task(self, data: Examples, key: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        (images, labels), pool = data, training_size(data)
        start_key, label_key, order_key = jax.random.split(key, 3)
        order_key = jax.random.fold_in(order_key, index)
        ranks = jax.random.randint(order_key, (self.examples,), 0, 200 * (index + 1))
        chosen = (jax.random.randint(start_key, (), 0, pool) + ranks) % pool
        wrong = jax.random.randint(label_key, (100,), 0, self.classes)[ranks % 100]
        given = jnp.where(ranks < 100 - 25 * index, wrong, labels[chosen])
        return images[chosen], given, images[pool:], labels[pool:]
