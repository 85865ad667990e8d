"""Carries the records of groups of units over to a method that rates or redraws them otherwise."""

from collections.abc import Mapping

import numpy as np

from cbopt.adoption.parts import Field
from cbopt.adoption.releases import PENDING
from cbopt.plasticity.replacement.utilities import AVERAGED_SIGNALS


def fitted(saved: Field, new: Field) -> Field:
    """The saved `groups`, without the readings that the new utility cannot go on from."""
    kept = {path: x for path, x in saved.items() if path.rpartition("/")[2] not in PENDING}
    for group in (path.removesuffix("/age") for path in new if path.endswith("/age")):
        prefix = f"{group}/signals/"
        old, wanted = (
            {p.removeprefix(prefix) for p in x if p.startswith(prefix)} for x in (saved, new)
        )
        missing = wanted - old
        if "deviation" in missing and "magnitude" in old:
            # About a mean that starts at zero, the magnitude is the deviation's first estimate.
            kept[f"{prefix}deviation"] = saved[f"{prefix}magnitude"]
            missing -= {"deviation", "mean"}
        # All averages share one weight, so none can start again without the others.
        if old - wanted - PENDING or missing & {*AVERAGED_SIGNALS, "utility"}:
            kept = {
                p: x
                for p, x in kept.items()
                if not p.startswith(prefix) and p != f"{group}/utility"
            }
        if f"{group}/budget" not in new:
            kept.pop(f"{group}/budget", None)
    return kept


def in_place(saved: Field, new: Field, rows: Mapping[str, Mapping[int, np.ndarray]]) -> Field:
    """Without the records of the units that may have changed places along with these rows.

    A state does not say which tensors a group is in, so each group of a fitting size counts.
    """
    lengths = {len(indices) for axes in rows.values() for indices in axes.values()}
    groups = tuple(
        path.removesuffix("age")
        for path, ages in new.items()
        if path.endswith("/age") and any(length % ages.array.shape[-1] == 0 for length in lengths)
    )
    return {p: x for p, x in saved.items() if not (p.startswith(groups) and x.array.ndim)}
