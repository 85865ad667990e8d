"""Finds the parameter and the role of each leaf of a state, however it is nested."""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.blocks import Blocks, Int8State
from cbopt._core.paths import PyTree, is_box, join, leaf_paths
from cbopt.optimizers import states
from cbopt.plasticity.moments.probing import Probe, ProbeError
from cbopt.plasticity.moments.roles import Role, roles_of

Shapes = Mapping[str, tuple[int, ...]]
Moments = Literal["typical", "zero", "keep", "restart"]
Change = Literal[Moments, "move", "penalty"]
"""A reset with that treatment of moments, any other change to weights, or one to the loss."""

_FACTORS = (Role.OPTAX_FACTOR, Role.OPTAX_ROW, Role.OPTAX_COLUMN, Role.PER_AXIS)
_ALWAYS = {Role.WEIGHTS, Role.ANCHOR, Role.OFFSET, Role.DERIVED, Role.CACHE, Role.UNDOES}
_AFFECTED: dict[Change, set[Role]] = {
    "typical": set(Role) - {Role.SHARED, Role.CLOCK},
    "zero": set(Role) - {Role.SHARED},
    "keep": _ALWAYS,
    "restart": _ALWAYS,
    "move": {Role.WEIGHTS, Role.DERIVED, Role.CACHE},
    "penalty": {Role.CACHE},
}
_REGISTER = "Say what it is with cbopt.extend.register_state"


class Slot(NamedTuple):
    """A state leaf that has to follow a change.

    Attributes:
        index: its place among the state's leaves.
        role: what it is.
        path: its parameter, or `None` if it belongs to all.
        shape: its shape, laid out so that it broadcasts against the parameter.
    """

    index: int  # type: ignore[assignment]
    role: Role
    path: str | None
    shape: tuple[int, ...]


class _Leaf(NamedTuple):
    field: str
    role: Role
    below: str  # its path below the field if that is known, and from the state's root if not


def find_slots(
    state: PyTree,
    shapes: Shapes,
    changed: Collection[str],
    change: Change,
    probe: Callable[[], Probe],
) -> list[Slot]:
    """The leaves that follow when the tensors `changed` do. Raises if one of them cannot."""
    leaves, arrays = list(_describe(state, "state")), jax.tree.leaves(state)
    places = [
        _place(leaf.role, leaf.below, jnp.shape(array), shapes)
        for leaf, array in zip(leaves, arrays, strict=True)
    ]

    def matters(index: int) -> bool:
        if leaves[index].role in (Role.HISTORY, Role.CACHE, Role.UNDOES):
            return True
        if place := places[index]:
            return place[0] in changed
        below = f"/{leaves[index].below}/"
        owners = [path for path in shapes if f"/{path}/" in below]
        is_elsewhere = bool(owners) and not any(path in changed for path in owners)
        return not is_elsewhere and not _is_bookkeeping(arrays[index])

    # The leaves of one field are judged together, since a small one alone shows little.
    paths, unknown = leaf_paths(state), collections.defaultdict(list)
    roles = {index: leaves[index].role for index in filter(matters, range(len(leaves)))}
    for index, role in roles.items():
        if role is Role.UNKNOWN and change != "penalty":
            place = places[index]
            unknown[paths[index].removesuffix(place[0]) if place else index].append(index)
    for indices in unknown.values():
        owners = [place[0] for index in indices if (place := places[index])] or None
        field, names = leaves[indices[0]].field, [paths[index] for index in indices]
        roles |= dict.fromkeys(indices, _probed(probe(), field, names, owners, change))

    slots = []
    for index, role in roles.items():
        place, shape = places[index], jnp.shape(arrays[index])
        if role not in _AFFECTED[change] or (role is Role.CLOCK and not place):
            continue
        _check(leaves[index].field, role, shape, place is not None, change)
        if role in (Role.HISTORY, Role.CACHE):
            slots.append(Slot(index, role, None, shape))
        elif place:
            slots.append(Slot(index, _treatment(role, change), *place))
    return slots


def scales_of(state: PyTree) -> dict[int, int]:
    """For each leaf that holds int8 codes, the index of their scales."""

    def coded(tree: PyTree) -> list[Int8State]:
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Int8State))
        return [node for node in nodes if isinstance(node, Int8State)]

    if not coded(state):
        return {}
    leaves, structure = jax.tree.flatten(state)
    fields = map(states.split, coded(jax.tree.unflatten(structure, range(len(leaves)))))
    slots = (slot for each in fields for field in each.values() for slot in field.values())
    return dict(slot for slot in slots if isinstance(slot, Blocks))  # type: ignore[misc]


def _treatment(role: Role, change: Change) -> Role:
    if role in _FACTORS:
        return Role.SECOND
    if role is Role.FACTOR:
        return Role.PACKED
    # The initial value is zero for Adam, but AdaGrad starts above it for a reason.
    restarts = role in (Role.SECOND, Role.PACKED) and change == "zero"
    return Role.INITIAL if restarts or role in (Role.DERIVED, Role.CLOCK) else role


def _probed(
    probe: Probe, field: str, leaves: list[str], owners: list[str] | None, change: Change
) -> Role:
    try:
        if Role.FIRST not in _AFFECTED[change] and not probe.follows_weights(leaves):
            return Role.SHARED
        return probe.role(leaves, owners)
    except ProbeError as error:
        raise ValueError(
            f"cbopt does not know the inner optimizer's {field}, and could not try it out "
            f"({error}). {_REGISTER}."
        ) from error


def _check(field: str, role: Role, shape: tuple[int, ...], is_placed: bool, change: Change) -> None:
    where = f"The inner optimizer's {field}"
    if role is Role.UNDOES:
        raise ValueError(
            f"{where} belongs to an optimizer whose slow weights would undo every reset. Use "
            "another inner optimizer."
        )
    if role in (Role.HISTORY, Role.CACHE):
        return
    if role is Role.OPAQUE or not is_placed:
        keep = "" if role in _ALWAYS else "Pass moments='keep' to leave such state as it is. "
        raise ValueError(
            f"{where} holds an array of shape {shape} that cannot be matched to the entries of a "
            f"parameter, so a change to the weights cannot mend it. {keep}If it needs no "
            "mending, say so with cbopt.extend.register_state; or use another inner optimizer."
        )
    if role is Role.UNKNOWN:
        raise ValueError(
            f"{where} responds to gradients like neither a first nor a second moment, so cbopt "
            f"cannot tell what a reset should do to it. {_REGISTER}, or pass moments='keep'."
        )
    if role is Role.DERIVED and change == "move":
        raise ValueError(
            f"{where} is made from the initial weights, and may undo what this method does to "
            f"them. {_REGISTER}: 'weights' if the optimizer computes the next weights from it, "
            "or else 'anchor'."
        )


def _is_bookkeeping(array: jax.Array) -> bool:
    """Whether it is a single number or a random key."""
    shape, dtype = jnp.shape(array), getattr(array, "dtype", float)
    is_raw_key = dtype == jnp.uint32 and shape in ((2,), (4,))
    return math.prod(shape) <= 1 or is_raw_key or jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _describe(node: PyTree, field: str, path: str = "") -> Iterator[_Leaf]:
    if is_box(node) or jax.tree_util.all_leaves([node]):
        for rest in leaf_paths(node):
            yield _Leaf(field, Role.UNKNOWN, "/".join(filter(None, (path, rest))))
        return
    roles = roles_of(type(node))
    is_record = not isinstance(node, Mapping | list | tuple) or hasattr(node, "_fields")
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        name = join(keys)
        own = f"{type(node).__name__}.{name}" if is_record else field
        if role := roles.get(name, roles.get("*")):
            yield from (_Leaf(own, role, rest) for rest in leaf_paths(child))
        else:
            yield from _describe(child, own, f"{path}/{name}")


def _place(
    role: Role, path: str, shape: tuple[int, ...], shapes: Shapes
) -> tuple[str, tuple[int, ...]] | None:
    """The leaf's parameter, and its shape beside that parameter."""
    if role is Role.PER_AXIS:
        path, _, last = path.rpartition("/")
    parts = path.replace("%2E", ".").replace("%25", "%").split("/")
    suffixes = ("/".join(parts[start:]) for start in range(len(parts) + 1))
    for suffix in filter(shapes.__contains__, suffixes):
        whole = shapes[suffix]
        if role is Role.PER_AXIS:
            return suffix, tuple(n if axis == int(last) else 1 for axis, n in enumerate(whole))
        if role in (Role.OPTAX_ROW, Role.OPTAX_COLUMN):
            if math.prod(shape) == 1:  # optax's placeholder, where it does not factor
                return None
            dropped = np.argsort(whole)[-1 if role is Role.OPTAX_ROW else -2]
            return suffix, tuple(1 if axis == dropped else n for axis, n in enumerate(whole))
        reduced = len(shape) == len(whole) and all(
            n in (1, length) for n, length in zip(shape, whole, strict=True)
        )
        if shape == whole or (role in (Role.FACTOR, Role.OPTAX_FACTOR) and reduced):
            return suffix, shape
    return None
