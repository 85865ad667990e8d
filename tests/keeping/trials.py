"""A small comparison, and the same run as a loop in numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt

NOISE = np.random.default_rng(0).normal(size=(12, 4, 2)) / 10
TARGETS = (np.repeat([1.0, -1.0], 6)[:, None, None] + NOISE).astype("f4")
SETS = {"first": np.ones((3, 2)), "second": [-np.ones((3, 2)), np.zeros((1, 2))]}
RATES = {"slow": 0.1, "fast": 0.5}


def init(key):
    return jax.random.normal(key, (2,)) / 10


def loss(w, y):
    return jnp.mean((w - y) ** 2)


def compare(transformations=None, **options):
    transformations = transformations or {name: optax.sgd(rate) for name, rate in RATES.items()}
    usual = {"init": init, "loss": loss, "stream": TARGETS, "held_out": SETS, "every": 5}
    return cbopt.compare(transformations, **usual | {"seeds": 2} | options)


def by_hand(seed, rate, stream, delay=0):
    """The weights after each step, and each batch's sum of its examples' scores."""
    path, totals = [np.asarray(init(jax.random.split(jax.random.key(seed), 3)[0]), float)], []
    for step, y in enumerate(stream):
        w, late = path[-1], stream[step - delay] if step >= delay else ()
        totals.append(np.sum((w - y) ** 2) / 2)
        path.append(w - rate * (w - late.mean(0)) if len(late) else w)
    return np.array(path), np.array(totals)
