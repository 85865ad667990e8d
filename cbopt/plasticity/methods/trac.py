"""TRAC: learn, while training, how far from the start the weights should be."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core import trees
from cbopt._core.meshes import vary_like
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.storage import scaled, widen
from cbopt.plasticity.method import Method
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step, Tensors

_DISCOUNTS = (1 - 10.0 ** -np.arange(1, 7)).astype(np.float32)
_EPS = 1e-8
_ERFI_LIMIT = 9.0  # float32 overflows a little beyond it
_ERFI_OF_ROOT_HALF = 0.9534382692512609


class TRACState(NamedTuple):
    """The state of `trac`.

    Attributes:
        direction: the offset from the start at a scale of 1, with `None` outside the mask.
        variance: for each discount, the discounted sum of h².
        gain: likewise, that of −h.
        scale: the sum of the tuners' outputs.
        inner_state: the inner optimizer's state.
    """

    direction: PyTree
    variance: jax.Array
    gain: jax.Array
    scale: jax.Array
    inner_state: optax.OptState


def trac(
    inner: optax.GradientTransformation, *, mask: trees.Mask | None = None
) -> optax.GradientTransformationExtraArgs:
    """Scales the whole distance that `inner` has travelled, by a factor that tunes itself.

    With u the inner update, ε = 1e-8, and six discounts β = 0.9, 0.99, ..., 0.999999::

        Δ = (θ − θ₀) / (S + ε),   h = ⟨g, Δ⟩
        v ← β²v + h²,   σ ← βσ − h,   S ← Σ_β ε·erfi(σ / (√(2v) + ε)) / erfi(1/√2)
        θ ← θ₀ + max(S, 0)·(Δ + u)

    S starts near zero, so the first few dozen steps hardly move. The state holds Δ and not θ₀,
    since those steps are too small for float32 weights to remember. Where another method resets
    a weight, the fresh value becomes its θ₀.

    If S falls to zero the weights are at θ₀, where Δ and h are zero, and the authors' rule stays
    there for good. Here v and σ then start again. Until that point the two are the same.

    Args:
        inner: any optax optimizer.
        mask: the parameters to act on, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> tx, params = cbopt.trac(optax.sgd(0.01)), jnp.zeros(1)
        >>> state, step = tx.init(params), jax.jit(lambda p, s: cbopt.step(tx, p, s, p - 1))
        >>> for _ in range(500):
        ...     params, state = step(params, state)
        >>> round(float(params[0]), 1)
        1.0

    Reference:
        Muppidi, Zhang and Yang, Fast TRAC: a parameter-free optimizer for lifelong reinforcement
        learning, NeurIPS 2024.
    """
    return wrap(inner, _TRAC(mask))


@dataclasses.dataclass(frozen=True)
class _TRAC(Method):
    mask: trees.Mask | None

    name = "trac"
    state_type = TRACState
    roles: ClassVar = {"direction": "offset"}

    def init(self, params: PyTree) -> TRACState:
        zeros = {p: jnp.zeros_like(widen(x)) for p, x in trees.selected(self.mask, params).items()}
        tuners = [jnp.full(shape, x, jnp.float32) for shape, x in ((6, 0), (6, _EPS), ((), 0))]
        variance, gain, scale = vary_like(tuners, params)
        return TRACState(trees.mirror(params, zeros), variance, gain, scale, None)

    def updates(self, step: Step, updates: Tensors, state: TRACState) -> tuple[Tensors, TRACState]:
        stored = {path: x for path, x in leaves_by_path(state.direction).items() if path in updates}
        before = jnp.maximum(state.scale, 0)
        deltas = {path: scaled(before / (before + _EPS), x) for path, x in stored.items()}
        products = (jnp.sum(step.grads[path].astype(x.dtype) * x) for path, x in deltas.items())
        h = sum((product.astype(jnp.float32) for product in products), jnp.float32(0))
        h = jnp.where(jnp.isfinite(h**2), h, 0)  # One overflow would end the tuning for good.
        is_home = state.scale <= 0
        variance = jnp.where(is_home, 0, state.variance) * _DISCOUNTS**2 + h**2
        gain = jnp.where(is_home, _EPS, state.gain) * _DISCOUNTS - h
        scale = _EPS / _ERFI_OF_ROOT_HALF * _erfi(gain / (jnp.sqrt(2 * variance) + _EPS)).sum()
        directions = {path: x + updates[path].astype(x.dtype) for path, x in deltas.items()}
        for path, direction in directions.items():
            move = scaled(jnp.maximum(scale, 0), direction) - scaled(before, stored[path])
            updates = updates | {path: move.astype(updates[path].dtype)}
        return updates, TRACState(
            replace_leaves(state.direction, directions), variance, gain, scale, None
        )


def _erfi(x: jax.Array) -> jax.Array:
    """(2/√π)·∫₀ˣ exp(t²) dt, by Gauss-Legendre quadrature."""
    nodes, weights = (part.astype(np.float32) for part in np.polynomial.legendre.leggauss(48))
    x = jnp.clip(x, -_ERFI_LIMIT, _ERFI_LIMIT)
    heights = jnp.exp((x.reshape(-1, 1) * nodes[None]) ** 2)
    return x / math.sqrt(math.pi) * jnp.sum(weights[None] * heights, -1).reshape(x.shape)
