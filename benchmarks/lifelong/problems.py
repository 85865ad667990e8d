"""Variants of the suite's problems, which only this benchmark needs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import cbopt
from cbopt.suite import vision
from cbopt.suite.networks import ConvNet


class SteadyConvolutions(vision.Steady):
    @property
    def network(self):
        return ConvNet(self.width, self.classes)


class StandardizedImages(vision.LongPermuted):
    """Behind a standardizer that is not told of tasks, and remembers only the one before."""

    def task(self, data, key, index):
        def scale(scaler, images):
            return jax.lax.scan(lambda own, x: own.update(x)[::-1], scaler, images[:, None])

        images, labels = super().task(data, key, index)
        scaler = cbopt.standardizer(images, horizon=self.examples // 10)
        used, _ = scale(scaler, super().task(data, key, index - 1)[0])
        scaler = jax.tree.map(lambda new, old: jnp.where(index > 0, old, new), scaler, used)
        return scale(scaler, images)[1][:, 0], labels


def as_problem(loaded, name, problem_type):
    problem = problem_type(**dataclasses.asdict(loaded.problem))
    return dataclasses.replace(
        loaded, problem=problem, settings=loaded.settings | {"problem": name}
    )


def with_rare_positives(loaded):
    """`flights_delay` with one late flight in 33 kept, so that about 1% of the rows are late."""
    x, y, delay = loaded.data
    kept = np.asarray((y == 0) | (y.cumsum() % 33 == 0))
    data = type(loaded.data)(x[kept], y[kept], delay)
    return dataclasses.replace(loaded, data=data, settings=loaded.settings | {"problem": "rare"})


def last_label(loaded):
    """The loss of repeating the newest known label. A class gets the best share in hindsight."""
    settings, y = loaded.settings, np.asarray(loaded.data.y)
    size, late = settings["batch_size"], settings["delay"] * settings["batch_size"]
    rows = np.arange(size, settings["tasks"] * settings["examples"])
    known, wanted = y[rows // size * size - 1], y[rows + late]
    if y.dtype.kind == "f":
        return np.mean((known - wanted) ** 2)
    usual = (np.bincount(wanted) / len(wanted))[wanted]
    shares = np.linspace(0, 0.99, 100)
    return min(-np.log(share * (known == wanted) + (1 - share) * usual).mean() for share in shares)
