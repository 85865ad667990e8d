"""A small transformer that predicts the next character of real text."""

import dataclasses
import pydoc_data.topics
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from cbopt.comparison.errors import InputError
from cbopt.suite.networks import Transformer
from cbopt.suite.problem import Supervised

VOCABULARY, CONTEXT = 32, 8
_PASSAGE = 256
Windows = tuple[jax.Array, jax.Array]


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


def read(file: Path, least: int) -> str:
    """The text in lower case, with composed accents and single spaces."""
    try:
        text = _plain(file.expanduser().read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, OSError) as error:
        raise InputError(f"{file}: expected a file of UTF-8 text ({error})") from error
    if len(text) < least:
        raise InputError(f"{file}: it has {len(text)} characters; give {least} or more")
    return text


def load(source: Path | None) -> np.ndarray:
    """A file's text, or Python's own help topics, as tokens. Rare characters share the last."""
    if source is None:
        text = _plain(" ".join(topic for _, topic in sorted(pydoc_data.topics.topics.items())))
    else:
        text = read(source, 2 * _PASSAGE)
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    _, kinds, counts = np.unique(codes, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.minimum(ranks[kinds], VOCABULARY - 1).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Text(Supervised):
    """An example is a few characters, each with the one after it."""

    examples: int
    batch_size: int
    width: int

    def __post_init__(self) -> None:
        if self.width % 2:
            raise InputError(f"the width must be even, for two heads; got {self.width}")

    @property
    def network(self) -> Transformer:
        return Transformer(VOCABULARY, CONTEXT, self.width)


def _windows(text: jax.Array, starts: jax.Array) -> Windows:
    windows = text[starts[:, None] + np.arange(CONTEXT + 1)[None]]
    return windows[:, :-1], windows[:, 1:]


class SteadyText(Text):
    """Examples come from anywhere in the text. Every tenth stretch of it is held out."""

    def task(self, data: jax.Array, key: jax.Array, index: jax.Array) -> Windows:
        pages, stretches = jnp.divmod(self._order(data, key, index), 9)
        return _windows(data, (10 * (pages % _pages(data)) + stretches) * CONTEXT)

    def held_out(self, data: jax.Array, key: jax.Array, index: jax.Array) -> Windows:
        pages = jnp.linspace(0, self._pages_read(data, index), 2000, endpoint=False).astype(int)
        return _windows(data, (10 * pages + 9) * CONTEXT)

    def _order(self, data: jax.Array, key: jax.Array, index: jax.Array) -> jax.Array:
        key = jax.random.fold_in(key, index)
        return jax.random.randint(key, (self.examples,), 0, 9 * _pages(data))

    def _pages_read(self, data: jax.Array, index: jax.Array) -> jax.Array | int:
        return _pages(data)


def _pages(text: jax.Array) -> int:
    """A page is nine examples to train on, and one that is held out."""
    return (len(text) - 1) // (10 * CONTEXT)


class TextInOrder(SteadyText):
    """The text is read from start to end, unshuffled, so its subject keeps changing."""

    def _order(self, data: jax.Array, key: jax.Array, index: jax.Array) -> jax.Array:
        return index * self.examples + jnp.arange(self.examples)

    def _pages_read(self, data: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.minimum((index + 1) * self.examples // 9, _pages(data))


class PermutedVocabulary(Text):
    """Each task is a new passage under a new permutation of the tokens (Farias and Jozefiak)."""

    def task(self, data: jax.Array, key: jax.Array, index: jax.Array) -> Windows:
        start_key, token_key, order_key = jax.random.split(jax.random.fold_in(key, index), 3)
        start = jax.random.randint(start_key, (), 0, len(data) - _PASSAGE)
        passage = jax.lax.dynamic_slice(data, (start,), (_PASSAGE,))
        starts = jax.random.randint(order_key, (self.examples,), 0, _PASSAGE - CONTEXT)
        return _windows(jax.random.permutation(token_key, VOCABULARY)[passage], starts)
