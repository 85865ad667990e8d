"""The state of the methods that replace units."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from cbopt.plasticity.receipts import Receipt
from cbopt.plasticity.replacement.layout import Layout
from cbopt.plasticity.replacement.records import GroupState
from cbopt.plasticity.reset.fresh import PackedSpread


class ReplacementState(NamedTuple):
    """The state of `continual_backprop`, `redo`, `snr`, and `plastic` with units.

    Counters stop at the limit of int32.

    Attributes:
        count: steps so far.
        sample_phase: steps since statistics were last read.
        replace_phase: steps since the last round of replacements.
        seed: the random stream, as two uint32 words.
        layout: the format, a fingerprint, and where each group and tensor lies in what follows.
        stacks: the records of all groups of one shape, with a row for each group.
        spreads: a row of the tensors' initial means, and one of their deviations; or `None`.
        fresh: by path, each tensor's copy in the fresh model, if one was given.
        receipt: unused; checkpoints hold it.
        inner_state: the inner optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]
    sample_phase: jax.Array
    replace_phase: jax.Array
    seed: jax.Array
    layout: dict[str, Any]
    stacks: dict[str, GroupState]
    spreads: jax.Array | None
    fresh: dict[str, jax.Array]
    receipt: Receipt | None
    inner_state: optax.OptState

    @property
    def groups(self) -> dict[str, GroupState]:
        """Each group's record, by name."""
        return self.read_layout().unpack(self.stacks, np.ndim(jax.tree.leaves(self.count)[0]))

    def read_layout(self) -> Layout:
        if (layout := Layout.find(self.layout)) is None:
            raise ValueError(
                "This state has lost its layout. Restore it into tx.init(params) as the target, or "
                "open it with cbopt.adopt_state(tx, params, state)."
            )
        return layout

    def sources(self) -> dict[str, Any]:
        """By state key, what each tensor's fresh weights are drawn from."""
        layout = self.read_layout()
        return self.fresh | {
            key: PackedSpread(self.spreads, np.uint32(offset), layout.spreads[key])
            for key, offset in layout.offsets.items()
        }
