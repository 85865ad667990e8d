"""The states that have to follow a method's changes: the optimizer's, and the other methods'."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core import blocks
from cbopt._core.blocks import Blocks
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path
from cbopt.plasticity.moments.probing import Probe
from cbopt.plasticity.moments.slots import Change, Slot, find_slots, scales_of
from cbopt.plasticity.shards import put


@dataclasses.dataclass(frozen=True)
class Follower:
    """The owner of a state.

    Attributes:
        tx: makes and advances that state.
        is_method: whether it is a method's.
        follow: that method's `Method.follow`, if it has its own.
    """

    tx: optax.GradientTransformation
    is_method: bool = False
    follow: Callable[..., Any] | None = None
    _probes: dict[Any, Probe] = dataclasses.field(default_factory=dict)

    def slots(
        self, state: PyTree, params: PyTree, changed: Collection[str], change: Change
    ) -> list[Slot]:
        shapes = {path: getattr(x, "shape", ()) for path, x in leaves_by_path(params).items()}

        def probe() -> Probe:
            return self._probes.setdefault(tuple(shapes.items()), Probe(self.tx, params))

        return find_slots(state, shapes, changed, change, probe)

    def restart(self, state: PyTree, params: PyTree, masks: Mapping[int, Any]) -> PyTree:
        """`state` with what `init` gives, where the mask for that leaf's index is set."""
        if not masks:
            return state
        # An Equinox model also holds functions, which init has never seen.
        arrays = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params)
        initial, paths = leaves_by_path(self.tx.init(arrays)), leaf_paths(state)
        leaves, treedef = jax.tree.flatten(state)
        scales = scales_of(state)
        for index, mask in masks.items():
            start, other = initial[paths[index]], scales.get(index)
            if other is not None and other not in masks:
                old = blocks.decode(Blocks(leaves[index], leaves[other]))
                new = put(mask, blocks.decode(Blocks(start, initial[paths[other]])), old)
                leaves[index], leaves[other] = blocks.encode(new, start.dtype)
            elif not jnp.issubdtype(jnp.result_type(leaves[index]), jax.dtypes.prng_key):
                leaves[index] = put(mask, start, jnp.asarray(leaves[index]))
        return jax.tree.unflatten(treedef, leaves)
