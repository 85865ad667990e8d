"""How `cbopt.check` directs the methods in a pipeline, through any wrappers around them.

A rehearsal runs with jit disabled, so no compiled program ever depends on it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax

from cbopt.units.layout import Group

Scene = Literal["replace", "everything", "hold"]


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """What to do in one step, and what was done.

    Attributes:
        scene: `"replace"` replaces every other unit and does nothing else, `"everything"` makes
            all the other methods act, and `"hold"` lets none act on the weights.
        intended: the weights that the methods meant each tensor that they changed to have.
        groups: the groups in which units were replaced.
    """

    scene: Scene
    intended: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    groups: dict[str, Group] = dataclasses.field(default_factory=dict)


_current: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar("cbopt", default=None)
current = _current.get


def cast(group: Group) -> jax.Array:
    """The units that a rehearsal replaces. The others are there to compare with."""
    return jax.numpy.broadcast_to(jax.numpy.arange(group.size) % 2 == 0, group.shape)


@contextlib.contextmanager
def rehearse(scene: Scene) -> Iterator[Rehearsal]:
    rehearsal = Rehearsal(scene)
    token = _current.set(rehearsal)
    try:
        with jax.disable_jit():
            yield rehearsal
    finally:
        _current.reset(token)
