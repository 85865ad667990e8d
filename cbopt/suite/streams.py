"""Real streams, read once and in the order in which they happened: tables, and a text."""

import dataclasses
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cbopt
from cbopt._core.paths import PyTree
from cbopt.comparison.errors import InputError
from cbopt.suite.language import Windows, read
from cbopt.suite.networks import MLP, Transformer
from cbopt.suite.problem import Fit, Learner, Supervised

SCALINGS = ("start", "running", "none")
"""Of a table's inputs: by its first twentieth, by `cbopt.standardizer`, or as they are."""
_FURTHEST, _MOST_CLASSES = 10, 10_000  # in standard deviations
_CONTEXT, _BLOCKS, _HEADS, _LETTERS = 32, 2, 4, 128


class Rows(NamedTuple):
    """A table's inputs and targets, and how many batches late each label comes."""

    x: Any
    y: Any
    delay: Any


def load_table(file: Path, scaling: str, batch_size: int, delay: int) -> Rows:
    """Whole numbers in `y` are classes. Other targets are scaled by the first twentieth."""
    try:
        with np.load(file) as arrays:
            x, y = arrays["x"].astype(np.float32), arrays["y"]
    except (OSError, EOFError, KeyError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{file}: expected a .npz file with arrays x and y ({error})") from error
    if x.ndim != 2 or y.shape != x.shape[:1] or y.dtype.kind not in "biuf" or x.size < 20:
        raise InputError(f"{file}: x must be rows × columns, and y a number for each row")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise InputError(f"{file}: some values are missing or infinite; drop or fill those rows")
    if y.dtype.kind != "f" and not (y.min() >= 0 and 0 < y.max() < _MOST_CLASSES):
        raise InputError(
            f"{file}: whole numbers in y are classes, from 0 to {_MOST_CLASSES - 1}, and there "
            "must be two; save other targets as floats"
        )
    if scaling == "running":
        batches = x[: len(x) // batch_size * batch_size].reshape(-1, batch_size, x.shape[1])
        _, scaled = jax.lax.scan(lambda own, x: own.update(x)[::-1], cbopt.standardizer(x), batches)
        x = np.asarray(scaled).reshape(-1, x.shape[1])
    y = _scaled(y) if y.dtype.kind == "f" else y.astype(np.int32)
    return Rows(_scaled(x) if scaling == "start" else x, y, np.int32(delay))


def _scaled(values: np.ndarray) -> np.ndarray:
    """As someone could who has seen the stream's start. Columns of 0 and 1 stay as they are."""
    start = values[: max(1, len(values) // 20)]
    scaled = (values - start.mean(0)) / np.where(start.std(0) > 0, start.std(0), 1)
    is_flag = np.isin(values, (0, 1)).all(0)
    return np.where(is_flag, values, scaled.clip(-_FURTHEST, _FURTHEST)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Table(Supervised):
    """A task is the next stretch of rows. A batch is scored `delay` steps before it is learnt."""

    examples: int
    batch_size: int
    width: int
    columns: int
    classes: int | None

    metric = "online loss"
    higher_is_better = False

    @property
    def network(self) -> MLP:
        return MLP((self.columns, self.width, self.width, self.classes or 1))

    def task(self, data: Rows, key: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        starts = index * self.examples, index * self.examples + data.delay * self.batch_size
        return tuple(
            jax.lax.dynamic_slice_in_dim(x, start, self.examples)
            for start in starts
            for x in (data.x, data.y)
        )

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.classes:
            loss, _ = super().loss_and_metric(output, target)
        else:
            loss = jnp.mean((output[:, 0] - target) ** 2)
        return loss, loss

    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        def loss(params: PyTree, x: jax.Array, y: jax.Array, *newest: jax.Array) -> Any:
            output, hidden = self.network.apply(params, x)
            _, metric = self.loss_and_metric(self.network.apply(params, newest[0])[0], newest[1])
            return self.loss_and_metric(output, y)[0], (metric, hidden)

        batches = tuple(part.reshape(-1, self.batch_size, *part.shape[1:]) for part in task)
        return *fit(learner, loss, batches), task[0]


def load_text(file: Path) -> np.ndarray:
    """ASCII, with one token for all other characters."""
    text = read(file, 2 * _CONTEXT).encode("ascii", "replace")
    return np.frombuffer(text, np.uint8)


@dataclasses.dataclass(frozen=True)
class Speeches(Supervised):
    """A transformer reads passages of 32 characters, spread evenly over a text, in order."""

    examples: int
    batch_size: int
    width: int
    tasks: int

    metric = "online loss"
    higher_is_better = False

    def __post_init__(self) -> None:
        if self.width % _HEADS:
            raise InputError(f"the width must be a multiple of {_HEADS}; got {self.width}")

    @property
    def network(self) -> Transformer:
        return Transformer(_LETTERS, _CONTEXT, self.width, _BLOCKS, _HEADS, expansion=4)

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, _ = super().loss_and_metric(output, target)
        return loss, loss

    def task(self, data: jax.Array, key: jax.Array, index: jax.Array) -> Windows:
        share = (index + jnp.arange(self.examples) / self.examples) / self.tasks
        starts = (share * (len(data) - _CONTEXT - 1)).astype(int)
        windows = data[starts[:, None] + np.arange(_CONTEXT + 1)[None]].astype(jnp.int32)
        return windows[:, :-1], windows[:, 1:]
