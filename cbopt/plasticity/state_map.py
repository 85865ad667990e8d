"""Finds the parameter and the role of each leaf of an optimizer's state, however it is nested."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree, is_box, join, leaf_paths
from cbopt.plasticity.shards import Shard
from cbopt.plasticity.state_roles import ROLES, Role
from cbopt.plasticity.wrapper import is_float

Shapes = Mapping[str, tuple[int, ...]]
_FACTORS = (Role.FACTOR, Role.OPTAX_ROW, Role.OPTAX_COLUMN, Role.PER_AXIS)


class Slot(NamedTuple):
    """A state leaf that a reset may change.

    Attributes:
        index: its place among the state's leaves.
        role: what it is.
        path: its parameter, or `None` for history.
        shape: its shape, laid out so that it broadcasts against the parameter.
    """

    index: int  # type: ignore[assignment]
    role: Role
    path: str | None
    shape: tuple[int, ...]


def find_slots(state: PyTree, shards: Mapping[str, Shard], moments: str) -> list[Slot]:
    """The leaves to mend under this setting of `moments`. Raises if one cannot be placed."""
    shapes = {path: shard.shape for path, shard in shards.items()}
    slots = []
    described = zip(_fields(state, "state"), jax.tree.leaves(state), strict=True)
    for index, ((owner, role, path), leaf) in enumerate(described):
        if role is Role.SHARED or (moments == "keep" and role is not Role.ANCHOR):
            continue
        shape = jnp.shape(leaf)
        if role is Role.HISTORY:
            slots.append(Slot(index, role, None, shape))
        elif role is not Role.REFUSED and (place := _place(role, path, shape, shapes)):
            if role in _FACTORS:
                role = Role.FACTOR
            elif role is Role.SECOND and moments == "zero":
                role = Role.FRESH  # zero for Adam, but AdaGrad starts above it for a reason
            slots.append(Slot(index, role, *place))
        elif role is Role.REFUSED or (is_float(leaf) and math.prod(shape) > 1):
            raise ValueError(
                f"The inner optimizer's {owner} holds an array of shape {shape} that cannot be "
                "matched to the entries of a parameter, so a reset cannot mend it. Pass "
                "moments='keep' to leave such state as it is, or use another inner optimizer."
            )
    return slots


def _fields(node: PyTree, owner: str, path: str = "") -> Iterator[tuple[str, Role, str]]:
    """For each leaf: the field that holds it, that field's role, and its path below the field."""
    if is_box(node) or jax.tree_util.all_leaves([node]):
        for rest in leaf_paths(node):
            yield owner, Role.FRESH, "/".join(filter(None, (path, rest)))
        return
    roles = ROLES.get(type(node).__name__, {})
    for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        name = join(keys)
        field = f"{type(node).__name__}.{name}" if hasattr(node, "_fields") else owner
        if role := roles.get(name, roles.get("*")):
            yield from ((field, role, rest) for rest in leaf_paths(child))
        else:
            yield from _fields(child, field, f"{path}/{name}")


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
        if shape == whole or (role is Role.FACTOR and reduced):
            return suffix, shape
    return None
