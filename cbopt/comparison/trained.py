"""Which of a model's arrays are trained, and which are state that the loss carries on."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from cbopt._core.paths import PyTree, join
from cbopt.comparison.models import Arrays, Model
from cbopt.standardizing import Standardizer


def trained_paths(
    model: Model,
    loss: Callable[[Arrays], tuple[jax.Array, Arrays]],
    score: Callable[[Arrays], jax.Array],
) -> frozenset[str]:
    """All floats but those that the loss changes, or that their library says are state.

    Raises where an array could be either, or where running statistics would never move.
    """
    floats = {path for path, x in model.shapes.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    if not floats - model.variables:
        raise ValueError(
            "init(key) must return the parameters, or a model that holds them; this "
            f"{model.kind} has no arrays of floats to train. For a linen module, give "
            "lambda key: module.init(key, example)."
        )
    is_changed: dict[str, bool] = {}

    def value(arrays: Arrays) -> jax.Array:
        result, state = loss(arrays)
        is_changed.update({path: x is not arrays[path] for path, x in state.items()})
        return result

    read = _read_by(value, model.shapes)
    changed = {path for path in floats if is_changed.get(path)}
    statistics, collections = (
        _statistics(model.outline, floats),
        _collections(model.outline, floats),
    )
    in_params = {path for path in collections if collections[path] == "params"} - statistics
    others = collections.keys() - in_params - statistics
    if unclear := (others & read) - is_changed.keys():
        raise ValueError(
            f"{min(unclear)!r} stands beside linen's 'params', and compare cannot tell whether to "
            "train it. If so, keep it outside the variables, as in {'net': variables, 'head': "
            "...}. If not, let the loss return it as state, even unchanged: (loss, {name: ...})."
        )
    trained = floats - model.variables - statistics - others - changed
    if not trained or changed & in_params:
        raise ValueError(
            f"loss returns a new {min(changed & in_params or changed or floats)!r} as state, or "
            "the model has state alone, so that could not be trained. Beside its value, return "
            "only the state that changes, as linen's mutable='batch_stats' gives it."
        )
    stuck = statistics - is_changed.keys() - read
    if stuck and (stuck := stuck & _read_by(score, model.shapes)):
        raise ValueError(
            f"The scores depend on the running statistic {min(stuck)!r}, which would keep its "
            "first value. Return (loss, state) from the loss, nested as in the model."
        )
    return frozenset(trained)


def _statistics(outline: PyTree, paths: Collection[str]) -> set[str]:
    """Those in linen's `batch_stats`, in Equinox's `State`, or in a standardizer."""
    kinds = (Standardizer, *([sys.modules["equinox"].nn.State] if "equinox" in sys.modules else []))
    nodes = jax.tree.leaves_with_path(outline, is_leaf=lambda node: isinstance(node, kinds))
    roots = [join(keys) for keys, node in nodes if isinstance(node, kinds)]
    return {p for p in paths if "batch_stats" in p.split("/") or any(_is_in(p, x) for x in roots)}


def _collections(outline: PyTree, paths: Collection[str]) -> dict[str, str]:
    """For those in linen's variables, their collection."""

    def are_variables(node: Any) -> bool:
        return "flax.linen" in sys.modules and isinstance(node, Mapping) and "params" in node

    found = {}
    for keys, node in jax.tree.leaves_with_path(outline, is_leaf=are_variables):
        for name, collection in node.items() if are_variables(node) else ():
            root = join((*keys, jax.tree_util.DictKey(name)))
            for path in (p for p in paths if _is_in(p, root) and isinstance(collection, Mapping)):
                found[path] = "params" if "params" in path.split("/")[len(keys) :] else name
    return found


def _is_in(path: str, root: str) -> bool:
    return not root or path.startswith(f"{root}/")


def _read_by(function: Callable[[Arrays], Any], shapes: Arrays) -> set[str]:
    """The arrays that the result may depend on."""
    jaxpr = jax.make_jaxpr(function)(shapes).jaxpr
    needed = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    for eqn in reversed(jaxpr.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(var for var in eqn.invars if not isinstance(var, Literal))
    return {path for path, var in zip(sorted(shapes), jaxpr.invars, strict=True) if var in needed}
