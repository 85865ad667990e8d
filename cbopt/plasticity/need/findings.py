"""What other methods make known to `rewind`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.storage import scaled, widen

_SLIGHT = 0.01  # the importance of a weight that `rewind` may take half of the way


class Collapse(NamedTuple):
    """From `plastic`'s replacements: by stack, the units that the latest round found should go."""

    due: Sequence[jax.Array]

    @property
    def stands(self) -> jax.Array:
        return jnp.array([x.any() for x in self.due], bool).any()


class Protection(NamedTuple):
    """From `consolidate`: where the weights were, and how much that matters."""

    anchor: PyTree
    importance: PyTree
    firmness: jax.Array

    def limit(self, path: str, goal: jax.Array) -> jax.Array:
        """Where a pull may take a tensor: to `goal`, but what mattered only back to its anchor."""
        if (importance := leaves_by_path(self.importance).get(path)) is None:
            return goal
        held, anchor = scaled(self.firmness, importance), leaves_by_path(self.anchor)[path]
        return widen(goal) + held / (held + _SLIGHT) * (widen(anchor) - widen(goal))
