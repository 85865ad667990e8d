"""Traced arrays that `jax.tree` does not see, because an object that is no pytree holds them."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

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
            fresh = {id(child): child for child in _held(item) if id(child) not in seen}
            seen |= fresh
            pending += fresh.values()


def _held(item: object) -> Iterator[object]:
    """Not a function's globals, which are the whole program and not something that it holds."""
    if isinstance(item, dict | types.MappingProxyType):
        yield from item.values()
    elif isinstance(item, list | tuple | set | frozenset | collections.deque):
        yield from item
    elif isinstance(item, types.FunctionType):
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
        return
    elif isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            yield item.cell_contents
    # Through the class, so that no property or `__getattr__` runs. Slots are members, as are the
    # parts of a bound method and of a `functools.partial`.
    kind: type = type(item)
    for member in _members(kind):
        with contextlib.suppress(AttributeError):  # It is not set.
            yield member.__get__(item)


@functools.lru_cache(maxsize=256)
def _members(kind: type) -> list[Any]:
    return [
        member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        or (name == "__dict__" and isinstance(member, types.GetSetDescriptorType))
    ]
