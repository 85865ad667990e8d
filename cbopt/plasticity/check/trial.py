"""How `cbopt.check` directs the methods in a pipeline, through any wrappers around them.

Wrappers may drop a keyword, but each hands a method its state. So a trial travels in the type of
that state, which `jit` sees as well.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree
from cbopt.plasticity import nesting
from cbopt.units.layout import Group

Acting = Literal["resets", "others", "none"]
_TRIAL = "cbopt_trial"


@dataclasses.dataclass(frozen=True)
class Trial:
    """What to do in one step, and what was done.

    Attributes:
        acting: the methods that change weights. `"resets"` are those that replace units outright,
            and they take every other unit.
        groups: the groups of the methods that acted.
    """

    acting: Acting
    groups: dict[str, Group] = dataclasses.field(default_factory=dict)
    _notes: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def prepare(self, weights: Mapping[str, jax.Array]) -> None:
        """Makes room for `record`, in references, since those can be written inside a `cond`."""
        for path, weight in weights.items():
            self._notes[path] = (
                jax.new_ref(jnp.zeros((), bool)),
                jax.new_ref(jnp.zeros_like(weight)),
            )

    def record(self, weights: Mapping[str, jax.Array]) -> None:
        """Notes the weights that a nest means to give. An outer nest has the last word."""
        for path, weight in weights.items():
            if path in self._notes and self._notes[path][1].shape == weight.shape:
                is_noted, note = self._notes[path]
                is_noted[...], note[...] = jnp.ones((), bool), weight.astype(note.dtype)

    def notes(self) -> dict[str, tuple[jax.Array, jax.Array]]:
        """By path, whether a weight was noted, and its value."""
        return {path: (flag[...], note[...]) for path, (flag, note) in self._notes.items()}


def tried_units(group: Group) -> np.ndarray:
    """The units that a trial replaces. The others are there to compare with."""
    return np.broadcast_to(np.arange(group.size) % 2 == 0, group.shape)


def directed(tree: PyTree, trial: Trial | None) -> PyTree:
    """`tree` with the trial in the type of each method's state, or with none."""

    def is_method(node: Any) -> bool:
        return nesting.is_method_state(type(node))

    def marked(node: Any) -> Any:
        if not is_method(node):
            return node
        kind = type(node).__mro__[1] if hasattr(type(node), _TRIAL) else type(node)
        if trial:
            kind = type(kind.__name__, (kind,), {_TRIAL: trial})
        return kind(*node)._replace(inner_state=directed(node.inner_state, trial))

    return jax.tree.map(marked, tree, is_leaf=is_method)


def taken(states: Sequence[Any]) -> tuple[Trial | None, list[Any]]:
    """The trial in the states of a nest, and those states as their methods know them."""
    trial = next((getattr(x, _TRIAL) for x in states if _is_own(x)), None)
    return trial, [directed(x, None) if _is_own(x) else x for x in states]


def returned(states: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """The states in the types that the nest was `given`."""
    pairs = zip(states, given, strict=True)
    return [type(old)(*new) if _is_own(old) else new for new, old in pairs]


def _is_own(state: Any) -> bool:
    return hasattr(state, _TRIAL) and state.inner_state is None
