"""Numbers by which a resumed comparison knows that its data and its programs are the same."""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence

import jax

from cbopt._core.paths import PyTree, leaf_paths
from cbopt.comparison.checkpoints import checksum
from cbopt.comparison.streams import Batch
from cbopt.comparison.training import Trainer
from cbopt.comparison.trial import Trial


class Fingerprints:
    """Of one call of `compare`.

    Attributes:
        settings: those that are known before the stream is read, by what an error calls them.
    """

    def __init__(self, trial: Trial, trainers: Mapping[str, Trainer]) -> None:
        held_out = [x for own in trial.held_out for batches in own.values() for x in batches]
        self.settings = {"the checksum of held_out": _of_batches(held_out, 0)}
        self._shapes: dict[Trainer, PyTree] = {}
        self._forms: set[Hashable] = {trial.example.form}
        for name, trainer in trainers.items():
            learner = trainer.learner(0)
            programs = trainer.programs(learner, [trial.example], _one_of_each_form(held_out))
            label = f"the checksum of the model, scores or transformation of {name!r}"
            self.settings[label] = _of_texts(programs, checksum(learner))
            self._shapes[trainer] = jax.tree.map(_shape, learner)

    def after(self, batches: Sequence[Batch], start: int) -> int:
        """That of the stream after these batches. A new form may take another branch of a loss."""
        if new := [x for x in _one_of_each_form(batches) if x.size and x.form not in self._forms]:
            self._forms.update(batch.form for batch in new)
            for trainer, learner in self._shapes.items():
                start = _of_texts(trainer.programs(learner, new, []), start)
        return _of_batches(batches, start)


def _of_batches(batches: Iterable[Batch], start: int) -> int:
    """The same numbers under other names, or cut up in another way, are other batches."""
    for batch in batches:
        names = leaf_paths(batch.arrays), batch.form[1:], batch.step, float(batch.size)
        start = checksum(batch.arrays, _of_texts([repr(names)], start))
    return start


def _of_texts(texts: Iterable[str], start: int) -> int:
    return zlib.crc32(" ".join(texts).encode(), start)


def _one_of_each_form(batches: Iterable[Batch]) -> list[Batch]:
    return list({batch.form: batch for batch in batches}.values())


def _shape(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None)
