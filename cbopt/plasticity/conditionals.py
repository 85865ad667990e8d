"""Running rare work only on the steps that need it."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp

from cbopt._core.meshes import vary_like

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def anywhere(flags: jax.Array | bool) -> jax.Array:
    """Whether any flag is set, in any member of a `vmap`."""
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flags), False


def any_of(flags: Iterable[jax.Array | bool]) -> jax.Array:
    """Their `or`, which each member of a `vmap` keeps to itself."""
    return functools.reduce(jnp.logical_or, flags, jnp.zeros((), bool))


def when(flags: jax.Array | bool, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if any flag is set, else `value`.

    Under `vmap` a plain `cond` runs both branches at every step. Here the whole batch takes one
    branch, so `change` must leave alone those members whose own flags are clear.
    """
    if flags is True:
        return change(value)
    value = vary_like(value, flags)
    return jax.lax.cond(anywhere(flags), lambda x: vary_like(change(x), flags), lambda x: x, value)


def selected(flags: jax.Array | bool, change: Callable[[T], T], value: T) -> T:
    """As `when`, for entrywise work, which XLA then fuses with what makes and reads `value`.

    The compiler takes a choice by one flag out of the loop, so other steps read no operand.
    """
    return choose(anywhere(flags), change(value), value)


def choose(flag: jax.Array | bool, new: T, old: T) -> T:
    """`new` if `flag` is set, else `old`. It makes a change fit for `when`."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), new, old)


def tick(phase: jax.Array, period: int) -> tuple[jax.Array, jax.Array | bool]:
    """Advances a counter that wraps, and says whether this step ends a period.

    Timing cannot come from the step count, which stops at the limit of int32.
    """
    if period == 1:
        return phase, True
    ends = phase >= period - 1
    return jnp.where(ends, 0, phase + 1), ends
