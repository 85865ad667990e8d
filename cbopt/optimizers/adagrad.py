"""AdaGrad, with ε outside the root and a decaying learning rate."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    NONNEGATIVE,
    POSITIVE,
    check,
)
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.numerics import add_scaled, sqrt
from cbopt.optimizers.rule import Rule, Slots, full_slots


class AdaGradState(NamedTuple):
    """The state of `adagrad`.

    Attributes:
        count: the number of steps taken.
        sum_of_squares: the sum of the squared gradients, like the parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: PyTree


class Coefficients(NamedTuple):
    step_size: Scalar
    weight_decay: Scalar | None
    eps: Scalar


def _coefficients(
    t: jax.Array, learning_rate: Scalar, weight_decay: Scalar | None, eps: Scalar, lr_decay: Scalar
) -> Coefficients:
    return Coefficients(learning_rate / (1 + (t - 1) * lr_decay), weight_decay, eps)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    grad = add_scaled(grad, c.weight_decay, param)
    total = slots["sum_of_squares"] + jnp.square(grad)
    return -c.step_size * grad / (sqrt(total) + c.eps), {"sum_of_squares": total}


ADAGRAD = Rule(
    AdaGradState, full_slots(sum_of_squares=True), _coefficients, _update, kernel="adagrad"
)


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    eps: Scalar = 1e-10,
    lr_decay: Scalar = 0.0,
    initial_accumulator_value: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad, as in torch and Burn. optax puts ε under the root.

    The rule::

        g ← g + λθ
        s ← s + g²
        θ ← θ − η / (1 + (t − 1)κ) · g / (√s + ε)

    Args:
        learning_rate: η, a number or a schedule.
        eps: ε.
        lr_decay: κ.
        initial_accumulator_value: s before the first step.
        weight_decay: λ, added to the gradient.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.adagrad(0.1), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.9, -1.9]

    Reference:
        Duchi et al., Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization, 2011.
    """
    check(POSITIVE, eps=eps)
    check(NONNEGATIVE, lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value)
    return optimizer(
        dataclasses.replace(ADAGRAD, initial_value=initial_accumulator_value),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        eps=eps,
        lr_decay=lr_decay,
    )
