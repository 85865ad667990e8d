"""Adds a method's penalty to all that an optimizer is told about the loss."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.storage import widen
from cbopt.plasticity.step import Tensors


def added(grads: PyTree, terms: Tensors) -> PyTree:
    """`grads` with `terms` added at their paths, each in its own dtype."""
    if not terms:
        return grads
    leaves = leaves_by_path(grads)
    return replace_leaves(grads, {p: _plus(leaves[p], x) for p, x in terms.items() if p in leaves})


def with_penalty(
    extra: Mapping[str, Any],
    penalty: Callable[[Tensors], jax.Array | float],
    params: PyTree,
    terms: Tensors,
) -> dict[str, Any]:
    """The keywords by which optax passes the loss, with the penalty whose gradient is `terms`."""

    def own(point: PyTree) -> Tensors:
        leaves = leaves_by_path(point)
        return {path: leaves[path] for path in terms}

    def value(loss: jax.Array, point: PyTree) -> jax.Array:
        return _plus(loss, penalty(own(point)))

    def gradient(grads: PyTree, point: PyTree) -> PyTree:
        return added(grads, jax.grad(lambda weights: jnp.asarray(penalty(weights)))(own(point)))

    def function(fn: Callable[..., Any], finish: Callable[[Any, PyTree], Any]) -> Any:
        # Line searches read the signature, to see which keywords to pass on.
        @functools.wraps(fn, updated=())
        def penalised(point: PyTree, *args: Any, **kwargs: Any) -> Any:
            return finish(fn(point, *args, **kwargs), point)

        return penalised

    changes: dict[str, Callable[[Any], Any]] = {
        "value": lambda loss: value(loss, params),
        "grad": lambda grads: added(grads, terms),
        "value_fn": lambda fn: function(fn, value),
        "obj_fn": lambda fn: function(fn, value),
        "grad_fn": lambda fn: function(fn, gradient),
    }
    return {
        name: changes[name](given) if name in changes and given is not None else given
        for name, given in extra.items()
    }


def _plus(x: jax.Array, term: jax.Array | float) -> jax.Array:
    wide = widen(x)
    return (wide + jnp.asarray(term, wide.dtype)).astype(jnp.result_type(x))
