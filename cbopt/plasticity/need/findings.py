"""What `rewind` and its neighbours make known to each other."""

from typing import NamedTuple

import jax

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.storage import scaled, widen

_SLIGHT = 0.01  # the importance of a weight that `rewind` may take half of the way


class Pull(NamedTuple):
    """From `rewind`: the share of the way back in this step, and whether it acts on that."""

    share: jax.Array
    is_active: jax.Array

    @property
    def moves(self) -> jax.Array:
        return self.is_active & (self.share > 0)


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
