"""Adan: adaptive Nesterov momentum."""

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


class AdanState(NamedTuple):
    """The state of `adan`.

    Attributes:
        count: the number of steps taken.
        mu: the running mean of the gradients, like the parameters.
        mu_diff: the running mean of their differences from step to step.
        nu: the running mean of the squared look-ahead gradients.
        previous_grad: the latest gradients.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    mu_diff: PyTree
    nu: PyTree
    previous_grad: PyTree


class Coefficients(NamedTuple):
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    b3: Scalar
    one_minus_b3: Scalar
    is_first: jax.Array
    mu_weight: Scalar
    diff_weight: Scalar
    eps: Scalar
    shrinkage: Scalar | None


def _coefficients(
    t: jax.Array,
    learning_rate: Scalar,
    weight_decay: Scalar | None,
    b1: Scalar,
    b2: Scalar,
    b3: Scalar,
    eps: Scalar,
    no_prox: bool,
) -> Coefficients:
    if weight_decay is not None and not no_prox:
        # (θ − ηu) / (1 + ηλ) is the other form of decay at a smaller learning rate.
        learning_rate = learning_rate / (1 + learning_rate * weight_decay)
    root = jnp.sqrt(bias_correction(b3, t))
    mu_weight = learning_rate * root / bias_correction(b1, t)
    diff_weight = learning_rate * root * b2 / bias_correction(b2, t)
    shrinkage = times(weight_decay, learning_rate)
    decays = (b1, 1 - b1, b2, 1 - b2, b3, 1 - b3)
    return Coefficients(*decays, t == 1, mu_weight, diff_weight, eps * root, shrinkage)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    diff = jnp.where(c.is_first.astype(bool), 0, grad - slots["previous_grad"])
    mu = c.b1 * slots["mu"] + c.one_minus_b1 * grad
    mu_diff = c.b2 * slots["mu_diff"] + c.one_minus_b2 * diff
    nu = c.b3 * slots["nu"] + c.one_minus_b3 * jnp.square(grad + c.b2 * diff)
    descent = (c.mu_weight * mu + c.diff_weight * mu_diff) / (sqrt(nu) + c.eps)
    # A copy, or donating the state would delete the caller's gradient.
    new = {"mu": mu, "mu_diff": mu_diff, "nu": nu, "previous_grad": jnp.copy(grad)}
    return -add_scaled(descent, c.shrinkage, param), new


ADAN = Rule(
    AdanState,
    full_slots(mu=True, mu_diff=True, nu=True, previous_grad=True),
    _coefficients,
    _update,
    kernel="adan",
)


def adan(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.98,
    b2: Scalar = 0.92,
    b3: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Scalar = 0.0,
    no_prox: bool = False,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adan, as in Burn. optax weights Δ by 1 − β₂ where this rule has β₂.

    The rule, with Δ = g − (the previous g), and 0 at the first step::

        m ← β₁m + (1 − β₁)g
        d ← β₂d + (1 − β₂)Δ
        n ← β₃n + (1 − β₃)(g + β₂Δ)²
        u = (m / (1 − β₁ᵗ) + β₂d / (1 − β₂ᵗ)) / (√(n / (1 − β₃ᵗ)) + ε)
        θ ← (θ − ηu) / (1 + ηλ)

    Args:
        learning_rate: η, a number or a schedule.
        b1: β₁.
        b2: β₂.
        b3: β₃.
        eps: ε.
        weight_decay: λ.
        no_prox: decay as AdamW does, θ ← (1 − ηλ)θ − ηu.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.adan(0.1), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.9, -1.9]

    Reference:
        Xie et al., Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep
        Models, 2022.
    """
    check(DECAY, b1=b1, b2=b2, b3=b3)
    check(POSITIVE, eps=eps)
    check_flag(no_prox=no_prox)
    return optimizer(
        ADAN,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        b1=b1,
        b2=b2,
        b3=b3,
        eps=eps,
        no_prox=no_prox,
    )
