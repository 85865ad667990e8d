"""Reads a state, live or restored without a target, as a list of its transformations' parts."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.blocks import Int8State
from cbopt._core.paths import PyTree, is_box, join, leaves_by_path
from cbopt.adoption.releases import current_type, is_method_state


class Entry(NamedTuple):
    """One array of a state.

    Attributes:
        path: where it is in the whole state.
        array: its values, or their int8 codes.
        scales: those of the codes' blocks.
        tensor: the parameter that it describes, if any.
    """

    path: str
    array: Any
    scales: "Entry | None" = None
    tensor: str | None = None


Field = dict[str, Entry]
"""A field's arrays, by their path below it."""


class Link(NamedTuple):
    """A member's place in a chain.

    Attributes:
        position: its index.
        is_after_rate: whether it ends the chain or follows a whole optimizer. Then the updates
            that it gets have been scaled by the rate, and point downhill.
    """

    position: int
    is_after_rate: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """What one transformation keeps, without the states of those that it wraps.

    Attributes:
        path: where it is.
        labels: the keys of the dicts that it is in, such as a partition's labels.
        link: its place, if it is a member of a chain.
        node: the state itself.
        kind: its class, if that is known.
        type_name: the name under which `meanings` knows it.
        names: those of its own fields, the empty ones too.
        fields: the fields that hold arrays.
        is_normalised: whether an earlier part has divided its input by the gradient's size.
    """

    path: str
    labels: tuple[str, ...]
    link: Link | None
    node: Any
    kind: type | None
    type_name: str
    names: frozenset[str]
    fields: dict[str, Field]
    is_normalised: bool = False

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return [entry for field in self.fields.values() for entry in field.values()]

    @functools.cached_property
    def tensors(self) -> frozenset[str]:
        return frozenset(x.tensor for x in self.entries if x.tensor is not None)

    @property
    def count(self) -> Entry | None:
        return self.fields.get("count", {}).get("")

    @property
    def is_clock(self) -> bool:
        """Whether it has learnt nothing but a count, as each of optax's states for a schedule."""
        return self.fields.keys() - {"hyperparams"} == {"count"} and not self.is_method

    @property
    def is_method(self) -> bool:
        return is_method_state(self.kind)

    def with_fields(self, fields: Mapping[str, Field]) -> "Part":
        return dataclasses.replace(self, fields={name: x for name, x in fields.items() if x})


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

    def walk(
        node: Any, path: str, labels: tuple[str, ...], link: Link | None, is_single: bool
    ) -> Iterator[Part]:
        if not jax.tree.leaves(node):
            return
        named = {"": node} if is_array(node) else children(node)
        if named.keys() in ({"codes"}, set(Int8State._fields)):
            codes = _part(named["codes"], below(path, "codes"), labels, link)
            yield _with_scales(codes, named, path)
            return
        is_state = is_single and (
            is_record(node)
            or any(is_array(x) or holds_states(name) for name, x in named.items())
            or (
                not any(map(is_record, named.values()))
                and is_known(_part(node, path, labels, link))
            )
        )
        if is_state and (part := _part(node, path, labels, link)).fields:
            yield part
        links = _links(named) if is_single and not is_state else {}
        for name in sorted(named, key=lambda name: (name.isdigit() and int(name), name)):
            if not is_state or holds_states(name):
                own = labels if is_state or name.isdigit() else (*labels, name)
                holds_one = not is_state or not name.endswith("_states")
                yield from walk(named[name], below(path, name), own, links.get(name), holds_one)

    return list(walk(state, "", (), None, True))


def _links(members: Mapping[str, Any]) -> dict[str, Link]:
    def is_optimizer(node: Any) -> bool:
        if node is None or is_array(node):
            return False
        is_ours = type(node).__module__.startswith("cbopt.")
        return is_ours or any(name.isdigit() or holds_states(name) for name in children(node))

    if not all(map(str.isdigit, members)):
        return {}
    last = max(map(int, members))
    first = min((int(name) for name, x in members.items() if is_optimizer(x)), default=last)
    return {name: Link(n := int(name), n > first or 0 < n == last) for name in members}


def _part(node: Any, path: str, labels: tuple[str, ...], link: Link | None) -> Part:
    named = {"": node} if is_array(node) else children(node)
    own = {name: x for name, x in named.items() if not holds_states(name)}
    fields = {name: field for name, x in own.items() if (field := _field(name, x, path))}
    kind = current_type(node) if is_record(node) else None
    name = _type_name(kind) if kind else " ".join(sorted(own))
    return Part(path, labels, link, node, kind, name, frozenset(own), fields)


def _type_name(kind: type) -> str:
    """Without the module, since classes move, and optax keeps some private."""
    package = kind.__module__.partition(".")[0]
    return f"{package}.{kind.__name__}" if package in ("cbopt", "optax") else kind.__name__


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
    return part.with_fields(fields)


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
