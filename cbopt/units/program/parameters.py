"""The part of a model that an optimizer gets, whatever its library."""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.units.program.nnx_state import is_node


def parameters(model: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """What is trained of `model`, and a function that makes the model from that."""
    if is_node(model):
        nnx = sys.modules["flax.nnx"]
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        return nnx.as_pure(params), lambda p: nnx.merge(graph, p, rest, copy=True)
    arrays = {
        path: leaf
        for path, leaf in leaves_by_path(model).items()
        if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }
    params = trees.mirror(model, jax.tree.map(jnp.asarray, arrays))
    return params, lambda params: replace_leaves(model, leaves_by_path(params))
