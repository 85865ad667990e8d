"""A user's model as arrays by path, in linen, NNX, Equinox, a plain tree, or a tree of those."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path, nearest, replace_leaves
from cbopt.units.program.nnx_state import is_node

Arrays = dict[str, jax.Array]


class Model:
    """Takes apart what `init` gives, and puts it together again.

    Attributes:
        arrays: from a key to all arrays of a new model.
        shapes: their shapes.
        outline: the model without its arrays, and with the `Param`s alone of each NNX object.
        variables: the paths of the NNX variables that are no `Param`.
    """

    _outer: Any  # the tree around the NNX objects
    _structure: Any  # that of their state

    def __init__(self, init: Callable[[jax.Array], Any], key: jax.Array) -> None:
        self._init = init
        self.arrays = jax.jit(self._split)
        self.shapes: Arrays = jax.eval_shape(self.arrays, key)

    def _split(self, key: jax.Array) -> Arrays:
        model = self._init(key)
        parts, self._outer = jax.tree.flatten(_with_arrays(model), is_leaf=is_node)
        self._places = [index for index, part in enumerate(parts) if is_node(part)]
        self._prefixes = leaf_paths(self._outer.unflatten(range(len(parts))))
        self.kind, of_nodes = type(model).__name__, {}
        if nodes := [parts[index] for index in self._places]:
            nnx = sys.modules["flax.nnx"]
            # Together, so that what they share stays shared.
            self._graph, state = nnx.split(nodes)
            self._structure = jax.tree.structure(nnx.as_pure(state))
            of_nodes, params = self._by_path(state), nnx.as_pure(nnx.filter_state(state, nnx.Param))
            for order, index in enumerate(self._places):
                parts[index] = params.get(order)
        self._node_paths, tree = list(of_nodes), self._outer.unflatten(parts)
        leaves = leaves_by_path(tree)
        self.variables = of_nodes.keys() - leaves.keys()
        self.outline = jax.tree.map(lambda x: 0 if hasattr(x, "dtype") else x, tree)
        arrays = {path: x for path, x in leaves.items() if hasattr(x, "dtype")}
        arrays |= {path: jnp.asarray(x) for path, x in of_nodes.items()}
        return {path: jnp.asarray(x, x.dtype) for path, x in arrays.items()}  # no weak types

    def _by_path(self, state: PyTree) -> Arrays:
        """The state of the list of NNX objects, by its paths in the model."""
        found = {}
        for path, x in leaves_by_path(state).items():
            order, _, rest = path.partition("/")
            found["/".join(filter(None, (self._prefixes[self._places[int(order)]], rest)))] = x
        return found

    def divided(self, arrays: Arrays, trained: Collection[str]) -> tuple[PyTree, Arrays]:
        """The parameters, in a tree like the model; and the rest."""
        params = trees.mirror(self.outline, {path: arrays[path] for path in trained})
        return params, {path: x for path, x in arrays.items() if path not in trained}

    def scored(self, arrays: Arrays) -> Any:
        """The model as the user knows it, in evaluation mode if it has one."""
        return self._merged(arrays, True)[0]

    def loss(
        self, function: Callable[..., Any], arrays: Arrays, batch: PyTree, key: jax.Array
    ) -> tuple[jax.Array, Arrays]:
        """The loss, and the state that it has returned or that NNX objects now hold."""
        model, nodes = self._merged(arrays, False)
        value, returned = call(function, "loss", model, batch, key)
        state = leaves_by_path(returned)
        if unknown := state.keys() - arrays.keys() - set(leaf_paths(self.outline)):
            raise ValueError(
                "Beside its value, loss may return only the model's new state, nested as in the "
                f"model; this has {min(unknown)!r}, and the model {nearest(min(unknown), arrays)}. "
                "Give a metric as score=."
            )
        if nodes:
            state = self._by_path(sys.modules["flax.nnx"].split(nodes)[1]) | state
        state = {path: x for path, x in state.items() if path in arrays}
        for path, x in state.items():
            if jnp.shape(x) != arrays[path].shape:
                raise ValueError(
                    f"loss returns the state {path!r} with the shape {jnp.shape(x)}, but it has "
                    f"{arrays[path].shape} in the model. A state must keep its shape."
                )
        return value, state

    def _merged(self, arrays: Arrays, is_scored: bool) -> tuple[Any, list[Any]]:
        model, nodes = replace_leaves(self.outline, arrays), []
        if is_scored and (equinox := sys.modules.get("equinox")):
            model = equinox.nn.inference_mode(model)
        if self._places:
            state = self._structure.unflatten(arrays[path] for path in self._node_paths)
            nodes = sys.modules["flax.nnx"].merge(self._graph, state, copy=True)
            parts = self._outer.flatten_up_to(model)
            for index, node in zip(self._places, nodes, strict=True):
                parts[index] = node
                if is_scored and hasattr(node, "eval"):
                    node.eval()
            model = self._outer.unflatten(parts)
        return model, nodes


def called(function: Callable[..., Any], name: str, first: Any, batch: PyTree, key: Any) -> Any:
    """The result of a user's function, which gets the key if it has an argument of that name."""
    try:
        takes_key = "key" in inspect.signature(function).parameters
    except ValueError:  # A built-in may have no signature.
        takes_key = False
    try:
        return function(first, batch, key=key) if takes_key else function(first, batch)
    except Exception as error:
        error.add_note(f"cbopt.compare gave {name} the batch {jax.tree.map(jnp.shape, batch)}.")
        raise


def call(function: Callable[..., Any], name: str, first: Any, batch: PyTree, key: Any) -> Any:
    """The user's loss or score as a scalar, and any state that it returns beside that."""
    result = called(function, name, first, batch, key)
    value, state = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not hasattr(value, "dtype") or value.shape != ():
        raise ValueError(
            f"{name} must return one number, such as a mean over the batch; got "
            f"{getattr(value, 'shape', type(value).__name__)}."
            + " For several, give score a dict of functions."
            * isinstance(value, Mapping)
        )
    return value, state


def _with_arrays(model: PyTree) -> PyTree:
    """A Python float is a parameter, except in a module, where it is a setting."""
    kind = sys.modules["equinox"].Module if "equinox" in sys.modules else ()
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float) else x,
        model,
        is_leaf=lambda x: isinstance(x, kind) or is_node(x),
    )
