"""Reads a state, live or restored without a target, as a list of its transformations' parts."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.blocks import Int8State
from cbopt._core.paths import PyTree, is_box, join, leaves_by_path
from cbopt.adoption.releases import current_type


class Entry(NamedTuple):
    """An array, its path in the whole state, and its blocks' scales if it holds int8 codes."""

    path: str
    array: Any
    scales: "Entry | None" = None


Field = dict[str, Entry]
"""A field's arrays, by their path below it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """What one transformation keeps, without the states of those that it wraps.

    Attributes:
        path: where it is.
        labels: the keys of the dicts that it is in, such as a partition's labels.
        node: the state itself.
        kind: its class, if that is known.
        names: those of its own fields, the empty ones too.
        fields: the fields that hold arrays.
    """

    path: str
    labels: tuple[str, ...]
    node: Any
    kind: type | None
    names: frozenset[str]
    fields: dict[str, Field]

    @property
    def entries(self) -> list[Entry]:
        return [entry for field in self.fields.values() for entry in field.values()]

    @property
    def is_clock(self) -> bool:
        """Whether it is a count and no more, as each of optax's states for a schedule is."""
        return self.fields.keys() == {"count"}


def holds_states(field: str) -> bool:
    """Whether a wrapper keeps other states there. Only names survive a checkpoint."""
    return field.endswith(("_state", "_states")) and field != "skip_state"


def is_record(node: Any) -> bool:
    return hasattr(type(node), "_fields") or dataclasses.is_dataclass(node)


def is_array(node: Any) -> bool:
    """Checkpoints turn each of flax's boxes into a dict with the key `value`."""
    if isinstance(node, Mapping) and list(node) == ["value"]:
        return is_array(node["value"])
    return is_box(node) or jax.tree_util.all_leaves([node])


def children(node: Any) -> dict[str, Any]:
    """By name, in the order of `jax.tree.leaves`."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {join(keys): child for keys, child in pairs}


def below(*names: str) -> str:
    return "/".join(filter(None, names))


def plain_path(path: str) -> str:
    """`path` without what boxes add to it in a checkpoint."""
    return re.sub(r"(/value|/)+$", "", f"/{path}")[1:]


def parts_of(state: PyTree, is_known: Callable[[Part], bool] = lambda _: False) -> list[Part]:
    """Outermost first. `is_known` tells a state that has lost its class from a dict of states."""

    def walk(node: Any, path: str, labels: tuple[str, ...], is_state: bool) -> Iterator[Part]:
        if not jax.tree.leaves(node):
            return
        named = {"": node} if is_array(node) else children(node)
        if named.keys() in ({"codes"}, set(Int8State._fields)):
            yield _with_scales(_part(named["codes"], below(path, "codes"), labels), named, path)
            return
        if is_state and not is_record(node):
            is_state = any(is_array(x) or holds_states(name) for name, x in named.items()) or (
                not any(map(is_record, named.values())) and is_known(_part(node, path, labels))
            )
        if is_state and (part := _part(node, path, labels)).fields:
            yield part
        for name in sorted(named, key=lambda name: (name.isdigit() and int(name), name)):
            if not is_state or holds_states(name):
                own = labels if is_state or name.isdigit() else (*labels, name)
                is_single = not is_state or not name.endswith("_states")
                yield from walk(named[name], below(path, name), own, is_single)

    return list(walk(state, "", (), True))


def _part(node: Any, path: str, labels: tuple[str, ...]) -> Part:
    named = {"": node} if is_array(node) else children(node)
    own = {name: x for name, x in named.items() if not holds_states(name)}
    fields = {name: field for name, x in own.items() if (field := _field(name, x, path))}
    kind = current_type(node) if is_record(node) else None
    return Part(path, labels, node, kind, frozenset(own), fields)


def _field(name: str, tree: PyTree, path: str) -> Field:
    return {
        plain_path(whole[len(name) + 1 :]): Entry(below(path, whole), as_array(leaf))
        for whole, leaf in leaves_by_path({name: tree}).items()
    }


def _with_scales(part: Part, named: Mapping[str, Any], path: str) -> Part:
    scales = leaves_by_path({"scales": named.get("scales")}).items()
    found = {plain_path(rest): Entry(below(path, rest), x) for rest, x in scales}
    fields = {
        name: {
            rest: entry._replace(scales=found.get(below("scales", name, rest)))
            for rest, entry in field.items()
        }
        for name, field in part.fields.items()
    }
    return dataclasses.replace(part, fields=fields)


def as_array(leaf: Any) -> Any:
    if isinstance(leaf, bool | int | float):
        return jnp.asarray(leaf)
    if not hasattr(leaf, "dtype") or isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(
            f"A state holds arrays, but saved has a {type(leaf).__name__}. Restore or load it "
            "first, and pass what that gives."
        )
    # numpy's files have no name for bfloat16.
    return leaf.view(jnp.bfloat16) if str(leaf.dtype) == "|V2" else leaf
