"""The mutable state of Flax NNX objects: taken out before tracing, and written back after."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax

from cbopt._core.paths import is_box, leaf_paths


def is_node(value: object) -> bool:
    """Whether `value` is an NNX module, random stream or variable. Never imports flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


class Nodes:
    """The NNX objects among a function's arguments, split together so that sharing is kept.

    Attributes:
        leaves: their state. A variable that is shared appears once, as in `nnx.state`.
        owners: for each leaf, the index of its object and its path within it.
        trainable: for each leaf, whether it is an `nnx.Param`.
    """

    def __init__(self, nodes: Sequence[Any]) -> None:
        self._nodes = list(nodes)
        self._graph, state = self._split(self._nodes)
        self.leaves, treedef = jax.tree.flatten(state)
        self._state_of = functools.partial(jax.tree.unflatten, treedef)
        parts = (path.partition("/") for path in leaf_paths(state))
        self.owners = [(int(index), path) for index, _, path in parts]
        self.trainable = [
            isinstance(box, self._nnx.Param)
            for box in jax.tree.leaves(state, is_leaf=is_box)
            for _ in jax.tree.leaves(box)
        ]

    @property
    def _nnx(self) -> Any:
        return sys.modules["flax.nnx"]

    def _split(self, nodes: list[Any]) -> tuple[Any, Any]:
        return self._nnx.split(nodes) if nodes else (None, ())

    def copies(self, leaves: Sequence[Any]) -> list[Any]:
        """New objects like the originals, that hold `leaves`."""
        return self._nnx.merge(self._graph, self._state_of(leaves)) if self._nodes else []

    def written(self, copies: list[Any], leaves: Sequence[Any]) -> dict[int, Any]:
        """All that `copies` hold and `leaves` do not, even in new variables."""
        old = set(map(id, leaves))
        now = enumerate(jax.tree.leaves(self._split(copies)[1]))
        return {index: leaf for index, leaf in now if id(leaf) not in old}

    def changes(self, copies: list[Any], leaves: Sequence[Any]) -> dict[int, Any]:
        """The leaves of `copies` that were assigned to since they were made from `leaves`."""
        graph, state = self._split(copies)
        if graph != self._graph:
            raise ValueError(
                "The function adds, removes or sets attributes of an NNX object (as sow, train() "
                "and eval() do), and observe can write back only the values of variables that "
                "exist already. Make that change outside the function, or undo it before "
                "returning, as nnx.pop does for sown values."
            )
        pairs = enumerate(zip(leaves, jax.tree.leaves(state), strict=True))
        return {index: new for index, (old, new) in pairs if new is not old}

    def write(self, changes: dict[int, Any]) -> None:
        """Assigns to the original objects, and only to the variables that changed."""
        if not changes:
            return
        nnx = self._nnx
        state = self._state_of([changes.get(i, x) for i, x in enumerate(self.leaves)])
        flags = self._state_of([i in changes for i in range(len(self.leaves))])
        changed = {path for path, flag in nnx.to_flat_state(flags) if any(jax.tree.leaves(flag))}
        kept = [(path, box) for path, box in nnx.to_flat_state(state) if path in changed]
        nnx.update(self._nodes, nnx.from_flat_state(kept))
