"""What a candidate scored in a stretch, as the row of numbers that the runner keeps and saves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbopt.comparison.stretches import Stretch, Turn


class Record(NamedTuple):
    """Rows, taken apart. The first two fields have their axes, and the others one more for scores.

    Attributes:
        step: the number of steps by the end of the stretch.
        has_diverged: whether the run had by then.
        total: the sum of the finite online scores, each times its batch's size.
        size: the sum of those sizes.
        unscored: the number of the others.
        held_out: for each set, its scores, or NaN where they were not taken.
    """

    step: np.ndarray
    has_diverged: np.ndarray
    total: np.ndarray
    size: np.ndarray
    unscored: np.ndarray
    held_out: Sequence[np.ndarray]


def row(
    stretch: Stretch,
    turns: Sequence[Turn],
    online: np.ndarray,
    held_out: np.ndarray,
    has_diverged: bool,
) -> np.ndarray:
    """From batches × scores and sets × scores. Its first number is for the progress bar."""
    sizes = np.array([turn.scored.size for turn in turns if turn.scored], float)[:, None]
    counts = np.isfinite(online)
    total, size = (sizes * np.where(counts, online, 0)).sum(0), (sizes * counts).sum(0)
    if has_diverged:
        total = np.full_like(total, np.nan)
    first = [total[0] / (size[0] or 1), stretch.end, has_diverged]
    return np.concatenate([first, total, size, (~counts).sum(0), held_out.ravel()])


def steps(rows: np.ndarray) -> np.ndarray:
    return rows[..., 1].astype(int)


def read(rows: np.ndarray, scores: int) -> Record:
    total, size, unscored, *held_out = np.split(rows[..., 3:], (rows.shape[-1] - 3) // scores, -1)
    return Record(steps(rows), rows[..., 2] > 0, total, size, unscored, held_out)
