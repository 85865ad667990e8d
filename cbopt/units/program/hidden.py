"""Traced arrays that `jax.tree` does not see, because an object that is no pytree holds them."""

import gc
import types
from collections.abc import Iterator

import jax
import numpy as np

from cbopt.units.program.nnx_state import is_node

_CLOSED = (type, types.ModuleType, types.FrameType, types.CodeType, jax.Array, np.ndarray)


def tracers_in(root: object, *, skip_nnx: bool = False) -> Iterator[jax.Array]:
    """The tracers that can be reached from `root`, through attributes, items and closures."""
    seen, pending = {id(root): root}, [root]
    while pending:
        item = pending.pop()
        if isinstance(item, jax.core.Tracer):
            yield item
        elif not isinstance(item, _CLOSED) and not (skip_nnx and is_node(item)):
            # A function's globals are the whole program, and not something that it holds.
            is_function = isinstance(item, types.FunctionType)
            held = [item.__closure__, item.__defaults__] if is_function else gc.get_referents(item)  # type: ignore[attr-defined]
            fresh = {id(child): child for child in held if id(child) not in seen}
            seen |= fresh
            pending += fresh.values()
