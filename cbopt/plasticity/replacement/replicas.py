"""Replicas of one network must choose the same units, or they drift apart."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import jax

from cbopt._core.meshes import varying_axes
from cbopt.plasticity.step import Step
from cbopt.units.program import jaxprs
from cbopt.units.stats import ActivationStats

AxisName: TypeAlias = Hashable | None
"""One name or a tuple of them. `()` says that there are no replicas, and `None` says nothing."""


def merged(stats: dict[str, ActivationStats], axis_name: AxisName) -> dict[str, ActivationStats]:
    """Outside those axes, as in `cbopt.check`, there is one replica and nothing to merge."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    bound = tuple(filter(_is_bound, names))
    if axis_name is not None and bound != names and (known := jaxprs.axis_names()):
        unknown = next(name for name in names if name not in bound)
        raise ValueError(f"axis_name has {unknown!r}, but the axes here are {known}.")
    return jax.lax.psum(stats, bound) if bound else stats


def _is_bound(name: Hashable) -> bool:
    try:
        return name is not None and jax.lax.axis_size(name) > 0
    except NameError:
        return False


def check_agreement(
    stats: Mapping[str, Any], records: Any, step: Step, axis_name: AxisName, method: str
) -> None:
    own_run = varying_axes(records)
    if axes := varying_axes(stats) - own_run:
        raise ValueError(
            f"The activations differ along the mesh axes {sorted(axes)}, so the devices would "
            f"replace different units. Give {method} axis_name={tuple(sorted(axes))}, or merge "
            "them first with jax.lax.psum."
        )
    for path, weight in step.old.items():
        if axes := varying_axes(weight) - own_run - set(step.shards[path].mesh_axes):
            raise ValueError(
                f"{path!r} is split along the mesh axes {sorted(axes)}. Inside shard_map, pass "
                "the parameters' PartitionSpecs as param_specs=."
            )
    if stats and axis_name is None and (unseen := _untracked_axes(step)):
        raise ValueError(
            f"{method} runs under the axes {unseen}, and cannot tell whether they hold replicas "
            f"of one network, which must replace the same units. If they do, pass "
            f"axis_name={unseen}, as to a batch norm. For independent runs, or statistics that "
            "you have merged yourself, pass axis_name=()."
        )


def _untracked_axes(step: Step) -> tuple[Hashable, ...]:
    """Those of `pmap`, `vmap` and an unchecked `shard_map`, where types do not show what varies."""
    split = {name for shard in step.shards.values() for name in shard.mesh_axes}
    return tuple(
        name
        for name in jaxprs.axis_names()
        if name not in split
        and jax.lax.axis_size(name) > 1
        and name not in varying_axes(jax.lax.axis_index(name))
    )
