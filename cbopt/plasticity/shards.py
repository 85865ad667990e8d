"""Sharding. Per-unit arrays are replicated, and weights stay where they are."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree, leaves_by_path


def put(mask: Any, new: Any, old: jax.Array) -> jax.Array:
    """`new` where `mask` is set and `old` elsewhere, in the dtype and sharding of `old`."""
    mask, new = (jnp.broadcast_to(x, old.shape) for x in (mask, jnp.asarray(new, old.dtype)))
    if any(jax.typeof(old).sharding.spec):
        mask, new = jax.sharding.reshard((mask, new), jax.typeof(old).sharding)
    return jnp.where(mask, new, old)


class Window(NamedTuple):
    """A range of one axis of a tensor. Its start is traced."""

    axis: int
    start: jax.Array
    length: int

    def cut(self, x: Any) -> Any:
        """The part of an array that broadcasts against the tensor. A part stays as it is."""
        if jnp.ndim(x) == 0 or x.shape[self.axis] <= self.length:
            return x
        return jax.lax.dynamic_slice_in_dim(x, self.start, self.length, self.axis)


class Shard(NamedTuple):
    """The block of a tensor that this device holds under `shard_map`; elsewhere, all of it.

    Attributes:
        shape: the block's shape.
        split: for each axis, the mesh axes that it is split over.
        window: if given, `local` keeps only this range.
    """

    shape: tuple[int, ...]
    split: tuple[tuple[str, ...], ...]
    window: Window | None = None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(
            length * math.prod(map(jax.lax.axis_size, names))
            for length, names in zip(self.shape, self.split, strict=True)
        )

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        return sum(self.split, ())

    def offset(self, axis: int) -> jax.Array | int:
        names = self.split[axis]
        return jax.lax.axis_index(names) * self.shape[axis] if names else 0

    def local(self, x: jax.Array) -> jax.Array:
        """This device's part of an array that broadcasts against the whole tensor."""
        for axis, names in enumerate(self.split):
            if names and x.shape[axis] > 1:
                x = jax.lax.dynamic_slice_in_dim(x, self.offset(axis), self.shape[axis], axis)
        return x if self.window is None else self.window.cut(x)

    def sum(self, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """Sums over `axes` of the whole tensor, and keeps them with length 1."""
        names = sum((self.split[axis] for axis in axes), ())
        x = x.sum(axes, keepdims=True)
        return jax.lax.psum(x, names) if names else x

    def max(self, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """As `sum`, for the largest entry."""
        names = sum((self.split[axis] for axis in axes), ())
        x = jax.lax.stop_gradient(x).max(axes, keepdims=True)
        return jax.lax.pmax(x, names) if names else x

    def whole_sum(self, x: jax.Array, kept: tuple[int, ...]) -> jax.Array:
        """Sums over all axes but `kept`. Every device gets the whole result."""
        x = self.sum(x, tuple(axis for axis in range(x.ndim) if axis not in kept))
        for axis in kept:
            if names := self.split[axis]:
                x = jax.lax.all_gather(x, names, axis=axis, tiled=True, to="invarying")
        return replicated(x)


def find_shards(weights: Mapping[str, Any], param_specs: PyTree = None) -> dict[str, Shard]:
    """Each tensor's block, from a `PartitionSpec` for each parameter or from none at all."""
    specs = {} if param_specs is None else leaves_by_path(param_specs)
    shards = {}
    for path, weight in weights.items():
        if param_specs is not None and not isinstance(specs.get(path), PartitionSpec):
            raise ValueError(
                f"param_specs has no PartitionSpec at {path!r}. Give it the structure of the "
                "parameters, with a PartitionSpec at every leaf."
            )
        shape = getattr(weight, "shape", ())  # an Equinox model also holds functions
        entries = [*specs.get(path, ()), *[None] * len(shape)][: len(shape)]
        split = tuple((e,) if isinstance(e, str) else tuple(e or ()) for e in entries)
        shards[path] = Shard(shape, split)
    return shards
