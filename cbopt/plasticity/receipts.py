"""Two arrays that nothing reads. They keep their place in a state so that its checkpoints fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Receipt(NamedTuple):
    """The field `receipt` of a state."""

    samples: jax.Array
    misses: jax.Array


def blank() -> Receipt:
    return Receipt(jnp.zeros((2, 8), jnp.float32), jnp.zeros((), jnp.int32))
