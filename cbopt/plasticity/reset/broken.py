"""Weights that are NaN or +inf. `cbopt.step` can reset them, but no update that is added can.

`update` refuses where that matters, which is when the reset would have left no such weight. A run
that has diverged for good goes on, as it does in optax, so that it ends no sweep. -inf is a mask.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from cbopt import kernels
from cbopt._core import trees
from cbopt._core.validation import is_traced

Tensors = Mapping[str, jax.Array]

STUCK = 1.0
"""The update that stands for the reset of a weight that is not finite, and leaves it as it is.

The exact difference would turn a harmless -inf into NaN.
"""

_REFUSAL = (
    "A method resets a weight{} that is not finite, and no update that is added to it can mend "
    "that. cbopt.step writes the new weight itself, if only cbopt.chain and other methods are "
    "around the method."
)


def count(weights: jax.Array, where: jax.Array | bool = True) -> jax.Array:
    return (where & ~(weights < jnp.inf)).sum(dtype=jnp.int32)


def refuse_eagerly(old: Tensors, updates: Tensors) -> None:
    """Does nothing to values that are traced."""
    if not any(map(is_traced, (*old.values(), *updates.values()))):
        counts = {path: count(old[path], update == STUCK) for path, update in updates.items()}
        stuck = sum(counts.values())
        if not is_traced(stuck) and stuck and stuck == sum(map(count, _weights(old))):
            path = next(path for path in counts if counts[path])
            raise ValueError(_REFUSAL.format(f" of {path!r}"))


def can_refuse_compiled(old: Tensors) -> bool:
    """Only a kernel can. A host callback would rule out export and the compilation cache."""
    return any(map(is_traced, old.values())) and kernels.cpu_kernels()


def refusing(old: Tensors, updates: Tensors, stuck: jax.Array) -> Tensors:
    """The same updates, from a program that stops if `stuck` counts all broken weights."""
    path = min(updates, key=lambda path: updates[path].size)
    checked = kernels.refusing(_REFUSAL.format(""), updates[path], stuck, _weights(old))
    return {**updates, path: checked}


def _weights(old: Tensors) -> list[jax.Array]:
    return [x for x in old.values() if trees.is_trainable(x)]
