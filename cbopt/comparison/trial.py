"""`Trial`: the user's model, loss and scores, which all candidates share and are traced once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt.comparison import seeds
from cbopt.comparison.models import Arrays, Model, call, called
from cbopt.comparison.programs import Program
from cbopt.comparison.stacks import Span
from cbopt.comparison.streams import Batch
from cbopt.comparison.trained import trained_paths
from cbopt.replay import reservoir
from cbopt.units.declare import Units
from cbopt.units.observing.observe import observe


@dataclasses.dataclass(eq=False)
class Trial:
    """The arguments of `compare` that all candidates share.

    Attributes:
        scores: the functions by name.
        held_out: for each seed, each set's batches.
        example: the first batch.
        replayed: the old examples that some candidate adds to it, as for `Reservoir.mix`. A loss
            that is always given them may rely on them.
    """

    init: Callable[[jax.Array], Any]
    loss: Callable[..., Any]
    predict: Callable[..., Any] | None
    scores: Mapping[str, Callable[..., Any]]
    extra: Callable[[PyTree], Mapping[str, Any]] | None
    units: Mapping[str, Units] | None
    seeds: tuple[int, ...]
    held_out: Sequence[Mapping[str, Sequence[Batch]]]
    example: Batch
    replayed: int | None

    def __post_init__(self) -> None:
        self.keys = list(zip(*seeds.keys(self.seeds), strict=True))
        network_key, _, data_key = self.keys[0]
        self._model = model = Model(self.init, network_key)
        batch = jax.tree.map(jnp.asarray, self.example.arrays)
        self._trained = trained_paths(
            model,
            lambda arrays: model.loss(self.loss, arrays, self._mixed(batch, data_key), data_key),
            lambda arrays: self._scores_of({}, arrays, batch, data_key),
        )
        self._arrays = Program(model.arrays)
        self.gradient, self.scores_of = jax.jit(self._gradient), jax.jit(self._scores_of)
        self.state_after = jax.jit(lambda *given: self.loss_of(*given)[1])
        self.batch_scores, self.is_finite = Program(self.scores_of), Program(seeds.is_finite)
        self.span_scores = Program(functools.partial(self.along, self.scores_of))

    def start(self, key: jax.Array) -> tuple[PyTree, Arrays]:
        """A new model's parameters and state."""
        return self._model.divided(self._arrays(key), self._trained)

    def loss_of(self, params: PyTree, state: Arrays, batch: PyTree, key: jax.Array) -> Any:
        """The loss, and the model's new state."""
        value, new = self._model.loss(self.loss, leaves_by_path(params) | state, batch, key)
        return value, {path: jnp.asarray(new.get(path, x), x.dtype) for path, x in state.items()}

    def prediction_shapes(self, batch: Batch) -> PyTree:
        return jax.eval_shape(self._predicted, self._model.shapes, batch.arrays, self.keys[0][2])

    def scored(self, predictions: PyTree, batch: PyTree, key: jax.Array) -> jax.Array:
        """Each score of these predictions."""
        return self._each_score(lambda: predictions, batch, key)

    def along(
        self, score: Callable[..., jax.Array], span: Span, key: jax.Array, *given: Any
    ) -> Any:
        """`score(*given, batch, key)` for each batch, and then padding."""

        def step(index: jax.Array, found: jax.Array) -> jax.Array:
            return found.at[index].set(score(*given, *span.at(index, key)))

        return jax.lax.fori_loop(0, span.bounds[2], step, self.no_scores(span))

    def no_scores(self, span: Span) -> jax.Array:
        return jnp.zeros((span.length, len(self.scores)), jnp.float32)

    def evaluate(self, score: Callable[[Batch, jax.Array], jax.Array], seed: int) -> np.ndarray:
        """Held-out sets × scores, in which each example counts the same."""
        found = []
        for batches in self.held_out[seed].values():
            scores = jax.device_get([score(batch, self.keys[seed][2]) for batch in batches])
            with np.errstate(invalid="ignore"):
                found.append(np.average(scores, 0, [float(batch.size) for batch in batches]))
        return np.reshape(found, (-1, len(self.scores)))

    def _mixed(self, batch: PyTree, key: jax.Array) -> PyTree:
        if self.replayed == 0:
            return batch
        return reservoir(batch, capacity=1, key=key).mix(batch, self.replayed)[0]

    def _predicted(self, arrays: Arrays, batch: PyTree, key: jax.Array) -> PyTree:
        assert self.predict
        return called(self.predict, "predict", self._model.scored(arrays), batch, key)

    def _scores_of(self, params: PyTree, state: Arrays, batch: PyTree, key: jax.Array) -> jax.Array:
        arrays = leaves_by_path(params) | state
        if self.predict:
            return self.scored(self._predicted(arrays, batch, key), batch, key)
        # Each gets a model of its own, since a score may change it.
        return self._each_score(lambda: self._model.scored(arrays), batch, key)

    def _each_score(self, subject: Callable[[], Any], batch: PyTree, key: jax.Array) -> jax.Array:
        found = (call(f, name, subject(), batch, key)[0] for name, f in self.scores.items())
        return jnp.stack([x.astype(jnp.float32) for x in found])

    def _gradient(self, params: PyTree, *given: Any) -> tuple[Arrays, dict[str, Any]]:
        """The model's new state, and the keywords that every transformation gets."""
        loss: Callable[..., Any] = self.loss_of
        if self.units is not None:
            loss = observe(loss, self.units, has_aux=True)
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, *given)
        keywords = {"value": value, "grad": grads}
        if self.units is not None:
            state, keywords["activations"] = state
        return state, keywords
