"""Asks a transformation what its state does not show, by a few steps on made-up gradients."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.adoption.parts import Part
from cbopt.plasticity.nesting import checked_inner
from cbopt.plasticity.replacement.reporting import states_in
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.units.stats import ActivationStats

_GRADIENT = np.float32(1e-3)
# The longer ones are for optimizers that wait for micro-batches.
_LENGTHS = (2, 32, 512)

Arrays = Mapping[str, Any]


def first_moments(
    tx: optax.GradientTransformation, params: PyTree, parts: Sequence[Part]
) -> dict[Part, tuple[np.ndarray, np.ndarray]]:
    """One entry of `mu` and of `nu` after two steps or more, for each part that takes them."""

    def watched(part: Part) -> list[str]:
        means, squares = part.fields["mu"], part.fields["nu"]
        smallest = min(means, key=lambda rest: means[rest].array.size or math.inf)
        return [part.fields["count"][""].path, means[smallest].path, squares[smallest].path]

    def watch(_: Arrays, state: Arrays) -> list[list[jax.Array]]:
        return [[state[path].ravel()[0] for path in watched(part)] for part in parts]

    found = _tried(tx, params, {}, watch, lambda seen: all(count[-1] >= 2 for count, *_ in seen))
    pairs = zip(parts, found or (), strict=False)
    return {part: (mu[-1], nu[-1]) for part, (_, mu, nu) in pairs if mu[-1]}


def may_have_schedule(tx: optax.GradientTransformation, params: PyTree, part: Part) -> bool:
    """Whether the rate of one of cbopt's optimizers depends on its count, or that is not known.

    A count of NaN reaches the updates only through a schedule. All else reads the count after
    `optax.safe_increment`, which turns it into the largest number.
    """
    path, tensors = part.fields["count"][""].path, sorted(part.tensors)

    def watch(updates: Arrays, state: Arrays) -> tuple[jax.Array, jax.Array]:
        return jnp.isnan(state[path]), jnp.isnan(updates[tensors[0]].ravel()[0])

    found = _tried(tx, params, {path: np.float32("nan")}, watch, lambda seen: not seen[0][-1])
    return found is None or bool(found[1].any())


def _tried(
    tx: optax.GradientTransformation,
    params: PyTree,
    start: Arrays,
    watch: Callable[[Arrays, Arrays], PyTree],
    is_done: Callable[[PyTree], bool],
) -> PyTree | None:
    """What `watch(updates, state)` sees in each step, or `None` if `tx` cannot be tried out.

    Only what it watches is computed, so the size of the model matters little.
    """

    def run(steps: int, has_keywords: bool, gradient: jax.Array) -> PyTree:
        weights, grads = (_stand_ins(params, x) for x in (10 * gradient, gradient))
        state = replace_leaves(tx.init(weights), start)
        extra = _keywords(state, grads) if has_keywords else {}

        def step(state: PyTree, _: None) -> tuple[PyTree, PyTree]:
            updates, state = checked_inner(tx).update(grads, state, weights, **extra)
            return state, watch(leaves_by_path(updates), leaves_by_path(state))

        return jax.lax.scan(step, state, length=steps)[1]

    for has_keywords in (True, False):  # Some optimizers need them, and some refuse them.
        # It may also need another keyword, a named axis, or a setting that is traced.
        with contextlib.suppress(Exception):
            for steps in _LENGTHS:
                # Compiled ahead of time, it gives numbers even while the caller is being traced.
                lowered = jax.jit(functools.partial(run, steps, has_keywords)).lower(_GRADIENT)
                if is_done(seen := jax.device_get(lowered.compile()(_GRADIENT))):
                    return seen
    return None


def _stand_ins(params: PyTree, value: jax.Array) -> PyTree:
    def stand_in(x: Any) -> Any:
        if not hasattr(x, "dtype"):
            return x
        dtype = jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return jnp.full(x.shape, value, dtype)

    return jax.tree.map(stand_in, params)


def _keywords(state: PyTree, grads: PyTree) -> dict[str, Any]:
    """What the methods and the line searches ask for."""
    activations = {
        name: ActivationStats(*[jnp.ones(shape, jnp.float32)] * len(ActivationStats._fields))
        for _, node, _ in states_in(state, ReplacementState)
        for name, shape in node.read_layout().groups.items()
    }

    def value_fn(weights: PyTree) -> jax.Array:
        return optax.tree.vdot(grads, weights)

    searching = {"value": 1.0, "grad": grads, "value_fn": value_fn}
    return searching | {"activations": activations} if activations else searching
