"""Matching parameters, gradients and masks by path, whatever their containers and boxes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree, is_box, leaf_paths, leaves_by_path, nearest, replace_leaves

Mask = PyTree | Callable[[PyTree], PyTree]


def mirror(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """A tree like `tree` that holds `leaves` at their paths, and None elsewhere."""
    filled = replace_leaves(tree, {path: leaves.get(path) for path in leaf_paths(tree)})
    # Flax expects an array in each box, so an emptied one goes as a whole.
    return jax.tree.map(
        lambda node: node if jax.tree.leaves(node) else None, filled, is_leaf=is_box
    )


def is_placeholder(params: PyTree) -> bool:
    """Whether `params` is the childless node that `optax.tree_map_params` passes to `init`."""
    leaves, structure = jax.tree.flatten(params)
    is_childless = not leaves and jax.tree_util.treedef_is_leaf(structure)
    return is_childless and not isinstance(params, Mapping | list | tuple | None)


def trainable(leaves: Mapping[str, Any]) -> dict[str, jax.Array]:
    """The leaves that an optimizer moves: floating point, and not empty."""
    arrays = {}
    for path, leaf in leaves.items():
        if _is_complex(leaf):
            raise TypeError(
                f"The leaf {path!r} is complex, and cbopt's optimizers take real numbers only. "
                "Wrap the optimizer in optax.contrib.split_real_and_imaginary."
            )
        if is_trainable(leaf):
            # An explicit dtype, since a weak one would turn strong and force a second trace.
            arrays[path] = jnp.asarray(leaf, jnp.result_type(leaf))
    return arrays


def is_trainable(leaf: Any) -> bool:
    """Whether `leaf` is real floating point, and not empty."""
    if not isinstance(leaf, float) and not hasattr(leaf, "dtype"):
        return False
    return jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating) and 0 not in np.shape(leaf)


def selected(mask: Mask | None, params: PyTree) -> dict[str, jax.Array]:
    """The trainable tensors that `mask` marks."""
    leaves = leaves_by_path(params)
    numbers = [path for path, x in leaves.items() if is_trainable(x) or _is_complex(x)]
    paths = masked_paths(mask, params, numbers)
    if complex_paths := [path for path in paths if _is_complex(leaves[path])]:
        raise TypeError(
            f"The leaf {min(complex_paths)!r} is complex, and cbopt's methods take real numbers "
            "only. Leave it out with mask, or wrap all in optax.contrib.split_real_and_imaginary."
        )
    return trainable({path: leaves[path] for path in numbers if path in paths})


def _is_complex(leaf: Any) -> bool:
    is_array = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.complexfloating)
    return is_array or isinstance(leaf, complex)


def check_paths(grads: PyTree, params: PyTree) -> None:
    """Raises unless each gradient has a parameter."""
    all_params = leaves_by_path(params)
    for path in leaf_paths(grads):
        if path not in all_params:
            raise ValueError(
                f"There is a gradient for {path!r} but no such parameter; the nearest are "
                f"{nearest(path, all_params)}. Differentiate with respect to the tree that you "
                "pass as params."
            )


def pair(grads: PyTree, params: PyTree) -> dict[str, tuple[jax.Array, jax.Array]]:
    """`(param, grad)` by path, for each trainable parameter that has a gradient."""
    check_paths(grads, params)
    all_params, all_grads = leaves_by_path(params), leaves_by_path(grads)
    for path, grad in all_grads.items():
        if np.shape(grad) != np.shape(all_params[path]):
            raise ValueError(
                f"The gradient of {path!r} has shape {np.shape(grad)}, but the parameter has "
                f"{np.shape(all_params[path])}. Reduce gradients over the batch first."
            )
    moving = trainable({path: all_params[path] for path in all_grads})
    real_grads = trainable({path: all_grads[path] for path in moving})
    for path in moving:
        if path not in real_grads:
            raise TypeError(
                f"The gradient of {path!r} must be floating point, like its parameter. Cast it, "
                "or pass None to leave the parameter alone."
            )
    return {path: (param, real_grads[path]) for path, param in moving.items()}


def as_updates(grads: PyTree, params: PyTree, updates: Mapping[str, jax.Array]) -> PyTree:
    """`updates` as a tree like `grads`, with zeros for integer and empty parameters."""
    all_params, all_grads = leaves_by_path(params), leaves_by_path(grads)

    def finish(path: str) -> jax.Array | None:
        param, grad = all_params[path], all_grads[path]
        if path in updates:
            with jax.numpy_dtype_promotion("standard"):
                return updates[path].astype(jnp.result_type(param, grad))
        dtype = getattr(param, "dtype", type(param))
        is_number = jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, jnp.bool_)
        return jnp.zeros_like(param) if is_number else None

    return replace_leaves(grads, {path: finish(path) for path in all_grads})


def is_function(value: Any) -> bool:
    """Whether `value` is a function. An Equinox module is callable too, but is a tree."""
    return callable(value) and all(map(callable, jax.tree.leaves(value)))


def masked_paths(mask: Mask | None, params: PyTree, paths: Iterable[str]) -> set[str]:
    """Those of `paths` where `mask` is true. A flag covers everything below its own path."""
    if mask is None:
        return set(paths)
    flags = leaves_by_path(mask(params) if is_function(mask) else mask)
    return {path for path in paths if _flag_at(path, flags)}


def _flag_at(path: str, flags: Mapping[str, Any]) -> bool:
    prefix = path
    while prefix and prefix not in flags:
        prefix = prefix.rpartition("/")[0]
    if prefix not in flags:
        raise ValueError(
            f"mask has no entry for the parameter {path!r}; the nearest are "
            f"{nearest(path, flags)}. Give a tree of bools like the parameters, or a prefix of it."
        )
    flag = flags[prefix]
    if isinstance(flag, jax.core.Tracer) or np.shape(flag) or np.asarray(flag).dtype != bool:
        raise ValueError(
            f"mask must hold one concrete bool for each parameter; got {flag!r} for {path!r}. "
            "Under optax.inject_hyperparams, pass static_args=('mask',)."
        )
    return bool(flag)
