"""Which of optax's wrappers are calling a method.

optax tells a transformation nothing of what surrounds it. But while a step is traced, the wrappers
are on Python's call stack, so a pipeline that would spoil a method is refused before it runs, at
no cost to a step. Should optax rename what is read here, nothing is found, and the tests say so.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt._core.call_stack import frames, optax_calls
from cbopt._core.paths import PyTree

# They make the weights from their own copy, and from the updates that they rescale.
_REBUILDERS = ("lookahead", "mechanize", "schedule_free")


def in_multi_steps() -> bool:
    return any(name.startswith("MultiSteps.") for name, _ in optax_calls())


def multi_steps_states() -> list[PyTree]:
    """The states that the calling `MultiSteps` will keep, unless this is their last micro-batch."""
    return [local.get("state") for name, local in optax_calls() if name.endswith("._do_update")]


def is_behind_jit() -> bool:
    """Whether a jitted function has been called since `MultiSteps` was. It is traced only once."""
    names = [frame.f_code.co_qualname for frame in frames()]
    inside = itertools.takewhile(lambda name: not name.startswith("MultiSteps."), names)
    return in_multi_steps() and any(name.endswith(".cache_miss") for name in inside)


def refuse_spoilers(method: str, params: PyTree, reset_shapes: Collection[tuple[int, ...]]) -> None:
    """Raises if the updates, which carry the method's changes, would not arrive as they are, or
    if moments outside it would miss its resets of tensors with these shapes."""
    for name, local in optax_calls():
        wrapper = name.partition(".")[0]
        if wrapper in _REBUILDERS:
            raise ValueError(
                f"optax's {wrapper} would undo or rescale what {method} does to the weights. Make "
                f"it the inner optimizer: {method}({wrapper}(...), ...)."
            )
        earlier, later = _members(wrapper, local)
        if not all(_passes_on(update, state, params) for update, state in later):
            raise ValueError(
                f"What follows {method} in this optax.{wrapper} would scale or clip its changes to "
                "the weights along with the updates. Use cbopt.chain in its place, with the same "
                "members, or make them the method's inner optimizer."
            )
        moments = filter(trees.is_trainable, jax.tree.leaves(earlier))
        if any(jnp.ndim(x) and jnp.shape(x) in reset_shapes for x in moments):
            raise ValueError(
                f"What precedes {method} in this optax.{wrapper} keeps moments, which would miss "
                "its resets. Use cbopt.chain in its place, with the same members, or make them "
                "the method's inner optimizer."
            )


def _members(wrapper: str, local: Mapping[str, Any]) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Of a chain, the states before the member that runs, and each update and state after it."""
    if wrapper == "chain" and {"update_fns", "state", "new_state"} <= local.keys():
        members = list(zip(local["update_fns"], local["state"], strict=True))
    elif wrapper == "named_chain" and {"transforms", "state", "new_state"} <= local.keys():
        members = [(tx.update, local["state"][name]) for name, tx in local["transforms"]]
    else:
        return [], []
    done = len(local["new_state"])
    return [state for _, state in members[:done]], members[done + 1 :]


def _passes_on(update: Any, state: Any, params: PyTree) -> bool:
    """Whether it returns its updates untouched, as `optax.identity` does."""
    found = []

    def attempt(updates: PyTree) -> None:
        pairs = zip(
            *map(jax.tree.leaves, (updates, update(updates, state, params)[0])), strict=True
        )
        found.append(all(given is returned for given, returned in pairs))

    try:
        jax.eval_shape(attempt, jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params))
    except Exception:  # It needs more arguments, so it does something.
        return False
    return found[0]
