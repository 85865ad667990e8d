"""Takes packed states apart by name, as releases up to 0.2 kept them, and packs them again.

All the rest of adoption then sees one array for each group, whatever the format or the layout.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree
from cbopt.adoption import arrays
from cbopt.adoption.parts import as_array, children, is_array
from cbopt.adoption.releases import UnitResetState
from cbopt.plasticity.receipts import Receipt
from cbopt.plasticity.replacement.layout import Layout
from cbopt.plasticity.replacement.records import GroupState
from cbopt.plasticity.replacement.reporting import states_in
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.reset import fresh

_CLOCKS = ("count", "sample_phase", "replace_phase", "seed")
# Format 1 had no field for it, so it travels among the sources, under a key that no path has.
_RECEIPT = "%receipt"


def unpacked(tree: PyTree, like: PyTree = None) -> PyTree:
    """`tree` with each packed state, live or not, taken apart. It may have `like`'s layouts."""

    def opened(node: Any) -> Any:
        if not _is_packed(node):
            return node
        fields = children(node)
        state = _unpacked(fields, _layout(children(fields["layout"]), like))
        return state._replace(inner_state=unpacked(fields.get("inner_state"), like))

    return jax.tree.map(opened, tree, is_leaf=_is_packed)


def packed(tree: PyTree, like: PyTree) -> PyTree:
    """The inverse of `unpacked(like)`, for a tree of that structure."""

    def closed(new: Any, node: Any) -> Any:
        if not isinstance(new, ReplacementState):
            return node
        layout, sources = new.read_layout(), dict(node.fresh)
        table = fresh.packed(sources.pop(key) for key in layout.spreads)
        receipt = sources.pop(_RECEIPT, None)
        joined = layout.pack(node.groups), table
        stacks, spreads = jax.tree.map(arrays.placed, joined, (new.stacks, new.spreads))
        inner = packed(node.inner_state, new.inner_state)
        clocks = {name: getattr(node, name) for name in _CLOCKS}
        return new._replace(
            **clocks,
            stacks=stacks,
            spreads=spreads,
            fresh=sources,
            receipt=receipt,
            inner_state=inner,
        )

    return jax.tree.map(closed, like, tree, is_leaf=lambda x: isinstance(x, ReplacementState))


def _is_packed(node: Any) -> bool:
    has_fields = isinstance(node, Mapping) and {"layout", *_CLOCKS} <= set(node)
    return has_fields or isinstance(node, ReplacementState)


def _unpacked(fields: Mapping[str, Any], layout: Layout) -> UnitResetState:
    own = {name: _plain(x) for name, x in fields.items() if name not in ("layout", "inner_state")}
    stacks = {
        key: GroupState(**{"budget": None, "signals": {}} | record)
        for key, record in (own.get("stacks") or {}).items()
    }
    expected = {key: (len(x), *layout.groups[x[0]]) for key, x in layout.stacks.items()}
    if (found := {key: x.age.shape for key, x in stacks.items()}) != expected:
        raise ValueError(
            f"saved has records of the shapes {found}, but its layout says {expected}. Adopt a "
            "stack of runs under jax.vmap, and a list of leaves first with the units and shapes "
            "that it was saved with."
        )
    sources = dict(own.get("fresh") or {})
    for key, start in layout.offsets.items():
        both = own["spreads"][:, start : start + math.prod(layout.spreads[key])]
        sources[key] = fresh.Spread(*both.reshape(2, *layout.spreads[key]))
    if own.get("receipt"):
        sources[_RECEIPT] = Receipt(**own["receipt"])
    clocks: list[Any] = [own[name] for name in _CLOCKS]
    return UnitResetState(*clocks, layout.unpack(stacks), sources, None)  # type: ignore[call-arg]


def _plain(node: Any) -> Any:
    """Dicts of arrays, whatever the checkpoint has made of records and boxes."""
    if not (leaves := jax.tree.leaves(node)):
        return None
    if is_array(node):
        return as_array(leaves[0])
    return {name: _plain(child) for name, child in children(node).items() if child is not None}


def _layout(stored: Mapping[str, Any], like: PyTree) -> Layout:
    """From its key if the checkpoint has kept that, and otherwise from its bytes."""
    if layout := Layout.find(stored):
        return layout
    (data,) = jax.tree.leaves(stored)
    if not isinstance(data, jax.core.Tracer):
        if layout := Layout.find([np.asarray(data, jnp.uint8).tobytes().decode(errors="replace")]):
            return layout
        raise ValueError("The layout in saved is damaged, so its groups cannot be told apart.")
    for _, node, _ in states_in(like, ReplacementState):
        if stored.keys() <= node.layout.keys():
            return node.read_layout()
    raise ValueError("saved has another layout than tx, which can be read only outside jax.jit.")
