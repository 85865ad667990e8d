"""Spectral regularisation: keep each layer's largest singular value near 1."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.matrices import Matrix, check_matrices
from cbopt._core.paths import PyTree
from cbopt._core.storage import scaled, widen
from cbopt._core.tree_reading import Shown, read_tree
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import NONNEGATIVE, check, check_static_int, real
from cbopt.plasticity.method import Method
from cbopt.plasticity.methods.matrices import matrices_among, stack_of
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.reset import noise
from cbopt.plasticity.reset.fresh import state_key
from cbopt.plasticity.step import Step, Tensors


class RegularizeSpectrumState(NamedTuple):
    """The state of `regularize_spectrum`. Its dicts are keyed by path.

    Attributes:
        left: for each matrix, the estimate of its first singular vector over the outputs.
        right: likewise over the inputs.
        is_scale: for each other tensor, 1 if it is a norm's scale, and otherwise 0.
        inner_state: the inner optimizer's state.
    """

    left: dict[str, jax.Array]
    right: dict[str, jax.Array]
    is_scale: dict[str, jax.Array]
    inner_state: optax.OptState


def regularize_spectrum(
    inner: optax.GradientTransformation,
    *,
    key: jax.Array,
    strength: ArrayLike = 1e-4,
    power: int = 2,
    matrices: Mapping[str, Matrix] | None = None,
    mask: Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds a penalty on each layer's largest singular value σ₁ to the loss.

    With k = `power`, the penalty is `strength` times the sum of::

        (σ₁(W)ᵏ − 1)²   for a matrix W, with one step of power iteration for each update
        Σᵢ (γᵢᵏ − 1)²   for a norm's scale γ
        ‖b‖²ᵏ           for any other vector, such as a bias

    Each layer of a stack has its own terms. Embeddings and other tables are left alone. A scale is
    known by its layer's type or its name, or else by a mean nearer to 1 than to 0 at `init`.

    Args:
        inner: any optax optimizer.
        key: the random key that starts the power iteration.
        strength: the penalty's weight. It may be traced.
        power: k.
        matrices: from `cbopt.find_matrices`. Without it, `init` takes dense layers, convolutions
            with their outputs last and embeddings, and refuses what else the tree may hold.
        mask: the parameters to act on, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> tx = cbopt.regularize_spectrum(optax.sgd(1.0), key=jax.random.key(0), strength=1 / 24)
        >>> params = jnp.array([[2.0, 0.0]])
        >>> cbopt.step(tx, params, tx.init(params), 0 * params)[0].round(3).tolist()
        [[1.0, 0.0]]

    Reference:
        Lewandowski et al., Learning continually by spectral regularization, 2024.
    """
    noise.check_key(key)
    check(NONNEGATIVE, strength=strength)
    check_static_int(1, power=power)
    if matrices is not None:
        check_matrices(matrices)
    return wrap(inner, _Spectrum(key, real(strength), power, matrices, mask))


@dataclasses.dataclass(frozen=True)
class _Spectrum(Method):
    key: jax.Array
    strength: ArrayLike
    power: int
    matrices: Mapping[str, Matrix] | None
    mask: Mask | None

    name = "regularize_spectrum"
    state_type = RegularizeSpectrumState

    def init(self, params: PyTree) -> RegularizeSpectrumState:
        weights = selected(self.mask, params)
        matrices, shown = self._matrices(params), read_tree(params)
        state = RegularizeSpectrumState({}, {}, {}, None)
        seeds = noise.split(noise.seed_from(self.key), len(weights) + 1)
        for (path, weight), seed in zip(weights.items(), seeds, strict=False):
            if path not in matrices:
                state.is_scale[state_key(path)] = _is_scale(shown[path], weight)
            # Without `matrices`, the state goes by shapes and so does not depend on names.
            elif (matrix := matrices[path]).role != "embedding" or self.matrices is None:
                draw = noise.normal(seed, weight).astype(widen(weight).dtype)
                for vectors, over, summed in (
                    (state.left, matrix.outputs, matrix.inputs),
                    (state.right, matrix.inputs, matrix.outputs),
                ):
                    vector = draw.sum(summed, keepdims=True)
                    vectors[state_key(path)] = _direction(vector, over, vector)
        return state

    def gradient(
        self, step: Step, state: RegularizeSpectrumState
    ) -> tuple[Tensors, RegularizeSpectrumState]:
        left, right = dict(state.left), dict(state.right)
        layers = {p: m for p, m in self._matrices(step.params).items() if m.role != "embedding"}
        for path, matrix in layers.items():
            if (name := state_key(path)) in left:
                weight = widen(step.old[path])
                inputs = jnp.sum(weight * left[name], matrix.outputs, keepdims=True)
                right[name] = _direction(inputs, matrix.inputs, right[name])
                outputs = jnp.sum(weight * right[name], matrix.inputs, keepdims=True)
                left[name] = _direction(outputs, matrix.outputs, left[name])
        state = state._replace(left=left, right=right)
        shown, stacks = read_tree(step.params), _stacks(state)

        def is_vector(path: str) -> bool:
            shape = jnp.shape(step.old[path])
            stack = stack_of(state_key(path), shape, stacks)
            is_flat = sum(n > 1 for axis, n in enumerate(shape) if axis not in stack) < 2
            return state_key(path) in state.is_scale and (is_flat or bool(shown[path].vector))

        weights = {p: widen(step.old[p]) for p in step.grads if p in layers or is_vector(p)}
        return jax.grad(self.penalty)(weights, state), state

    def penalty(self, weights: Tensors, state: RegularizeSpectrumState) -> jax.Array:
        terms, stacks = [], _stacks(state)
        for path, weight in weights.items():
            name, weight = state_key(path), widen(weight)
            if name in state.left:
                left, right = state.left[name], state.right[name]
                axes = tuple(a for a in range(weight.ndim) if a not in stacks[name])
                term = jnp.sum((jnp.sum(weight * left * right, axes) ** self.power - 1) ** 2)
            else:
                as_scale = jnp.sum((weight**self.power - 1) ** 2)
                stack = stack_of(name, weight.shape, stacks)
                squares = jnp.sum(weight**2, [a for a in range(weight.ndim) if a not in stack])
                term = jnp.where(state.is_scale[name], as_scale, jnp.sum(squares**self.power))
            terms.append(term.astype(jnp.float32))
        return scaled(self.strength, sum(terms, jnp.float32(0)))

    def _matrices(self, params: PyTree) -> dict[str, Matrix]:
        return matrices_among(self.name, self.matrices, params, self.mask)


def _is_scale(shown: Shown, weight: jax.Array) -> jax.Array:
    """A scale that is near zero is added to 1, or is meant to start small: it must not go to 1."""
    least = {"scale": 0.1, None: 0.5}.get(shown.vector, jnp.inf)
    return (jnp.mean(widen(weight)) > least).astype(jnp.int32)


def _stacks(state: RegularizeSpectrumState) -> dict[str, dict[int, int]]:
    """For each matrix, the lengths of its stack's axes: those along which both vectors run."""
    return {
        name: {a: n for a, n in enumerate(left.shape) if n > 1 and state.right[name].shape[a] > 1}
        for name, left in state.left.items()
    }


def _direction(vector: jax.Array, axes: tuple[int, ...], otherwise: jax.Array) -> jax.Array:
    """`vector` at length 1. A matrix of zeros must not end the iteration for good."""
    squares = jnp.sum(jnp.square(vector), axes, keepdims=True)
    is_usable = (squares > 0) & jnp.isfinite(squares)
    return jnp.where(is_usable, vector * jax.lax.rsqrt(jnp.where(is_usable, squares, 1)), otherwise)
