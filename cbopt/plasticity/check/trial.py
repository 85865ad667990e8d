"""How `cbopt.check` directs the methods in a pipeline, through any wrappers around them.

Inner jits are disabled while a trial is traced, so none of the user's programs depends on it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from cbopt.units.layout import Group

Acting = Literal["resets", "others", "none"]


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


_current: contextvars.ContextVar[Trial | None] = contextvars.ContextVar("cbopt", default=None)
current = _current.get


def tried_units(group: Group) -> np.ndarray:
    """The units that a trial replaces. The others are there to compare with."""
    return np.broadcast_to(np.arange(group.size) % 2 == 0, group.shape)


@contextlib.contextmanager
def running(trial: Trial) -> Iterator[None]:
    token = _current.set(trial)
    try:
        with jax.disable_jit():
            yield
    finally:
        _current.reset(token)
