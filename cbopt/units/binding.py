"""Finds the units that belong to the tree that arrives, where one optimizer serves several."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt.units.declare import Axis, Units
from cbopt.units.layout import Group, check_units, resolve

Networks: TypeAlias = Mapping[str, Units] | Sequence[Mapping[str, Units] | None]
"""The units of one network, or a list with those of several. `None` admits one without any."""
Match: TypeAlias = tuple[Mapping[str, Units], dict[str, Group]]


def candidates(units: Networks) -> list[dict[str, Units] | None]:
    """`units` as a list, checked as far as it can be without the parameters."""
    several = list(units) if isinstance(units, list | tuple) and any(units) else [units]
    for network in several:
        if network is not None or len(several) == 1:
            check_units(network)  # type: ignore[arg-type]
    return [None if network is None else dict(network) for network in several]  # type: ignore[arg-type]


def bind(networks: Sequence[Mapping[str, Units] | None], params: PyTree) -> dict[str, Group]:
    """The groups of the network that `params` are, or are a stack of copies of."""
    return matched(networks, params)[1]


def matched(networks: Sequence[Mapping[str, Units] | None], params: PyTree) -> Match:
    """That network's units as they were given, and its groups. Both are empty if it has none."""
    leaves, errors, fitting = leaves_by_path(params), [], []
    for network in filter(None, networks):
        try:
            fitted = {name: _fitted(name, units, leaves) for name, units in network.items()}
            fitting.append((network, resolve(fitted, params)))
        except ValueError as error:
            errors.append(error)
    # A shallow network's units also fit the first layers of a deeper one, but for a shape.
    exact = [x for x in fitting if all(_has_shape(axis, leaves) for axis in _axes(x[0]))]
    if found := exact if exact or None in networks else fitting:
        return _fullest(found)
    # A tree of single numbers, such as a temperature, is no network.
    sizes = [math.prod(getattr(leaf, "shape", ())) for leaf in leaves.values()]
    if None in networks or (sizes and max(sizes) == 1):
        return {}, {}
    raise ValueError(
        f"{' '.join(map(str, errors))} If one optimizer serves several networks, give it a list "
        "with the units of each, and None for those that have none."
    ) from errors[0]


def _axes(network: Mapping[str, Units]) -> list[Axis]:
    return [axis for x in network.values() for axis in (*x.incoming, *x.outgoing, *x.attached)]


def _has_shape(axis: Axis, leaves: Mapping[str, Any]) -> bool:
    """Whether the tensor is the one that the axis was found on, or a stack of such."""
    found = axis.found_shape
    return found is None or leaves[axis.path].shape[-len(found) :] == found


def _fullest(found: Sequence[Match]) -> Match:
    """The match that accounts for all the tensors that any does."""
    paths = [{axis.path for axis in _axes(network)} for network, _ in found]
    full = [x for x, own in zip(found, paths, strict=True) if own == set().union(*paths)]
    if not full or any(groups != full[0][1] for _, groups in full):
        raise ValueError(
            f"Several of the listed networks fit these parameters, with the groups "
            f"{[list(groups) for _, groups in found]}, and nothing shows which is meant. Give each "
            "network an optimizer with its own units, or use find_units, whose shapes tell more."
        )
    return full[0]


def trained(groups: Mapping[str, Group], paths: Collection[str]) -> dict[str, Group]:
    """A group sits out a step in which one of its tensors has no gradient, and so must not move."""
    return {n: g for n, g in groups.items() if all(span.path in paths for span in g.spans)}


def _fitted(name: str, units: Units, leaves: Mapping[str, Any]) -> Units:
    """`units` with as many more stack axes as the tensors have gained, as `vmap` adds them."""

    def fitted(axis: Axis) -> Axis:
        found, shape = axis.found_shape, getattr(leaves.get(axis.path), "shape", None)
        if found is None or shape is None:
            return axis
        added = len(shape) - len(found)
        if added < 0 or shape[added:][axis.axis] != found[axis.axis]:
            raise ValueError(
                f"Group {name!r} was found where {axis.path!r} had shape {found}, but here it has "
                f"{shape}. Find the units on these parameters."
            )
        if not added:
            return axis
        own, *stack = (index % len(found) + added for index in (axis.axis, *axis.stack))
        return dataclasses.replace(axis, axis=own, stack=(*range(added), *stack))

    roles = ("incoming", "outgoing", "attached")
    changes: dict[str, Any] = {role: [*map(fitted, getattr(units, role))] for role in roles}
    return dataclasses.replace(units, **changes)
