"""`Program`: a jitted function that is known by what it computes.

A user's function may read a global that has changed since the last comparison, so its identity
proves nothing, and it is traced anew. But the same lowered text needs no second compilation.
"""

import collections
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from cbopt.comparison.checkpoints import checksum
from cbopt.units.program import jaxprs

_MOST_KEPT = 64
_MOST_CONSTANT_ENTRIES = 2**20  # A kept program would hold a pretrained model's weights in memory.
_CALLS_PYTHON = re.compile(r"custom_call @(\w*callback|CustomSPMDPartitioning)")
_ADDRESS = re.compile(r'(@CustomSPMDPartitioning\(.*?backend_config = )"\d+"')

_kept: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()


class Program:
    """As `jax.jit(function)`. If it `donates`, that is its first argument."""

    def __init__(self, function: Callable[..., Any], donates: bool = False) -> None:
        self._function, self._donates = function, donates
        self._versions: dict[Hashable, _Version] = {}

    def __call__(self, *args: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._function(*args)
        version, leaves = self._version(args)
        return jax.tree.unflatten(version.results, version.compiled(*leaves))

    def fingerprint(self, *args: Any) -> str:
        """Of every operation and constant, in order, for arguments like these."""
        return self._version(args)[0].fingerprint

    def _version(self, args: tuple[Any, ...]) -> tuple["_Version", list[Any]]:
        leaves, structure = jax.tree.flatten(args)
        key = structure, *map(jax.typeof, leaves), *map(_place, leaves)
        if (version := self._versions.get(key)) is None:
            version = self._versions[key] = _Version(self._function, args, self._donates)
        return version, leaves


class _Version:
    """For one kind of arguments. It takes and gives leaves, since the text does not show trees."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], donates: bool) -> None:
        leaves, structure = jax.tree.flatten(args)

        def flat(*leaves: Any) -> list[Any]:
            results, self.results = jax.tree.flatten(
                function(*jax.tree.unflatten(structure, leaves))
            )
            return results

        donated = range(len(jax.tree.leaves(args[0])) if donates else 0)
        # Without the unused arguments, the text would not say which ones are used.
        traced = jax.jit(flat, donate_argnums=donated, keep_unused=True).trace(*leaves)
        self._lowered, self._constants = traced.lower(), list(_constants(traced.jaxpr))
        self._places = tuple(map(_place, leaves))

    @property
    def fingerprint(self) -> str:
        return self._fingerprint(self._lowered.as_text())

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        if sum(map(np.size, self._constants)) > _MOST_CONSTANT_ENTRIES:
            return self._lowered.compile()
        text = self._lowered.as_text()
        # Neither Python's functions nor a mesh's devices are in the text.
        is_placed = "num_partitions = 1 " in text or any(fixed for _, fixed in self._places)
        if _CALLS_PYTHON.search(text) or not is_placed:
            return self._lowered.compile()
        key = self._fingerprint(text), self._places
        found = _kept[key] = _kept.pop(key) if key in _kept else self._lowered.compile()
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
        return found

    def _fingerprint(self, text: str) -> str:
        # One of JAX's settings passes constants as arguments, outside the text.
        whole = _ADDRESS.sub(r"\1", text) + str(checksum(self._constants))
        return hashlib.sha256(whole.encode()).hexdigest()


def _place(x: Any) -> tuple[Any, bool]:
    return (x.sharding, x.committed) if isinstance(x, jax.Array) else (None, False)


def _constants(closed: Any) -> Iterator[Any]:
    """The arrays in a jaxpr and in those inside it."""
    jaxpr, consts = jaxprs.unpack(closed)
    yield from consts
    for operands in (jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)):
        yield from (x.val for x in operands if isinstance(x, Literal) and jaxprs.shape(x))
    for eqn in jaxpr.eqns:
        for value in eqn.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _constants(inner)
