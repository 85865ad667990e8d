"""A transformer on a cycle of languages, which is tested on one that it never trains on."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt
from cbopt._core.paths import PyTree
from cbopt.comparison.errors import InputError
from cbopt.suite.language import Windows, read
from cbopt.suite.networks import Transformer
from cbopt.suite.problem import Fit, Learner, Supervised

CONTEXT, _HEADS, _BLOCKS = 32, 4, 4
_PAGE = 10 * CONTEXT  # nine examples to train on, and one that is held out
_HELD_OUT = 120


class Languages(NamedTuple):
    """All the texts' bytes in one row. The last text is the shortest, and is never trained on."""

    tokens: Any
    first_page: Any
    pages: Any


def load(folder: Path) -> Languages:
    files = sorted(folder.expanduser().glob("*.txt"))
    if len(files) < 3:
        raise InputError(
            f"{folder}: expected a folder with a .txt file for each of three or more languages; "
            f"found {len(files)}"
        )
    texts = [read(file, 2 * _PAGE).encode() for file in files]
    texts.append(texts.pop(min(range(len(texts)), key=lambda index: len(texts[index]))))
    pages = np.array([len(text) // _PAGE for text in texts], np.int32)
    joined = b"".join(text[: _PAGE * count] for text, count in zip(texts, pages, strict=True))
    return Languages(np.frombuffer(joined + b" ", np.uint8), pages.cumsum() - pages, pages)


def _draw(data: Languages, key: jax.Array, language: jax.Array, is_held_out: bool) -> Windows:
    """An example from each of `language`."""
    page_key, place_key = jax.random.split(key)
    page = jax.random.randint(page_key, language.shape, 0, data.pages[language])
    place = jax.random.randint(place_key, language.shape, 0, 8 * CONTEXT)
    starts = _PAGE * (data.first_page[language] + page) + (9 * CONTEXT if is_held_out else place)
    windows = data.tokens[starts[:, None] + np.arange(CONTEXT + 1)[None]].astype(jnp.int32)
    return windows[:, :-1], windows[:, 1:]


@dataclasses.dataclass(frozen=True)
class LanguageCycle(Supervised):
    """A task is one language. An example is 32 bytes, each with the one after it.

    After a task, a copy of the learner reads a quarter as much of the unseen language, always the
    same examples. The metric is its loss on them, before each update.
    """

    examples: int
    batch_size: int
    width: int

    metric = "loss while learning an unseen language"
    higher_is_better = False

    def __post_init__(self) -> None:
        if self.width % _HEADS or self.steps % 4:
            raise InputError(
                f"the width and the steps in a task must be multiples of 4; got {self.width} and "
                f"{self.steps}"
            )

    @property
    def network(self) -> Transformer:
        return Transformer(256, CONTEXT, self.width, _BLOCKS, _HEADS, expansion=4)

    def clipped(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        return cbopt.chain(optax.clip_by_global_norm(1.0), inner)

    def loss_and_metric(self, output: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, _ = super().loss_and_metric(output, target)
        return loss, loss

    def task(self, data: Languages, key: jax.Array, index: jax.Array) -> Any:
        cycle, (task_key, unseen_key) = len(data.pages) - 1, jax.random.split(key)
        language = jnp.full(self.examples, index % cycle)
        own = _draw(data, jax.random.fold_in(task_key, index), language, False)
        unseen = _draw(data, unseen_key, jnp.full(self.examples // 4, cycle), False)
        return tuple(jnp.concatenate(parts) for parts in zip(own, unseen, strict=True))

    def held_out(self, data: Languages, key: jax.Array, index: jax.Array) -> Windows:
        """From the other languages so far. The first task has none, and takes its own."""
        cycle = len(data.pages) - 1
        back = 1 + jnp.arange(_HELD_OUT) % jnp.clip(index, 1, cycle - 1)
        return _draw(data, key, jnp.maximum(index - back, 0) % cycle, True)

    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        def quarter(learners: tuple[Learner, Learner], part: Any) -> Any:
            learned, loss, _ = Supervised.train(self, fit, learners[1], part)
            return (learners[1], learned), loss

        # The unseen language is a fifth quarter, whose learner is dropped. So `fit` compiles once.
        parts: PyTree = tuple(x.reshape(5, -1, CONTEXT) for x in task)
        (learner, _), losses = jax.lax.scan(quarter, (learner, learner), parts)
        return learner, losses[-1], parts[0][-1, :32]
