"""Meshes. On an Explicit one, an array's sharding is part of its type."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from cbopt._core.paths import PyTree


def is_split(x: jax.Array) -> bool:
    """Whether an Explicit mesh spreads `x` over its devices."""
    return any(jax.typeof(x).sharding.spec)


def replicated(x: jax.Array) -> jax.Array:
    """`x` on every device of an Explicit mesh, where sorting and indexing need that."""
    if not is_split(x):
        return x
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec()))


def kept_whole(x: jax.Array) -> jax.Array:
    """`x` on every device of an Auto mesh, so that it hands no sharding on to what it meets."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.are_all_axes_auto:
        return x
    return jax.lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec()))


def has_one_device() -> bool:
    """Whether tensors can be joined and indexed at no risk of being moved or gathered."""
    return jax.device_count() == 1 and jax.sharding.get_abstract_mesh().empty


def may_shard_unseen() -> bool:
    """Whether `jit` may split arrays in ways that their types do not show."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 and (mesh.empty or bool(mesh.auto_axes))


def beside(params: PyTree, state: PyTree) -> PyTree:
    """`state` with its counters and other new arrays on the mesh of `params`, if they have one.

    orbax restores each array to where its target is, and jit refuses a mix of places.
    """
    meshes = {_mesh(leaf) for leaf in jax.tree.leaves(params)} - {None}
    if len(meshes) != 1:
        return state
    everywhere = NamedSharding(meshes.pop(), PartitionSpec())  # type: ignore[arg-type]

    def place(leaf: object) -> object:
        is_new = _is_concrete(leaf) and not leaf.committed  # type: ignore[attr-defined]
        return jax.device_put(leaf, everywhere) if is_new else leaf

    return jax.tree.map(place, state)


def _is_concrete(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _mesh(leaf: jax.Array) -> object:
    return getattr(leaf.sharding, "mesh", None) if _is_concrete(leaf) else None
