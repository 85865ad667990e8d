"""The one loop of all comparisons. Each piece of a stream goes to every trainer in turn.

So a stream is read once, and all trainers get the same data even if it cannot be read again.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import orbax.checkpoint as ocp
from tqdm import tqdm

from cbopt.comparison import checkpoints
from cbopt.comparison.errors import InputError

_SECONDS_BETWEEN_SAVES, _SECONDS_BETWEEN_LINES = 5.0, 20.0
_WORK_PER_SAVE = 10  # so that a large model spends a tenth of its time on saves, at most


class Trainer(Protocol):
    """One method, for all seeds."""

    def start(self) -> Any:
        """A run: a tree of JAX arrays that holds all that training changes."""

    def advance(self, run: Any, data: Any, index: int) -> tuple[Any, np.ndarray]:
        """The run after a piece, and seeds × measures. The first is NaN after a divergence."""


class Piece(NamedTuple):
    """A stretch of a stream.

    Attributes:
        data: what the trainers get.
        size: how far it moves the progress bar.
        checksum: that of the stream so far, by which a resumed run knows that it is the same.
    """

    data: Any
    size: int = 1
    checksum: int = 0


class Progress(NamedTuple):
    """The words of the progress bar, and its length if that is known."""

    unit: str
    metric: str
    total: int | None


def run(
    trainers: Mapping[str, Trainer],
    pieces: Iterable[Piece] | Callable[[Sequence[np.ndarray]], Iterable[Piece]],
    progress: Progress | None = None,
    manager: ocp.CheckpointManager | None = None,
) -> dict[str, np.ndarray]:
    """Each trainer's measures, indexed by piece, seed and measure.

    If `pieces` is a function, it gets the measures of each piece that a saved run has had, so that
    it can cut a stream that has grown where that run cut it.
    """
    runs = [trainer.start() for trainer in trainers.values()]
    rows: list[np.ndarray] = []
    position, checksum, saved = 0, 0, manager.latest_step() or 0 if manager else 0
    if manager and saved:
        runs, curves, (checksum,) = checkpoints.restore(manager, saved, (runs, *np.ones((2, 1))))
        rows = list(curves)
    pieces = iter(pieces(tuple(rows)) if callable(pieces) else pieces)
    if saved:
        position = _skip(pieces, saved, checksum, manager)

    def save() -> float:
        began = time.monotonic()
        checkpoints.save(manager, len(rows), (runs, np.stack(rows), np.array([checksum])))
        now = time.monotonic()
        return now + max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * (now - began))

    next_save = 0.0
    with _Bar(progress, position) as bar:
        for piece in pieces:
            row = []
            for i, trainer in enumerate(trainers.values()):
                runs[i], measures = trainer.advance(runs[i], piece.data, len(rows))
                row.append(measures)
            rows.append(np.stack(row))
            checksum = piece.checksum
            if manager and time.monotonic() >= next_save:
                saved, next_save = len(rows), save()
            bar.show(piece.size, dict(zip(trainers, row, strict=True)))
    if manager and saved < len(rows):
        save()
    return dict(zip(trainers, np.stack(rows, 1), strict=True))


def _skip(pieces: Iterator[Piece], count: int, checksum: int, manager: Any) -> int:
    """Passes over the pieces that a saved run has had, and gives their size."""
    had = [(piece.size, piece.checksum) for _, piece in zip(range(count), pieces, strict=False)]
    if len(had) < count or had[-1][1] != checksum:
        raise InputError(
            f"{manager.directory}: its run had another stream or a longer one, or treated some "
            "batches in another way. To resume, give the same batches again from the first, in the "
            "same order; or checkpoint to a new folder"
        )
    return sum(size for size, _ in had)


class _Bar:
    """A terminal or a notebook gets a bar, and a log file a line now and then."""

    def __init__(self, progress: Progress | None, position: int) -> None:
        self._progress, self._position, self._line = progress, position, ""
        unit, _, total = progress or ("", "", None)
        self._of, self._last_line = f"/{total}" if total else "", time.monotonic()
        if progress and position:
            print(f"Resuming after {unit} {position}{self._of}.", file=sys.stderr)
        is_shown = bool(progress) and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar = tqdm(
            initial=position, total=total, unit=unit, leave=False, disable=not is_shown
        )

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._line:
            print(self._line, file=sys.stderr)

    def show(self, size: int, measures: Mapping[str, np.ndarray]) -> None:
        if not self._progress or not size:
            return
        self._position += size
        with np.errstate(invalid="ignore", over="ignore"):
            means = {name: x[:, 0].mean() for name, x in measures.items()}
        scores = ", ".join(
            f"{name} {f'{x:.4g}' if np.isfinite(x) else 'diverged'}" for name, x in means.items()
        )
        self._bar.set_postfix_str(scores, refresh=False)
        self._bar.update(size)
        unit, metric, _ = self._progress
        self._line = f"{unit} {self._position}{self._of}, {metric}: {scores}"
        if self._bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            print(self._line, file=sys.stderr)
            self._line, self._last_line = "", time.monotonic()
