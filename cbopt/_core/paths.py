"""Paths: one spelling for a leaf of any pytree, such as `dense0/kernel`."""

import difflib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax

PyTree = Any

# Flax wraps an array in a node that carries its metadata. Looked up lazily: if flax is not
# loaded, then no tree holds one.
_BOX_TYPES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))


def is_box(node: object) -> bool:
    """Whether `node` is one of flax's wrappers around an array."""
    return any(
        isinstance(node, getattr(sys.modules.get(module), name, ())) for module, name in _BOX_TYPES
    )


def join(keys: Iterable[Any]) -> str:
    """The path spelled by a sequence of `jax.tree_util` keys."""
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def folder(path: str) -> str:
    """The path of the node that holds this one."""
    return path.rpartition("/")[0]


def leaf_paths(tree: PyTree) -> list[str]:
    """The path of each leaf, in the order of `jax.tree.leaves`. Boxes add nothing to a path."""
    paths = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_box):
        if not is_box(node):
            paths.append(join(keys))
            continue
        # A box may hold another box (nnx.Optimizer's state), or a whole tree.
        children, _ = jax.tree.flatten(node, is_leaf=lambda child, box=node: child is not box)  # type: ignore[misc]
        for child in children:
            paths += ["/".join(filter(None, (join(keys), rest))) for rest in leaf_paths(child)]
    return paths


def leaves_by_path(tree: PyTree) -> dict[str, Any]:
    """The leaves of `tree`, unboxed and keyed by path, in the order of `jax.tree.leaves`."""
    leaves: dict[str, Any] = {}
    for path, leaf in zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True):
        if path in leaves:
            raise ValueError(
                f"Two leaves of this tree have the path {path!r}, usually because one key holds "
                "a '/'. Rename one of them."
            )
        leaves[path] = leaf
    return leaves


def replace_leaves(tree: PyTree, new: Mapping[str, Any]) -> PyTree:
    """`tree` with the leaves at the given paths replaced."""
    leaves, treedef = jax.tree.flatten(tree)
    paths = leaf_paths(tree)
    return jax.tree.unflatten(treedef, [new.get(p, x) for p, x in zip(paths, leaves, strict=True)])


def nearest(path: str, known: Iterable[str]) -> str:
    """The known paths most like `path`, for an error message."""
    matches = difflib.get_close_matches(path, list(known), n=3, cutoff=0.0)
    return ", ".join(map(repr, matches)) or "none, the tree is empty"
