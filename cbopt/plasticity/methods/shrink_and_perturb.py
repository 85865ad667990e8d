"""Shrink and perturb: pull every weight towards zero, and add a little noise."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.storage import scaled, widen
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import FRACTION, NONNEGATIVE, check, check_count, real
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.reset import noise
from cbopt.plasticity.step import Step, Tensors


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

    Ash and Adams' own noise is a fresh initialisation, scaled down: for that, see `reset_layers`.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        key: the random key for the noise.
        shrink: the factor that the weights keep, such as 0.9999. It may be traced.
        noise_std: the noise's standard deviation. It may be traced.
        every: steps between perturbations.
        mask: the parameters to act on, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> key, params = jax.random.key(0), jnp.array([2.0, -4.0])
        >>> tx = cbopt.shrink_and_perturb(optax.sgd(0.1), key=key, shrink=0.5, noise_std=1e-4)
        >>> params, _ = cbopt.step(tx, params, tx.init(params), jnp.zeros(2))
        >>> params.round(2).tolist()
        [1.0, -2.0]

    Reference:
        Ash and Adams, On warm-starting neural network training, NeurIPS 2020.
    """
    noise.check_key(key)
    check(FRACTION, shrink=shrink)
    check(NONNEGATIVE, noise_std=noise_std)
    check_count(1, every=every)
    return wrap(inner, _ShrinkAndPerturb(key, real(shrink), real(noise_std), every, mask))


@dataclasses.dataclass(frozen=True)
class _ShrinkAndPerturb(Method):
    key: jax.Array
    shrink: ArrayLike
    noise_std: ArrayLike
    every: int
    mask: Mask | None

    name = "shrink_and_perturb"
    state_type = ShrinkAndPerturbState
    takes_blocks = True

    def init(self, params: PyTree) -> ShrinkAndPerturbState:
        return ShrinkAndPerturbState(
            jnp.zeros((), jnp.int32), noise.seed_for(self.key, params), None
        )

    def propose(
        self, step: Step, state: ShrinkAndPerturbState
    ) -> tuple[Edit, ShrinkAndPerturbState]:
        phase, due = step.tick(state.phase, self.every)
        paths = step.editable(self.mask)

        def perturb(weights: Tensors) -> Tensors:
            _, *seeds = noise.split(state.seed, 1 + len(paths))
            values = {}
            for path, path_seed in zip(paths, seeds, strict=True):
                weight = widen(weights[path])
                draw = noise.normal(path_seed, weight, step.shards[path]).astype(weight.dtype)
                values[path] = scaled(self.shrink, weight) + scaled(self.noise_std, draw)
            return values

        return Edit(perturb, when=due, then=noise.reseeded), state._replace(phase=phase)

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return selected(self.mask, params).keys(), "move"
