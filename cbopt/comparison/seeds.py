"""Paired seeds: the keys that all methods share, and what a mean over seeds is worth."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betainc

from cbopt._core.paths import PyTree

_LEVEL = 0.05


@functools.cache
def keys(seeds: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """The networks', the methods' and the data's keys, one for each seed."""
    with jax.ensure_compile_time_eval():
        found = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), 3))(jnp.array(seeds))
        return tuple(found.T)


def is_finite(params: PyTree) -> jax.Array:
    """Weights that are not finite still give an accuracy, which would pass for a result."""
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(params)]).all()


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the last axis, the seeds, and its standard error; zero for one seed."""
    seeds = values.shape[-1]
    with np.errstate(invalid="ignore", over="ignore"):  # a run may diverge
        return values.mean(-1), values.std(-1) / math.sqrt(max(seeds - 1, 1))


def is_noise(differences: np.ndarray) -> bool:
    """Whether a two-sided t-test at 5% fails to tell these paired differences from zero."""
    (mean, error), freedom = mean_and_error(differences), len(differences) - 1
    if not freedom or not mean:
        return True
    chance = betainc(freedom / 2, 0.5, freedom / (freedom + (mean / error) ** 2)) if error else 0
    return bool(chance > _LEVEL)
