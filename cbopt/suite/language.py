"""A small transformer that predicts the next character of real text."""

import dataclasses
import pydoc_data.topics
import unicodedata
from pathlib import Path

import jax
import numpy as np

from cbopt.suite.errors import InputError
from cbopt.suite.networks import Transformer
from cbopt.suite.problem import Supervised

VOCABULARY, CONTEXT = 32, 8
_PASSAGE = 256


def load(source: Path | None) -> np.ndarray:
    """A file's text, or Python's own help topics, as tokens. Rare characters share the last."""
    if source is None:
        text = " ".join(topic for _, topic in sorted(pydoc_data.topics.topics.items()))
    else:
        try:
            text = source.expanduser().read_text(encoding="utf-8-sig")
        except (UnicodeDecodeError, OSError) as error:
            raise InputError(f"{source}: expected a file of UTF-8 text ({error})") from error
    text = unicodedata.normalize("NFC", text.lower())
    codes = np.frombuffer(" ".join(text.split()).encode("utf-32-le"), np.uint32)
    if len(codes) < 2 * _PASSAGE:
        raise InputError(f"{source}: it has {len(codes)} characters; give {2 * _PASSAGE} or more")
    _, kinds, counts = np.unique(codes, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.minimum(ranks[kinds], VOCABULARY - 1).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class SteadyText(Supervised):
    """An example is a few characters from anywhere in the text. Nothing changes between tasks."""

    examples: int
    batch_size: int
    width: int

    def __post_init__(self) -> None:
        if self.width % 2:
            raise InputError(f"the width must be even, for two heads; got {self.width}")

    @property
    def network(self) -> Transformer:
        return Transformer(VOCABULARY, CONTEXT, self.width)

    def task(
        self, data: jax.Array, key: jax.Array, index: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        key = jax.random.fold_in(key, index)
        starts = jax.random.randint(key, (self.examples, 1), 0, len(data) - CONTEXT)
        windows = data[starts + np.arange(CONTEXT + 1)]
        return windows[:, :-1], windows[:, 1:]


class PermutedVocabulary(SteadyText):
    """Each task is a new passage under a new permutation of the tokens (Farias and Jozefiak)."""

    def task(
        self, data: jax.Array, key: jax.Array, index: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        start_key, token_key, order_key = jax.random.split(jax.random.fold_in(key, index), 3)
        start = jax.random.randint(start_key, (), 0, len(data) - _PASSAGE)
        passage = jax.lax.dynamic_slice(data, (start,), (_PASSAGE,))
        return super().task(
            jax.random.permutation(token_key, VOCABULARY)[passage], order_key, index
        )
