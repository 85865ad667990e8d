"""Explicit meshes, on which an array's sharding is part of its type."""

import jax
from jax.sharding import PartitionSpec


def replicated(x: jax.Array) -> jax.Array:
    """`x` on every device of an Explicit mesh, where sorting and indexing need that."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))
