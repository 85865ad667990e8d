"""Scores a predictor that does not learn, such as the last label, beside the models."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree
from cbopt.comparison import records, stacks
from cbopt.comparison.programs import Program
from cbopt.comparison.runner import Piece
from cbopt.comparison.streams import Batch, as_arrays
from cbopt.comparison.stretches import Stretch, Turn
from cbopt.comparison.trial import Trial

Predictor = Callable[[PyTree, PyTree], PyTree]


class FixedPredictors:
    """They run in Python as the stream is read, so they need no checkpoint, and may change."""

    def __init__(self, trial: Trial, predictors: Mapping[str, Predictor]) -> None:
        self._trial, self._predictors = trial, predictors
        self._rows: dict[str, list[np.ndarray]] = {name: [] for name in predictors}
        self._blank = jax.tree.map(_zeros_like, trial.example.arrays)
        self._last: dict[int, PyTree] = {}
        self._shapes: dict[Any, PyTree] = {}
        self._batch_scores = Program(trial.scored)
        self._span_scores = Program(
            functools.partial(trial.along, lambda pair, key: trial.scored(pair[0], pair[1], key))
        )

    @property
    def curves(self) -> dict[str, np.ndarray]:
        """As the runner gives them for the models."""
        return {name: np.stack(rows) for name, rows in self._rows.items()}

    def scoring(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """The same pieces, scored on their way."""
        for piece in pieces:
            if self._predictors:
                self._advance(piece.data)
            yield piece

    def _advance(self, data: Stretch) -> None:
        asked = [list(self._asked(stream, turns)) for stream, turns in enumerate(data.turns)]
        for name, rows in self._rows.items():
            pairs = ([(self._paired(name, *x), None) for x in own] for own in asked)
            segments = [stacks.segments(own, data.schedule.every) for own in pairs]
            seeds = range(len(self._trial.seeds))
            rows.append(np.stack([self._row(name, data, segments, seed) for seed in seeds]))

    def _asked(self, stream: int, turns: Sequence[Turn]) -> Iterator[tuple[PyTree, Batch]]:
        """Each batch to score, after the latest one whose labels had arrived by then."""
        self._last.setdefault(stream, self._blank)
        for scored, learnt in turns:
            if scored:
                yield self._last[stream], scored
            if learnt:
                self._last[stream] = learnt.arrays

    def _row(
        self, name: str, data: Stretch, segments: Sequence[Sequence[stacks.Segment]], seed: int
    ) -> np.ndarray:
        trial, stream = self._trial, seed % len(data.turns)
        online = [np.empty((0, len(trial.scores)))]
        for segment in segments[stream]:
            assert segment.scored
            found = self._span_scores(segment.span(segment.scored), trial.keys[seed][2])
            online.append(np.asarray(found)[: segment.count])

        def score(batch: Batch, key: jax.Array) -> jax.Array:
            return self._batch_scores(*self._paired(name, self._last[stream], batch).arrays, key)

        held_out = np.full((len(trial.held_out[seed]), len(trial.scores)), np.nan)
        held_out = trial.evaluate(score, seed) if data.evaluates else held_out
        return records.row(data, data.turns[stream], np.vstack(online), held_out, False)

    def _paired(self, name: str, last: PyTree, batch: Batch) -> Batch:
        """The predictions, in the shape of the model's, together with the batch."""
        if batch.form not in self._shapes:
            self._shapes[batch.form] = self._trial.prediction_shapes(batch)
        wanted, label = self._shapes[batch.form], f"The result of fixed[{name!r}]"
        given = as_arrays(self._predictors[name](last, batch.arrays), label)
        pairs = zip(*map(jax.tree.leaves, (given, wanted)), strict=False)
        is_alike = jax.tree.structure(given) == jax.tree.structure(wanted)  # type: ignore[operator]
        if not is_alike or any(x.shape not in ((), y.shape[1:], y.shape) for x, y in pairs):
            raise ValueError(
                f"{label} has the shape {jax.tree.map(np.shape, given)}, and that of predict "
                f"{jax.tree.map(np.shape, wanted)}. Give that shape, or one row, or one number."
            )
        predictions = jax.tree.map(lambda x, y: np.broadcast_to(x, y.shape), given, wanted)
        return Batch((predictions, batch.arrays), batch.step, batch.size)


def _zeros_like(x: Any) -> Any:
    return jnp.zeros_like(x) if isinstance(x, jax.Array) else np.zeros_like(x)
