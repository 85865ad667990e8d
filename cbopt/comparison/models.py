"""A user's model as two trees of arrays: what is trained, and the state beside it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaves_by_path, nearest, replace_leaves
from cbopt.units.program.nnx_state import is_node


class Model:
    """Takes apart what `init` gives, in linen, NNX, Equinox or as a plain tree."""

    def __init__(self, init: Callable[[jax.Array], Any]) -> None:
        self._init = init
        self._graph: Any = None
        self._outline: PyTree = None
        self.start = jax.jit(self._split)

    def _split(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        model = self._init(key)
        if is_node(model):
            nnx = sys.modules["flax.nnx"]
            self._graph, *parts = nnx.split(model, nnx.Param, ...)
            params, state = nnx.as_pure(tuple(parts))
        else:
            model = _with_arrays(model)
            self._outline = jax.tree.map(lambda x: 0 if hasattr(x, "dtype") else x, model)
            arrays = {p: x for p, x in leaves_by_path(model).items() if hasattr(x, "dtype")}
            trained = leaves_by_path(_without_state(model))
            state = {p: x for p, x in arrays.items() if not _is_inexact(trained.get(p))}
            params = trees.mirror(model, {p: x for p, x in arrays.items() if p not in state})
        if not jax.tree.leaves(params):
            raise ValueError(
                "init(key) must return the parameters, or a model that holds them; this "
                f"{type(model).__name__} has no arrays of floats. For a linen module, give "
                "lambda key: module.init(key, example)."
            )
        return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), (params, state))  # no weak types

    def merged(self, params: PyTree, state: PyTree, is_scored: bool = False) -> Any:
        """The model as the user knows it. For a score, it is in evaluation mode if it has one."""
        if self._graph is not None:
            model = sys.modules["flax.nnx"].merge(self._graph, params, state, copy=True)
            if is_scored and hasattr(model, "eval"):
                model.eval()
            return model
        model = replace_leaves(self._outline, leaves_by_path(params) | state)
        equinox = sys.modules.get("equinox")
        return equinox.nn.inference_mode(model) if is_scored and equinox else model

    def state_after(self, model: Any, state: PyTree, returned: PyTree) -> PyTree:
        """An NNX model has changed in place. For others, the loss may return the new state."""
        if self._graph is not None and returned is None:
            nnx = sys.modules["flax.nnx"]
            return nnx.as_pure(nnx.split(model, nnx.Param, ...)[2])
        changed = leaves_by_path(returned)
        known = {} if self._graph is not None else leaves_by_path(self._outline)
        if unknown := changed.keys() - known.keys():
            raise ValueError(
                "Beside its value, loss may return only the model's new state, nested as in the "
                f"model; this has {min(unknown)!r}, and the model {nearest(min(unknown), known)}. "
                "Give a metric as score=."
            )
        return {path: jnp.asarray(changed.get(path, x), x.dtype) for path, x in state.items()}


def call(function: Callable[..., Any], name: str, model: Any, batch: PyTree, key: Any) -> Any:
    """The user's loss or score as a scalar, and any state that it returns beside that."""
    try:
        takes_key = "key" in inspect.signature(function).parameters
    except ValueError:  # A built-in may have no signature.
        takes_key = False
    try:
        result = function(model, batch, key=key) if takes_key else function(model, batch)
    except Exception as error:
        error.add_note(f"cbopt.compare gave {name} the batch {jax.tree.map(jnp.shape, batch)}.")
        raise
    value, state = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not hasattr(value, "dtype") or value.shape != ():
        raise ValueError(
            f"{name}(model, batch) must return one number, such as a mean over the batch; got "
            f"{getattr(value, 'shape', type(value).__name__)}."
        )
    return value, state


def _is_inexact(x: Any) -> bool:
    return x is not None and jnp.issubdtype(x.dtype, jnp.inexact)


def _with_arrays(model: PyTree) -> PyTree:
    """A Python float is a parameter, except in an Equinox module, where it is a setting."""
    kind = sys.modules["equinox"].Module if "equinox" in sys.modules else ()
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float) else x,
        model,
        is_leaf=lambda x: isinstance(x, kind),
    )


def _without_state(model: PyTree) -> PyTree:
    """Without linen's other collections, such as batch statistics, or Equinox's `State`."""
    is_linen = "flax.linen" in sys.modules and isinstance(model, Mapping) and "params" in model
    if is_linen and all(isinstance(collection, Mapping) for collection in model.values()):
        return {"params": model["params"]}
    kind = sys.modules["equinox"].nn.State if "equinox" in sys.modules else ()
    return jax.tree.map(
        lambda x: None if isinstance(x, kind) else x, model, is_leaf=lambda x: isinstance(x, kind)
    )
