"""How `cbopt.check` directs the methods in a pipeline, through any wrappers around them.

Inner jits are disabled while a rehearsal is traced, so none of the user's programs depends on it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax
import numpy as np

from cbopt.units.layout import Group

Scene = Literal["replace", "everything", "hold"]


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """What to do in one step, and what was done.

    Attributes:
        scene: `"replace"` replaces every other unit and does nothing else, `"everything"` makes
            all the other methods act, and `"hold"` lets none act on the weights.
        groups: the groups in which units were replaced.
    """

    scene: Scene
    groups: dict[str, Group] = dataclasses.field(default_factory=dict)
    _records: list[dict[str, jax.Array]] = dataclasses.field(default_factory=list)

    def record(self, weights: dict[str, jax.Array]) -> None:
        """Notes the weights that a nest means to give, even from inside a `cond`."""
        self._records.append(record := {})
        jax.debug.callback(lambda values: record.update(values), weights)

    @property
    def intended(self) -> dict[str, jax.Array]:
        """The latest that were noted. An outer nest has the last word."""
        jax.effects_barrier()
        return {path: weight for record in self._records for path, weight in record.items()}


_current: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar("cbopt", default=None)
current = _current.get


def cast(group: Group) -> np.ndarray:
    """The units that a rehearsal replaces. The others are there to compare with."""
    return np.broadcast_to(np.arange(group.size) % 2 == 0, group.shape)


@contextlib.contextmanager
def rehearse(rehearsal: Rehearsal) -> Iterator[None]:
    token = _current.set(rehearsal)
    try:
        with jax.disable_jit():
            yield
    finally:
        _current.reset(token)
