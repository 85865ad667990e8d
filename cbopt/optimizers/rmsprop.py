"""RMSprop, centered or not, with momentum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    DECAY,
    FRACTION,
    POSITIVE,
    check,
    check_flag,
)
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.numerics import add_scaled, sqrt
from cbopt.optimizers.rule import Rule, Slots, full_slots


class RMSpropState(NamedTuple):
    """The state of `rmsprop`.

    Attributes:
        count: the number of steps taken.
        mu: the running mean of the gradients, like the parameters. None unless `centered`.
        nu: the running mean of their squares.
        trace: the momentum buffer. None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    trace: PyTree


class Coefficients(NamedTuple):
    learning_rate: Scalar
    weight_decay: Scalar | None
    decay: Scalar
    one_minus_decay: Scalar
    eps: Scalar
    momentum: Scalar | None


def _coefficients(t: jax.Array, decay: Scalar, **unchanged: Any) -> Coefficients:
    return Coefficients(decay=decay, one_minus_decay=1 - decay, **unchanged)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    grad = add_scaled(grad, c.weight_decay, param)
    new = {}
    new["nu"] = variance = c.decay * slots["nu"] + c.one_minus_decay * jnp.square(grad)
    if "mu" in slots:
        new["mu"] = c.decay * slots["mu"] + c.one_minus_decay * grad
        # Under a steady gradient, rounding can take the difference below zero.
        variance = jnp.maximum(variance - jnp.square(new["mu"]), 0)
    direction = grad / (sqrt(variance) + c.eps)
    if c.momentum is not None:
        new["trace"] = direction = c.momentum * slots["trace"] + direction
    return -c.learning_rate * direction, new


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    momentum: Scalar | None = None,
    centered: bool = False,
    weight_decay: Scalar = 0.0,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """RMSprop, as in torch and Burn: ε is outside the root, and η outside the momentum.

    The rule::

        g ← g + λθ
        s ← αs + (1 − α)g²
        a ← αa + (1 − α)g   if `centered`, else 0
        b ← μb + g / (√max(s − a², 0) + ε)
        θ ← θ − ηb

    Args:
        learning_rate: η, a number or a schedule.
        decay: α.
        eps: ε.
        momentum: μ. None keeps no buffer.
        centered: divide by the gradient's standard deviation, not by its root mean square.
        weight_decay: λ, added to the gradient.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.rmsprop(0.01), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.9, -1.9]

    References:
        Tieleman and Hinton, Neural Networks for Machine Learning, lecture 6.5, 2012.
        Graves, Generating Sequences With Recurrent Neural Networks, 2013.
    """
    check(DECAY, decay=decay)
    check(POSITIVE, eps=eps)
    check_flag(centered=centered)
    if momentum is not None:
        check(FRACTION, momentum=momentum)
    rule = Rule(
        RMSpropState,
        full_slots(mu=centered, nu=True, trace=momentum is not None),
        _coefficients,
        _update,
        kernel="rmsprop" + "_centered" * centered + "_momentum" * (momentum is not None),
        against_int8="centered RMSprop, which subtracts two close moments" if centered else None,
    )
    return optimizer(
        rule,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        decay=decay,
        eps=eps,
        momentum=momentum,
    )
