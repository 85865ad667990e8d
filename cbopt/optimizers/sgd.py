"""Stochastic gradient descent, with momentum, dampening and Nesterov's look-ahead."""

from typing import NamedTuple

import jax
import optax
from jax.typing import DTypeLike

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    FRACTION,
    check,
    check_flag,
    is_traced,
)
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.numerics import add_scaled
from cbopt.optimizers.rule import Rule, Slots, full_slots


class SGDState(NamedTuple):
    """The state of `sgd`.

    Attributes:
        count: the number of steps taken.
        trace: the momentum buffer, like the parameters. None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    trace: PyTree


class Coefficients(NamedTuple):
    learning_rate: Scalar
    weight_decay: Scalar | None
    momentum: Scalar | None
    gradient_weight: Scalar
    nesterov: bool


def _coefficients(
    t: jax.Array,
    learning_rate: Scalar,
    weight_decay: Scalar | None,
    momentum: Scalar | None,
    dampening: Scalar,
    nesterov: bool,
) -> Coefficients:
    is_undamped = isinstance(dampening, float) and dampening == 0
    weight = 1.0 if is_undamped else 1 - dampening * (t > 1).astype(t.dtype)
    return Coefficients(learning_rate, weight_decay, momentum, weight, nesterov)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    direction = grad = add_scaled(grad, c.weight_decay, param)
    if c.momentum is not None:
        trace = c.momentum * slots["trace"] + c.gradient_weight * grad
        direction = grad + c.momentum * trace if c.nesterov else trace
        slots = {"trace": trace}
    return -c.learning_rate * direction, slots


# No kernel: XLA already makes one pass of this, and fuses it with the making of the gradient.
PLAIN = Rule(SGDState, full_slots(), _coefficients, _update)
WITH_MOMENTUM = Rule(SGDState, full_slots(trace=True), _coefficients, _update, kernel="momentum")


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    *,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient descent.

    The rule, with b ← g at the first step::

        g ← g + λθ
        b ← μb + (1 − τ)g
        θ ← θ − η·d,   d = g without momentum, b with it, g + μb with `nesterov`

    Args:
        learning_rate: η, a number or a schedule.
        momentum: μ. None keeps no buffer.
        nesterov: whether to look ahead along the buffer.
        dampening: τ.
        weight_decay: λ, added to the gradient.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.sgd(0.1, momentum=0.9), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.95, -1.6]

    Reference:
        Sutskever et al., On the importance of initialization and momentum in deep learning, 2013.
    """
    check(FRACTION, dampening=dampening)
    check_flag(nesterov=nesterov)
    if momentum is not None:
        check(FRACTION, momentum=momentum)
    elif nesterov or (not is_traced(dampening) and dampening != 0):
        raise ValueError("nesterov and dampening act on the momentum buffer: set momentum too.")
    return optimizer(
        PLAIN if momentum is None else WITH_MOMENTUM,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
    )
