"""Adam and AdamW, with AMSGrad and cautious weight decay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    DECAY,
    POSITIVE,
    check,
    check_flag,
)
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.numerics import add_scaled, bias_correction, sqrt, times
from cbopt.optimizers.rule import Rule, Slots, full_slots


class AdamState(NamedTuple):
    """The state of `adam` and `adamw`.

    Attributes:
        count: the number of steps taken.
        mu: the running mean of the gradients, like the parameters.
        nu: the running mean of their squares.
        nu_max: the largest `nu` so far. None without `amsgrad`.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    nu_max: PyTree


class Coefficients(NamedTuple):
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    step_size: Scalar
    eps: Scalar
    coupled_decay: Scalar | None
    shrinkage: Scalar | None
    cautious: bool


def _coefficients(
    t: jax.Array,
    learning_rate: Scalar,
    weight_decay: Scalar | None,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    decoupled: bool = True,
    cautious: bool = False,
) -> Coefficients:
    # Both bias corrections move into the scalars, which leaves one division for each entry.
    root = jnp.sqrt(bias_correction(b2, t))
    step_size = learning_rate * root / bias_correction(b1, t)
    coupled, shrinkage = (
        (None, times(weight_decay, learning_rate)) if decoupled else (weight_decay, None)
    )
    return Coefficients(b1, 1 - b1, b2, 1 - b2, step_size, eps * root, coupled, shrinkage, cautious)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    grad = add_scaled(grad, c.coupled_decay, param)
    mu = c.b1 * slots["mu"] + c.one_minus_b1 * grad
    nu = c.b2 * slots["nu"] + c.one_minus_b2 * jnp.square(grad)
    new = {"mu": mu, "nu": nu}
    if "nu_max" in slots:
        new["nu_max"] = nu = jnp.maximum(slots["nu_max"], nu)
    if c.cautious:
        param = jnp.where((param >= 0) == (mu >= 0), param, 0)
    return -add_scaled(c.step_size * mu / (sqrt(nu) + c.eps), c.shrinkage, param), new


ADAM = Rule(AdamState, full_slots(mu=True, nu=True), _coefficients, _update, kernel="adam")
AMSGRAD = Rule(
    AdamState,
    full_slots(mu=True, nu=True, nu_max=True),
    _coefficients,
    _update,
    kernel="amsgrad",
    against_int8="amsgrad, whose maximum would keep the largest rounding error",
)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar = 0.0,
    amsgrad: bool = False,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam, with weight decay added to the gradient.

    The rule::

        g ← g + λθ
        m ← β₁m + (1 − β₁)g,   m̂ = m / (1 − β₁ᵗ)
        v ← β₂v + (1 − β₂)g²,  v̂ = v / (1 − β₂ᵗ)
        θ ← θ − η·m̂ / (√v̂ + ε)

    Args:
        learning_rate: η, a number or a schedule.
        b1: β₁.
        b2: β₂.
        eps: ε.
        weight_decay: λ. For decay that bypasses the moments, see `adamw`.
        amsgrad: take v̂ from the largest v so far, as torch does. optax takes the largest v̂.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.adam(0.1), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.9, -1.9]

    References:
        Kingma and Ba, Adam: A Method for Stochastic Optimization, 2015.
        Reddi et al., On the Convergence of Adam and Beyond, 2018.
    """
    check(DECAY, b1=b1, b2=b2)
    check(POSITIVE, eps=eps)
    check_flag(amsgrad=amsgrad)
    return optimizer(
        AMSGRAD if amsgrad else ADAM,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        b1=b1,
        b2=b2,
        eps=eps,
        decoupled=False,
    )


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar = 1e-4,
    amsgrad: bool = False,
    cautious: bool = False,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay.

    The rule, with the moments m̂ and v̂ of `adam`::

        θ ← θ − ηλθ − η·m̂ / (√v̂ + ε)

    Args:
        learning_rate: η, a number or a schedule.
        b1: β₁.
        b2: β₂.
        eps: ε.
        weight_decay: λ.
        amsgrad: take v̂ from the largest v so far.
        cautious: decay only the entries where θ and m have the same sign. Zero counts as positive.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.adamw(0.1, weight_decay=0.5), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.85, -1.8]

    References:
        Loshchilov and Hutter, Decoupled Weight Decay Regularization, 2019.
        Chen et al., Cautious Weight Decay, 2025.
    """
    check(DECAY, b1=b1, b2=b2)
    check(POSITIVE, eps=eps)
    check_flag(amsgrad=amsgrad, cautious=cautious)
    return optimizer(
        AMSGRAD if amsgrad else ADAM,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        b1=b1,
        b2=b2,
        eps=eps,
        cautious=cautious,
    )
