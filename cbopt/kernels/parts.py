"""An entrywise kernel on each CPU device's part of a leaf, wherever `jit` has put the parts.

Rounding noise follows an entry's place in the whole leaf, so the bits are those of one device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning

from cbopt._core.blocks import BLOCK, Blocks, scales_shape
from cbopt._core.leaves import Leaf, Stepped
from cbopt._core.rounding import axis_steps

Kernel = Callable[[list[jax.Array], Leaf], Stepped]


def may_be_in_parts(leaf: Leaf) -> bool:
    """Whether `jit` may spread this leaf's step over several CPU devices."""
    mesh = jax.sharding.get_abstract_mesh()
    has_several = jax.default_backend() == "cpu" and jax.device_count() > 1
    # Processes must all compile one program, and another might lack the kernels.
    has_several &= jax.process_count() == 1
    return has_several and not mesh.manual_axes and leaf.param.ndim > 0


def in_parts(kernel: Kernel, numbers: list[jax.Array], leaf: Leaf) -> Stepped:
    """`kernel(numbers, leaf)`, with no part of the leaf moved to another device."""
    mesh = jax.typeof(leaf.param).sharding.mesh
    if not mesh.explicit_axes:
        return _on_auto_axes(kernel, numbers, leaf)
    like = Stepped(leaf.param, leaf.slots)
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    step = functools.partial(_on_auto_axes, kernel)
    return jax.sharding.auto_axes(step, axes=mesh.explicit_axes, out_sharding=shardings)(
        numbers, leaf
    )


def _on_auto_axes(kernel: Kernel, numbers: list[jax.Array], leaf: Leaf) -> Stepped:
    """All tensors get the same axes, so that one sharding fits them all."""
    whole, has_codes = leaf, any(isinstance(slot, Blocks) for slot in leaf.slots.values())
    if has_codes:
        rows = scales_shape(leaf.param.shape)
        leaf = jax.tree.map(lambda x: x.reshape(*rows, -1) if x.ndim else x, leaf)
    shape = leaf.param.shape
    # XLA works out only the few entries that are read.
    leaf = leaf._replace(places=sum(axis_steps(shape), jnp.zeros(shape, jnp.uint32)))
    operands, structure = jax.tree.flatten((numbers, leaf))
    results, result_structure = jax.tree.flatten(Stepped(leaf.param, leaf.slots))

    def on_part(*operands: jax.Array) -> tuple[jax.Array, ...]:
        numbers, part = jax.tree.unflatten(structure, operands)
        starts, own = _run_starts(part.places, shape), part._replace(places=None)
        if has_codes:
            own = jax.tree.map(_without_blocks, own, whole)
        stepped = kernel(numbers, own._replace(places=starts))
        return tuple(jax.tree.leaves(_shaped_like(part, stepped)))

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        # The state decides, since it is the most to move. Scales keep a block in one piece.
        slots = jax.tree.leaves(jax.tree.unflatten(structure, operands)[1].slots)
        common = min(slots, key=lambda x: x.size).sharding
        own = tuple(common if x.ndim else x.sharding for x in operands)
        return mesh, on_part, (common,) * len(results), own

    def axes(x: jax.Array) -> str:
        names = [f"axis{i}" for i in range(x.ndim)]
        if has_codes and names:
            names[-1] = "block" if x.shape[-1] == BLOCK else "scale"
        return " ".join(names)

    spread = custom_partitioning(lambda *operands: on_part(*operands))
    spread.def_partition(
        partition,
        sharding_rule=" -> ".join(", ".join(map(axes, side)) for side in (operands, results)),
        need_replication_factors=("block", "scale") * has_codes,
    )
    return _shaped_like(whole, jax.tree.unflatten(result_structure, spread(*operands)))


def _shaped_like(leaf: Leaf, stepped: Stepped) -> Stepped:
    like = Stepped(leaf.param, leaf.slots)
    return jax.tree.map(lambda x, old: x.reshape(old.shape), stepped, like)


def _without_blocks(part: jax.Array, whole: jax.Array) -> jax.Array:
    """A part in the shape that its device holds. XLA copies what a kernel writes in any other."""
    if not part.ndim:
        return part
    leading, trailing = part.shape[:-2], whole.shape[part.ndim - 2 :]
    is_unsplit = math.prod(part.shape[-2:]) == math.prod(trailing)
    return part.reshape(*leading, *(trailing if is_unsplit else [-1]))


def _run_starts(places: jax.Array, whole: tuple[int, ...]) -> jax.Array:
    """From the place of each entry of a part. Its runs end with the last axis that is split."""
    split = [axis for axis, length in enumerate(places.shape) if length != whole[axis]]
    leading = max(split, default=0)
    return places[(...,) + (0,) * (places.ndim - leading)].ravel()
