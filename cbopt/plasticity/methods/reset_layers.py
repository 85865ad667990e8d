"""Scheduled resets of whole layers, in full or in part."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import patterns, trees
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.storage import scaled, widen
from cbopt._core.validation import (
    FRACTION,
    NONNEGATIVE,
    check,
    check_choice,
    check_count,
    is_traced,
    real,
)
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change, Moments
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.reset import fresh as fresh_weights
from cbopt.plasticity.reset import noise
from cbopt.plasticity.step import Step, Tensors


class ResetLayersState(NamedTuple):
    """The state of `reset_layers`.

    Attributes:
        count: steps so far.
        phase: steps since the last periodic reset.
        has_reset: 1 if the latest step was a reset, and otherwise 0.
        seed: the random stream, as two uint32 words.
        fresh: by path, a tensor's initial mean and deviation, or its copy in the fresh model.
        inner_state: the inner optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]
    phase: jax.Array
    has_reset: jax.Array
    seed: jax.Array
    fresh: dict[str, Any]
    inner_state: optax.OptState


def reset_layers(
    inner: optax.GradientTransformation,
    layers: patterns.Pattern | Sequence[patterns.Pattern] = "*",
    *,
    key: jax.Array,
    every: int | None = None,
    at: Sequence[int] = (),
    keep: ArrayLike = 0.0,
    fresh_scale: ArrayLike | None = None,
    fresh: PyTree | Callable[[jax.Array], PyTree] | None = None,
    moments: Moments = "typical",
) -> optax.GradientTransformationExtraArgs:
    """On a schedule, sets θ ← keep·θ + fresh_scale·θ_fresh in the chosen layers.

    Nikishin et al. reset the last layers, or all, in full. BBF also keeps half of its encoder:
    nest two of these. Ash and Adams' shrink and perturb is `keep=0.4, fresh_scale=0.1`.

    Args:
        inner: any optax optimizer.
        layers: patterns for the tensors' paths, as in `by_path`.
        key: the random key for fresh weights.
        every: steps between resets.
        at: steps after which to reset, counted from 1, instead of or besides `every`.
        keep: the share of the old weights that stays. It may be traced.
        fresh_scale: the weight of the fresh ones. The default is 1 − keep. It may be traced.
        fresh: a function from a key to new parameters, such as the model's `init`, or a tree to
            copy. By default they are uniform, with each tensor's mean and variance at `init`,
            or with variance 1 / fan-in for a layer that was far larger, as a trained one is.
        moments: for those layers, `"typical"` clears first moments and keeps second ones, so that
            steps keep their size; `"zero"` clears both; `"keep"` neither. `"restart"` starts the
            whole optimizer anew, with its step count and schedules, as the papers do.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> tx = cbopt.reset_layers(optax.sgd(1.0), "head", key=jax.random.key(0), every=1)
        >>> params = {"body": jnp.zeros(1), "head": jnp.zeros(1)}
        >>> params, _ = cbopt.step(tx, params, tx.init(params), optax.tree.ones_like(params))
        >>> params["body"].tolist(), params["head"].tolist()
        ([-1.0], [0.0])

    References:
        Nikishin et al., The primacy bias in deep reinforcement learning, ICML 2022.
        Schwarzer et al., Bigger, better, faster, ICML 2023.
        Ash and Adams, On warm-starting neural network training, NeurIPS 2020.
    """
    noise.check_key(key)
    if not isinstance(at, Sequence) or (every is None and not at):
        raise ValueError("Say when to reset: every=10_000, or a list such as at=[2000, 5000].")
    check_count(1, every=1 if every is None else every, **{f"at[{i}]": n for i, n in enumerate(at)})
    check(FRACTION, keep=keep)
    fresh_scale = 1 - real(keep) if fresh_scale is None else fresh_scale
    check(NONNEGATIVE, fresh_scale=fresh_scale)
    check_choice(("typical", "zero", "keep", "restart"), moments=moments)
    shares = real(keep), real(fresh_scale)
    chosen = patterns.as_tuple(layers)
    return wrap(inner, _ResetLayers(chosen, key, every, tuple(at), *shares, fresh, moments))


@dataclasses.dataclass(frozen=True)
class _ResetLayers(Method):
    layers: tuple[patterns.Pattern, ...]
    key: jax.Array
    every: int | None
    at: tuple[int, ...]
    keep: ArrayLike
    fresh_scale: ArrayLike
    fresh: Any
    moments: Moments

    name = "reset_layers"
    state_type = ResetLayersState
    resets = "units"

    def init(self, params: PyTree) -> ResetLayersState:
        weights = self._chosen(params)
        patterns.check_used(self.layers, list(weights) or list(leaves_by_path(params)))
        sources: dict[str, Any] = fresh_weights.layer_spreads(params, weights)
        if trees.is_function(self.fresh):
            shapes = leaves_by_path(jax.eval_shape(self.fresh, self.key))
            for path, weight in weights.items():
                fresh_weights.counterpart(shapes, "fresh", path, weight.shape)
        elif self.fresh is not None:
            copies = leaves_by_path(self.fresh)
            sources = {
                fresh_weights.state_key(path): fresh_weights.copy_of(copies, path, weight)
                for path, weight in weights.items()
            }
        count, phase, has_reset = (jnp.zeros((), jnp.int32) for _ in range(3))
        return ResetLayersState(
            count, phase, has_reset, noise.seed_for(self.key, params), sources, None
        )

    def propose(self, step: Step, state: ResetLayersState) -> tuple[Edit, ResetLayersState]:
        phase, due = step.tick(state.phase, self.every) if self.every else (state.phase, False)
        due = functools.reduce(jnp.logical_or, (state.count == n - 1 for n in self.at), due)
        chosen = self._chosen(step.params)
        paths = [path for path in step.editable() if path in chosen]

        def blended(weights: Tensors) -> Tensors:
            _, model_seed, *seeds = noise.split(state.seed, 2 + len(paths))
            model = self.fresh(noise.as_key(model_seed)) if trees.is_function(self.fresh) else None
            drawn, values = leaves_by_path(model), {}
            for path, path_seed in zip(paths, seeds, strict=True):
                source = drawn.get(path, state.fresh[fresh_weights.state_key(path)])
                values[path] = self._blend(source, path_seed, weights[path])
            return values

        keep = None if not is_traced(self.keep) and self.keep == 0 else self.keep
        edit = Edit(
            blended, when=due, afresh=True, moments=self.moments, keep=keep, then=noise.reseeded
        )
        count = optax.safe_increment(state.count)
        has_reset = jnp.asarray(due, state.has_reset.dtype)
        return edit, state._replace(count=count, phase=phase, has_reset=has_reset)

    def _blend(self, source: Any, seed: jax.Array, weight: jax.Array) -> jax.Array:
        weight = widen(weight)
        if isinstance(source, fresh_weights.Spread):
            source = fresh_weights.draw_like(source, seed, weight)
        # A full reset also ends weights that are no longer finite.
        kept = jnp.where(jnp.asarray(self.keep) == 0, 0, scaled(self.keep, weight))
        return kept + scaled(self.fresh_scale, source.astype(weight.dtype))

    def _chosen(self, params: PyTree) -> dict[str, jax.Array]:
        leaves = leaves_by_path(params).items()
        return trees.trainable({p: x for p, x in leaves if patterns.matches(self.layers, p)})

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return self._chosen(params).keys(), self.moments
