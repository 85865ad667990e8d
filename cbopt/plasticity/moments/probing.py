"""Tells what unknown state is from how it responds, in a trial on stand-in parameters.

A first moment flips with the gradient's sign. A second moment does not, and is larger where the
gradient is. A copy of the weights starts as one. Whatever fits none of these stays unknown.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh

from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path
from cbopt._core.validation import is_traced
from cbopt.plasticity import flows
from cbopt.plasticity.moments.roles import Role

_MOST_ENTRIES = 1 << 16
_STAND_IN_LENGTH = 8
# The second trial is for state that has not moved: it may be quantised, or wait for micro-steps.
_TRIALS = ((3, 0.01), (1025, 1.0))

Arrays = Mapping[str, np.ndarray]


class ProbeError(Exception):
    """The optimizer does not run on stand-ins, for example because it needs more arguments."""


class Probe:
    """Trials of one optimizer on parameters of one structure. Each is run once, when needed."""

    def __init__(self, tx: optax.GradientTransformation, params: PyTree) -> None:
        sizes = (math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(params))
        longest = math.inf if sum(sizes) <= _MOST_ENTRIES else _STAND_IN_LENGTH

        def stand_in(leaf: Any) -> np.ndarray | None:
            if not hasattr(leaf, "dtype"):
                return None
            dtype = np.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype
            return np.zeros([int(min(length, longest)) for length in leaf.shape], dtype)

        self._tx, self._zeros = tx, jax.tree.map(stand_in, params)
        self._trial = functools.cache(self._run_trial)

    def follows_weights(self, leaves: Sequence[str]) -> bool:
        """Whether `init` makes these leaves of the state from the weights."""
        if self._unsettled[0].intersection(leaves):
            raise ProbeError("it starts from a setting that is traced, and so has no value yet")
        return not _same(*(_joined(state, leaves) for state in self._starts))

    def role(self, leaves: Sequence[str], owners: Sequence[str] | None) -> Role:
        """The role of one field's leaves. `owners` are their parameters, if they mirror any."""
        if self._unsettled[1].intersection(leaves):
            raise ProbeError("it depends on a setting that is traced, and so has no value yet")
        start = _joined(self._starts[0], leaves)
        for steps, size in _TRIALS:
            up, down, idle = (_joined(state, leaves) for state in self._trial(steps, size))
            if not _same(up, start):
                break
        if self.follows_weights(leaves):
            is_copy = owners and _same(start, _joined(leaves_by_path(self._weights(1)), owners))
            return Role.WEIGHTS if is_copy and not _same(up, down) else Role.DERIVED
        if _same(up, down) and _same(up, idle):
            return Role.CLOCK
        if owners is None:
            return Role.UNKNOWN
        scale = np.linalg.norm(up - start)
        if not start.any() and np.linalg.norm(up + down) < 0.1 * scale:
            return Role.FIRST
        is_large = np.abs(_joined(leaves_by_path(self._gradients(1.0)), owners)) > 1
        growth = up - start
        grows = is_large.any() and growth[is_large].mean() > 1.5 * abs(growth[~is_large].mean())
        is_even = np.linalg.norm(up - down) < 0.1 * scale
        return Role.SECOND if grows and is_even and (up >= 0).all() else Role.UNKNOWN

    def _weights(self, factor: float) -> PyTree:
        # Small, so that weight decay does not hide the gradient.
        return self._filled(lambda index: factor * 1e-4 * (1 + index % 5))

    def _gradients(self, size: float) -> PyTree:
        return self._filled(lambda index: size * np.array([1, 4, -1, -4])[index % 4])

    def _filled(self, values: Callable[[np.ndarray], np.ndarray]) -> PyTree:
        return jax.tree.map(
            lambda x: values(np.arange(x.size)).reshape(x.shape).astype(x.dtype), self._zeros
        )

    @functools.cached_property
    def _starts(self) -> list[Arrays]:
        return _evaluated(self._tx.init, [(self._weights(1),), (self._weights(3),)])

    @functools.cached_property
    def _unsettled(self) -> tuple[set[str], set[str]]:
        """The leaves that a traced setting reaches in `init`, and those that it ever does."""

        def advance(state: optax.OptState, weights: PyTree) -> optax.OptState:
            return self._tx.update(weights, state, weights)[1]

        with _apart():
            closed, state = jax.make_jaxpr(self._tx.init, return_shape=True)(self._zeros)
        paths, weights = leaf_paths(state), [flows.NONE] * len(jax.tree.leaves(self._zeros))
        first = last = _reached(closed, weights)
        with contextlib.suppress(ProbeError):  # A trial will say why it cannot step.
            with _apart():
                closed = jax.make_jaxpr(advance)(state, self._zeros)
            while (later := [*map(operator.or_, last, _reached(closed, last + weights))]) != last:
                last = later
        return {*itertools.compress(paths, first)}, {*itertools.compress(paths, last)}

    def _run_trial(self, steps: int, size: float) -> list[Arrays]:
        def train(weights: PyTree, grads: PyTree) -> optax.OptState:
            def advance(_: int, state: optax.OptState) -> optax.OptState:
                return self._tx.update(grads, state, weights)[1]

            # The first step may change dtypes, which a loop may not.
            return jax.lax.fori_loop(1, steps, advance, advance(0, self._tx.init(weights)))

        runs = [(1, size), (1, -size), (3, 0.0)]
        return _evaluated(train, [(self._weights(w), self._gradients(g)) for w, g in runs])


def _evaluated(fn: Callable[..., PyTree], calls: Sequence[tuple[PyTree, ...]]) -> list[Arrays]:
    """The leaves of `fn(*call)` for each call, as numbers even while a step is being traced."""

    with _apart():
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*calls[0])
        # No leaf that is judged depends on these: see `Probe._unsettled`.
        consts = [np.zeros(x.shape, x.dtype) if is_traced(x) else x for x in closed.consts]
        # Compiled ahead of time, it runs at once, whatever is being traced.
        flat = jax.jit(functools.partial(jax.core.eval_jaxpr, closed.jaxpr, consts))
        run = flat.lower(*jax.tree.leaves(calls[0])).compile()
        states = (
            jax.tree.unflatten(jax.tree.structure(shapes), run(*jax.tree.leaves(c))) for c in calls
        )
        return [{p: _numbers(x) for p, x in leaves_by_path(state).items()} for state in states]


def _reached(closed: Any, inputs: list[flows.Labels]) -> list[flows.Labels]:
    """For each output, a label if a traced constant or a labelled input reaches it."""
    consts = [frozenset({"traced"} if is_traced(x) else ()) for x in closed.consts]
    return flows.follow(closed.jaxpr, inputs, lambda _, labels: flows.union(labels), consts=consts)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Outside whatever trace and mesh the caller is in."""
    try:
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            yield
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ProbeError(f"{type(error).__name__}: {reason}") from error


def _numbers(leaf: jax.Array) -> np.ndarray:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def _joined(arrays: Arrays, paths: Sequence[str]) -> np.ndarray:
    if missing := set(paths) - set(arrays):
        raise ProbeError(f"on small parameters its state has no {min(missing)!r}")
    return np.concatenate([arrays[path].real.astype(float).ravel() for path in paths])


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.array_equal(a, b, equal_nan=True)
