"""Selective weight reinitialisation: redraw single weights, not whole units."""

import dataclasses
from collections.abc import Collection
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import DECAY, FRACTION, check, check_choice, check_count, real
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change, Moments
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.reset import fresh, noise
from cbopt.plasticity.step import Step


class SelectiveReinitState(NamedTuple):
    """The state of `selective_reinit`.

    Attributes:
        phase: steps since the last round.
        seed: the random stream, as two uint32 words.
        fresh: by path, each tensor's initial mean and deviation.
        inner_state: the inner optimizer's state.
    """

    phase: jax.Array
    seed: jax.Array
    fresh: dict[str, fresh.Spread]
    inner_state: optax.OptState


def selective_reinit(
    inner: optax.GradientTransformation,
    *,
    key: jax.Array,
    threshold: ArrayLike | None = None,
    fraction: ArrayLike | None = None,
    every: int = 2048,
    utility: Literal["gradient", "magnitude"] = "gradient",
    moments: Moments = "typical",
    mask: Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After every `every`-th step of `inner`, redraws the least useful weights of each tensor.

    Fresh values are uniform, with the tensor's mean and variance at `init`. Give either
    `threshold` or `fraction`.

    Args:
        inner: any optax optimizer.
        key: the random key.
        threshold: redraws the weights whose utility is at most this share of the tensor's mean.
        fraction: redraws this share of the weights, the least useful first. The count is rounded
            at random. It sorts each tensor, which gathers a sharded one.
        every: steps between rounds.
        utility: `"gradient"` is |weight × gradient|, and `"magnitude"` is |weight|.
        moments: as in `continual_backprop`; typical is the mean over the tensor's other weights.
            The authors' code is `"keep"`.
        mask: the parameters to act on, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> key = jax.random.key(0)
        >>> tx = cbopt.selective_reinit(optax.sgd(0.0), key=key, threshold=0.1, every=1)
        >>> state = tx.init(jnp.ones(3))
        >>> params, _ = cbopt.step(tx, jnp.full(3, 5.0), state, jnp.array([1.0, 0.0, 1.0]))
        >>> params.tolist()
        [5.0, 1.0, 5.0]

    Reference:
        Hernandez-Garcia et al., Reinitializing weights vs units for maintaining plasticity in
        neural networks, CoLLAs 2025.
    """
    noise.check_key(key)
    check_count(1, every=every)
    check_choice(("typical", "zero", "keep"), moments=moments)
    if (threshold is None) == (fraction is None):
        raise ValueError("Give exactly one of threshold, such as 1e-5, and fraction, such as 0.01.")
    if fraction is None:
        check(DECAY, threshold=threshold)
    else:
        check(FRACTION, fraction=fraction)
    check_choice(("gradient", "magnitude"), utility=utility)
    return wrap(inner, _SelectiveReinit(key, threshold, fraction, every, utility, moments, mask))


@dataclasses.dataclass(frozen=True)
class _SelectiveReinit(Method):
    key: jax.Array
    threshold: ArrayLike | None
    fraction: ArrayLike | None
    every: int
    utility: str
    moments: Moments
    mask: Mask | None

    name = "selective_reinit"
    state_type = SelectiveReinitState
    resets = "entries"

    def init(self, params: PyTree) -> SelectiveReinitState:
        weights = selected(self.mask, params).items()
        spreads = {fresh.state_key(path): fresh.measure(weight) for path, weight in weights}
        phase = jnp.zeros((), jnp.int32)
        return SelectiveReinitState(phase, noise.seed_from(self.key), spreads, None)

    def weights(self, step: Step, state: SelectiveReinitState) -> tuple[Step, SelectiveReinitState]:
        phase, due = step.tick(state.phase, self.every)
        paths = step.editable(self.mask)

        def redraw(step: Step, seed: jax.Array) -> tuple[Step, jax.Array]:
            next_seed, *seeds = noise.split(seed, 1 + len(paths))
            values = {}
            for path, path_seed in zip(paths, seeds, strict=True):
                rounding_seed, draw_seed = noise.split(path_seed, 2)
                weight, spread = step.weight(path), state.fresh[fresh.state_key(path)]
                chosen = self._least_useful(weight, step.grads[path], rounding_seed)
                values[path] = chosen, fresh.draw_like(spread, draw_seed, weight)
            return step.reset(values, self.moments), next_seed

        step, seed = step.when(due, redraw, state.seed)
        return step, state._replace(phase=phase, seed=seed)

    def _least_useful(self, weight: jax.Array, grad: jax.Array, seed: jax.Array) -> jax.Array:
        score = jnp.abs(weight.astype(jnp.float32))
        if self.utility == "gradient":
            score *= jnp.abs(grad.astype(jnp.float32))
        if self.fraction is None:
            # Beside a score that has overflowed, all the others would look useless.
            return score <= real(self.threshold) * score.mean(where=~jnp.isinf(score))
        chance = jax.random.uniform(noise.as_key(seed), dtype=jnp.float32)
        count = jnp.floor(real(self.fraction) * score.size + chance)
        rank = jnp.argsort(jnp.argsort(replicated(score).ravel())).reshape(score.shape)
        return (rank.astype(jnp.float32) < count) & jnp.isfinite(score).all()

    def _outlook(self, params: PyTree, frozen: frozenset[str]) -> tuple[Collection[str], Change]:
        return selected(self.mask, params).keys() - frozen, self.moments
