"""Forgetting, backward transfer and the worst case, from scores on held-out sets over time."""

from collections.abc import Mapping

import numpy as np


def keeping(
    steps: np.ndarray,
    curves: Mapping[str, np.ndarray],
    ends: Mapping[str, int],
    higher_is_better: bool | None,
) -> dict[str, np.ndarray]:
    """Each measure by seed. `curves` are seeds × steps. Without a direction there is only one.

    A set is old if its data ended before the last step. If `ends` is empty, all are old, and each
    counts as ended where it scored best.
    """
    found = {"held_out": np.mean([curve[:, -1] for curve in curves.values()], 0)}
    if higher_is_better is None:
        return found
    sign = 1 if higher_is_better else -1
    forgetting, transfer, worst = [], [], []
    for name, curve in curves.items():
        merit = sign * curve
        if ends and ends.get(name, steps[-1]) >= steps[-1]:
            worst.append(merit[:, -1])
            continue
        end = np.full(len(merit), np.searchsorted(steps, ends[name])) if ends else merit.argmax(1)
        forgetting.append(merit.max(1) - merit[:, -1])
        transfer.append(merit[:, -1] - merit[np.arange(len(merit)), end])
        worst.append(np.where(np.arange(len(steps)) >= end[:, None], merit, np.inf).min(1))
    if forgetting:
        found |= {"forgetting": np.mean(forgetting, 0), "backward_transfer": np.mean(transfer, 0)}
    return found | {"worst_case": sign * np.mean(worst, 0)}
