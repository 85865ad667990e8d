"""Selective weight reinitialisation: redraw single weights, not whole units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.trees import Mask
from cbopt._core.validation import DECAY, FRACTION, check, check_choice, check_static_int
from cbopt.plasticity import fresh, noise
from cbopt.plasticity.guards import tick, when
from cbopt.plasticity.mending import Region, check_moments
from cbopt.plasticity.rewriting import Reset, rewrite
from cbopt.plasticity.shards import find_shards
from cbopt.plasticity.state_map import find_slots
from cbopt.plasticity.wrapper import Step, Tensors, checked_inner, selected, wrap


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
    utility: str = "gradient",
    moments: str = "typical",
    mask: Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After every `every`-th step of `inner`, redraws the least useful weights of each tensor.

    Fresh values are uniform, with the tensor's mean and variance at `init`. Give either
    `threshold` or `fraction`. Like `continual_backprop`, it must come last in a chain.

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

    Example:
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
    inner = checked_inner(inner)
    noise.check_key(key)
    check_static_int(1, every=every)
    check_moments(moments)
    if (threshold is None) == (fraction is None):
        raise ValueError("Give exactly one of threshold, such as 1e-5, and fraction, such as 0.01.")
    if fraction is None:
        check(DECAY, threshold=threshold)
    else:
        check(FRACTION, fraction=fraction)
    check_choice(("gradient", "magnitude"), utility=utility)

    def init(params: PyTree) -> SelectiveReinitState:
        inner_state = inner.init(params)
        find_slots(inner_state, find_shards(leaves_by_path(params)), moments)
        spreads = {fresh.state_key(p): fresh.measure(w) for p, w in selected(mask, params).items()}
        phase = jnp.zeros((), jnp.int32)
        return SelectiveReinitState(phase, noise.seed_from(key), spreads, inner_state)

    def least_useful(weight: jax.Array, grad: jax.Array, seed: jax.Array) -> jax.Array:
        score = jnp.abs(weight.astype(jnp.float32) * (grad if utility == "gradient" else 1))
        if fraction is None:
            return score <= jnp.asarray(threshold) * score.mean()
        count = jnp.floor(fraction * score.size + jax.random.uniform(noise.as_key(seed)))
        rank = jnp.argsort(jnp.argsort(replicated(score).ravel())).reshape(score.shape)
        return (rank < count) & jnp.isfinite(score).all()

    def edit(
        step: Step, results: Tensors, state: SelectiveReinitState
    ) -> tuple[Tensors, SelectiveReinitState]:
        phase, due = tick(state.phase, every)
        paths = step.editable(mask, results)

        def reset(path: str, result: jax.Array, seed: jax.Array) -> Reset:
            rounding_seed, draw_seed = noise.split(seed, 2)
            chosen = due & least_useful(step.weight(path, result), step.grads[path], rounding_seed)
            spread = state.fresh[fresh.state_key(path)]
            return Reset(
                chosen.any(),
                lambda: Region(chosen, ~chosen, tuple(range(chosen.ndim))),
                lambda like: fresh.draw_like(spread, draw_seed, like),
            )

        def redraw(carried: Any) -> Any:
            results, inner_state, seed = carried
            next_seed, *seeds = noise.split(seed, 1 + len(paths))
            resets = {p: [reset(p, results[p], s)] for p, s in zip(paths, seeds, strict=True)}
            new = rewrite(step, results, inner, inner_state, resets, moments, find_shards(step.old))
            return *new, jnp.where(due, next_seed, seed)

        results, inner_state, seed = when(due, redraw, (results, state.inner_state, state.seed))
        return results, SelectiveReinitState(phase, seed, state.fresh, inner_state)

    return wrap("selective_reinit", inner, SelectiveReinitState, init, edit)
