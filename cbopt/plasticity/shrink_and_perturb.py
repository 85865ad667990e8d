"""Shrink and perturb: pull every weight towards zero, and add a little noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import FRACTION, NONNEGATIVE, check, check_static_int
from cbopt.plasticity import noise
from cbopt.plasticity.guards import tick, when
from cbopt.plasticity.wrapper import Step, Tensors, checked_inner, selected, wrap


class ShrinkAndPerturbState(NamedTuple):
    """The state of `shrink_and_perturb`.

    Attributes:
        phase: steps since the weights were last perturbed.
        seed: the random stream, as two uint32 words.
        inner_state: the inner optimizer's state.
    """

    phase: jax.Array
    seed: jax.Array
    inner_state: optax.OptState


def shrink_and_perturb(
    inner: optax.GradientTransformation,
    *,
    key: jax.Array,
    shrink: ArrayLike,
    noise_std: ArrayLike,
    every: int = 1,
    mask: Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After every `every`-th step of `inner`, sets θ ← shrink·θ + noise_std·ξ, with ξ ~ N(0, 1).

    Like `continual_backprop`, it must come last in a chain.

    Args:
        inner: any optax optimizer. Its state is left alone.
        key: the random key for the noise.
        shrink: the factor that the weights keep, such as 0.9999. It may be traced.
        noise_std: the noise's standard deviation. It may be traced.
        every: steps between perturbations. Half-precision weights round small changes away, so
            give them larger ones, less often.
        mask: the parameters to act on, as for weight decay. The default is all.

    Example:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> key, params = jax.random.key(0), jnp.array([2.0, -4.0])
        >>> tx = cbopt.shrink_and_perturb(optax.sgd(0.1), key=key, shrink=0.5, noise_std=1e-4)
        >>> params, _ = cbopt.step(tx, params, tx.init(params), jnp.zeros(2))
        >>> params.round(2).tolist()
        [1.0, -2.0]

    Reference:
        Ash and Adams, On warm-starting neural network training, NeurIPS 2020.
    """
    inner = checked_inner(inner)
    noise.check_key(key)
    check(FRACTION, shrink=shrink)
    check(NONNEGATIVE, noise_std=noise_std)
    check_static_int(1, every=every)

    def init(params: PyTree) -> ShrinkAndPerturbState:
        selected(mask, params)
        phase = jnp.zeros((), jnp.int32)
        return ShrinkAndPerturbState(phase, noise.seed_from(key), inner.init(params))

    def edit(
        step: Step, results: Tensors, state: ShrinkAndPerturbState
    ) -> tuple[Tensors, ShrinkAndPerturbState]:
        phase, due = tick(state.phase, every)
        paths = step.editable(mask, results)

        def perturb(carried: tuple[Tensors, jax.Array]) -> tuple[Tensors, jax.Array]:
            results, seed = dict(carried[0]), carried[1]
            next_seed, *seeds = noise.split(seed, 1 + len(paths))
            for path, path_seed in zip(paths, seeds, strict=True):
                weight = step.weight(path, results[path])
                weight = weight.astype(jnp.promote_types(weight.dtype, jnp.float32))
                value = shrink * weight + noise_std * noise.normal(path_seed, weight)
                results[path] = step.assign(path, results[path], due, value)
            return results, jnp.where(due, next_seed, seed)

        results, seed = when(due, perturb, (results, state.seed))
        return results, state._replace(phase=phase, seed=seed)

    return wrap("shrink_and_perturb", inner, ShrinkAndPerturbState, init, edit)
