"""Selective weight reinitialisation: redraw single weights, not whole units."""

import dataclasses
from collections.abc import Collection
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import trees
from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import (
    DECAY,
    FRACTION,
    check,
    check_choice,
    check_count,
    check_flag,
    real,
)
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change, Moments
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.replacement.typical import ceiling
from cbopt.plasticity.reset import fresh, idle, noise
from cbopt.plasticity.step import Step, Tensors


class SelectiveReinitState(NamedTuple):
    """The state of `selective_reinit`.

    Attributes:
        phase: steps since the last round.
        seed: the random stream, as two uint32 words.
        fresh: by path, each tensor's initial mean and deviation.
        inner_state: the inner optimizer's state.
        peaks: each weight's largest |gradient| since the last round, as a share of its tensor's
            mean in that step. It is `None` where the utility does not read it.
    """

    phase: jax.Array
    seed: jax.Array
    fresh: dict[str, fresh.Spread]
    inner_state: optax.OptState
    peaks: PyTree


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
    robust: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """After every `every`-th step of `inner`, redraws the least useful weights of each tensor.

    Fresh values are uniform, with the tensor's mean and variance at `init`, or with variance
    1 / fan-in for a layer that was far larger, as a trained one is. Give either `threshold` or
    `fraction`.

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
        robust: whether a weight is judged by its largest gradient since the last round, which
            takes two bytes a weight, and the mean leaves out odd values. A weight that got no
            gradient is then redrawn only if it is a dead unit's, so that embeddings and idle heads
            are kept. False is the authors' rule, on one batch.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> key = jax.random.key(0)
        >>> tx = cbopt.selective_reinit(optax.sgd(0.0), key=key, threshold=0.1, every=1)
        >>> state = tx.init(jnp.ones(3))
        >>> params, _ = cbopt.step(tx, jnp.full(3, 5.0), state, jnp.array([1.0, 0.01, 1.0]))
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
    check_flag(robust=robust)
    method = _SelectiveReinit(key, threshold, fraction, every, utility, moments, mask, robust)
    return wrap(inner, method)


@dataclasses.dataclass(frozen=True)
class _SelectiveReinit(Method):
    key: jax.Array
    threshold: ArrayLike | None
    fraction: ArrayLike | None
    every: int
    utility: str
    moments: Moments
    mask: Mask | None
    robust: bool

    name = "selective_reinit"
    state_type = SelectiveReinitState
    resets = "entries"

    def init(self, params: PyTree) -> SelectiveReinitState:
        weights = selected(self.mask, params).items()
        spreads = {fresh.state_key(path): fresh.measure(weight) for path, weight in weights}
        if self.robust:
            spreads = fresh.layer_spreads(params, dict(weights))
        phase = jnp.zeros((), jnp.int32)
        zeros = {path: jnp.zeros_like(weight, jnp.bfloat16) for path, weight in weights}
        peaks = trees.mirror(params, zeros) if self._keeps_peaks else None
        return SelectiveReinitState(phase, noise.seed_for(self.key, params), spreads, None, peaks)

    def propose(self, step: Step, state: SelectiveReinitState) -> tuple[Edit, SelectiveReinitState]:
        if (state.peaks is not None) != self._keeps_peaks:
            raise ValueError(
                "This state was made with another utility or robust. Carry it over with "
                "cbopt.adopt_state(tx, params, state)."
            )
        phase, due = step.tick(state.phase, self.every)
        paths, stored = step.editable(self.mask), leaves_by_path(state.peaks)
        peaks = {p: _raised(stored[p], step.grads[p]) for p in paths if self._keeps_peaks}

        def seeds(use: int) -> dict[str, jax.Array]:
            """Each tensor has one for rounding a count, and one for its draws."""
            rows = zip(paths, noise.split(state.seed, 1 + len(paths))[1:], strict=True)
            return {path: noise.split(seed, 2)[use] for path, seed in rows}

        def least_useful(weights: Tensors) -> Tensors:
            dead, masks = idle.of_dead_units({path: x > 0 for path, x in peaks.items()}), {}
            for path, seed in seeds(0).items():
                score = jnp.abs(weights[path].astype(jnp.float32))
                if self.utility == "gradient":
                    score *= jnp.abs(peaks.get(path, step.grads[path]).astype(jnp.float32))
                rated = (peaks[path] > 0) | dead[path] if peaks else jnp.ones_like(score, bool)
                masks[path] = self._least_useful(score, rated, seed)
            return masks

        def drawn(weights: Tensors) -> Tensors:
            return {
                path: fresh.draw_like(state.fresh[fresh.state_key(path)], seed, weights[path])
                for path, seed in seeds(1).items()
            }

        def next_round(state: SelectiveReinitState) -> SelectiveReinitState:
            zeros = replace_leaves(state.peaks, optax.tree.zeros_like(peaks))
            return noise.reseeded(state)._replace(peaks=zeros)

        edit = Edit(drawn, when=due, afresh=least_useful, moments=self.moments, then=next_round)
        return edit, state._replace(phase=phase, peaks=replace_leaves(state.peaks, peaks))

    @property
    def _keeps_peaks(self) -> bool:
        return self.robust and self.utility == "gradient"

    def _least_useful(self, score: jax.Array, rated: jax.Array, seed: jax.Array) -> jax.Array:
        if self.fraction is None:
            # Beside a score that is odd or has overflowed, all the others would look useless.
            usual = rated & ~jnp.isinf(score)
            if self.robust:
                usual &= ~(score > _ceiling(jnp.where(usual, score, 0)))
            return rated & (score <= real(self.threshold) * score.mean(where=usual))
        chance = jax.random.uniform(noise.as_key(seed), dtype=jnp.float32)
        count = jnp.floor(real(self.fraction) * rated.sum(dtype=jnp.float32) + chance)
        order = jnp.argsort(replicated(jnp.where(rated, score, jnp.inf)).ravel())
        rank = jnp.argsort(order).reshape(score.shape)
        return rated & (rank.astype(jnp.float32) < count) & jnp.isfinite(score).all()

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return selected(self.mask, params).keys(), self.moments


def _raised(peak: jax.Array, grad: jax.Array) -> jax.Array:
    """As shares of the mean, so that neither a wild batch nor the loss's scale counts."""
    size = jnp.abs(jax.lax.stop_gradient(grad).astype(jnp.float32))
    share = size / size.mean()
    return jnp.maximum(peak, jnp.where(jnp.isfinite(share), share, 0).astype(peak.dtype))


def _ceiling(score: jax.Array) -> jax.Array:
    """From the largest score of each row and of each column, which gathers no tensor."""
    bound, axes = jnp.float32(jnp.inf), set(range(score.ndim))
    for axis in axes:
        own = ceiling(replicated(score.max(tuple(axes - {axis}))))[0]
        bound = jnp.where(own > 0, jnp.minimum(bound, own), bound)
    return bound
