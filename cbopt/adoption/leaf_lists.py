"""Gives a list of leaves its names back, from the forms in which it may have been saved."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, is_box
from cbopt.adoption import packing, releases
from cbopt.adoption.parts import as_array, children, holds_states, is_array, is_record
from cbopt.adoption.releases import is_method_state
from cbopt.plasticity.keep_params import KeepParamsState
from cbopt.plasticity.replacement.state import ReplacementState

Form = dict[tuple[str, ...], Any]
"""The leaves of a state in their order, by their keys."""


def is_leaf_list(saved: Any) -> bool:
    is_sequence = isinstance(saved, list | tuple) and not is_record(saved)
    return is_sequence and bool(saved) and jax.tree_util.all_leaves(saved)


def named(leaves: Sequence[Any], target: PyTree) -> PyTree:
    """The leaves in nested dicts. They may lack some of `target`'s methods, or be a release's."""
    leaves = [*map(as_array, leaves)]
    forms = {_names(form): form for form in _forms(target) if len(form) == len(leaves)}
    tests: tuple[Callable[[Any, Any], bool], ...] = (_is_same, _may_become)
    for fits in tests:
        found = [form for form in forms.values() if all(map(fits, leaves, form.values()))]
        if len(found) == 1:
            return _nested(dict(zip(found[0], leaves, strict=True)))
        if found:
            break
    raise ValueError(
        f"The {len(leaves)} saved leaves fit {'several' if found else 'none'} of the forms that "
        f"this state, of {len(jax.tree.leaves(target))}, has had. A list has no names, so adopt it "
        "first with the transformation, the units and the shapes that it was saved with, and then "
        "adopt the result."
    )


def _names(form: Form) -> tuple[tuple[str, ...], ...]:
    """Equal for forms that differ only by a method that keeps nothing."""
    return tuple(tuple(key for key in keys if key != "inner_state") for keys in form)


def _forms(node: Any) -> Iterator[Form]:
    if not jax.tree.leaves(node) or is_array(node):
        yield _flat(node)
        return
    if not is_record(node):
        yield from _joined({name: [*_forms(child)] for name, child in children(node).items()})
        return
    earlier, packed = node, [node]
    if isinstance(node, ReplacementState):
        alone = packing.unpacked(node._replace(receipt=None, inner_state=None))
        earlier = alone._replace(inner_state=node.inner_state)
        packed += releases.earlier_packings(node)
    for fields in (*map(children, packed), *releases.earlier_forms(earlier)):
        yield from _joined(
            {name: [*_forms(x)] if holds_states(name) else [_flat(x)] for name, x in fields.items()}
        )
    if is_method_state(type(node)) or isinstance(node, KeepParamsState):
        yield from _forms(node.inner_state)


def _joined(choices: Mapping[str, list[Form]]) -> Iterator[Form]:
    for forms in itertools.product(*choices.values()):
        pairs = zip(choices, forms, strict=True)
        yield {(name, *keys): leaf for name, form in pairs for keys, leaf in form.items()}


def _flat(node: Any) -> Form:
    if is_box(node):
        return _flat(next(iter(children(node).values())))
    if jax.tree_util.all_leaves([node]):
        return {(): node}
    pairs = children(node).items()
    return {(name, *keys): leaf for name, child in pairs for keys, leaf in _flat(child).items()}


def _nested(form: Form) -> PyTree:
    if () in form:
        return form[()]
    tree: dict[str, Any] = {}
    for (*outer, name), leaf in form.items():
        node = tree
        for key in outer:
            node = node.setdefault(key, {})
        node[name] = leaf
    return tree


def _is_same(leaf: Any, like: Any) -> bool:
    if like is releases.ANY_ARRAY:
        return True
    return (leaf.shape, _dtype(leaf)) == (jnp.shape(like), _dtype(as_array(like)))


def _may_become(leaf: Any, like: Any) -> bool:
    """Whether it differs at most as a grown model or another precision makes it."""
    if like is releases.ANY_ARRAY:
        return True
    like = as_array(like)
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (leaf, like))
    is_within = leaf.ndim == like.ndim and all(map(int.__le__, leaf.shape, like.shape))
    return is_within and (are_floats or _dtype(leaf) == _dtype(like))


def _dtype(leaf: Any) -> Any:
    """A flag may have been saved as a bool or as a number."""
    return jnp.dtype(jnp.int32) if leaf.dtype == jnp.bool_ else leaf.dtype
