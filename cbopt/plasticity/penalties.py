"""Adds a method's penalty to all that an optimizer is told about the loss."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.plasticity.gradients import Terms, as_term, plus
from cbopt.plasticity.step import Step, Tensors


def _added(grads: PyTree, terms: Tensors) -> PyTree:
    leaves = leaves_by_path(grads)
    return replace_leaves(grads, {p: plus(leaves[p], x) for p, x in terms.items() if p in leaves})


def with_penalty(
    extra: Mapping[str, Any],
    penalty: Callable[[Tensors], jax.Array | float],
    step: Step,
    terms: Terms,
) -> dict[str, Any]:
    """The keywords by which optax passes the loss, with the penalty whose gradient is `terms`."""

    def own(point: PyTree) -> Tensors:
        leaves = leaves_by_path(point)
        return {path: leaves[path] for path in terms}

    def value(loss: jax.Array, point: PyTree) -> jax.Array:
        return plus(loss, penalty(own(point)))

    def gradient(grads: PyTree, point: PyTree) -> PyTree:
        return _added(grads, jax.grad(lambda weights: jnp.asarray(penalty(weights)))(own(point)))

    def function(fn: Callable[..., Any], finish: Callable[[Any, PyTree], Any]) -> Any:
        # Line searches read the signature, to see which keywords to pass on.
        @functools.wraps(fn, updated=())
        def penalised(point: PyTree, *args: Any, **kwargs: Any) -> Any:
            return finish(fn(point, *args, **kwargs), point)

        return penalised

    changes: dict[str, Callable[[Any], Any]] = {
        "value": lambda loss: value(loss, step.params),
        "grad": lambda grads: _added(
            grads, {p: as_term(x, step.old[p], step.grads[p]) for p, x in terms.items()}
        ),
        "value_fn": lambda fn: function(fn, value),
        "obj_fn": lambda fn: function(fn, value),
        "grad_fn": lambda fn: function(fn, gradient),
    }
    return {
        name: changes[name](given) if name in changes and given is not None else given
        for name, given in extra.items()
    }
