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


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The `shard_map` axes along which some leaf differs between devices."""
    leaves = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in leaves))


def vary_like(tree: PyTree, other: PyTree) -> PyTree:
    """Marks each leaf as varying along the `shard_map` axes that `other` varies along."""
    axes = varying_axes(other)
    if not axes:
        return tree
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree
    )


def refuse_blocks(who: str, params: PyTree, count: jax.Array) -> None:
    """For what takes norms of whole tensors. A device with a model of its own has its own count."""
    if axes := sorted(varying_axes(params) - varying_axes(count)):
        raise ValueError(
            f"{who} measures whole tensors, but shard_map has split the parameters along {axes}. "
            "Take the optimizer's step outside shard_map, where jax.jit shards it. If each device "
            "has a model of its own, make the states outside with jax.vmap(tx.init), and split "
            "all their leaves."
        )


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
