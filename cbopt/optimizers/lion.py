"""Lion: the sign of an interpolated momentum."""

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
    check,
)
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.numerics import add_scaled
from cbopt.optimizers.rule import Rule, Slots, full_slots


class LionState(NamedTuple):
    """The state of `lion`.

    Attributes:
        count: the number of steps taken.
        mu: the running mean of the gradients, like the parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


class Coefficients(NamedTuple):
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    learning_rate: Scalar
    weight_decay: Scalar | None


def _coefficients(
    t: jax.Array, learning_rate: Scalar, weight_decay: Scalar | None, b1: Scalar, b2: Scalar
) -> Coefficients:
    return Coefficients(b1, 1 - b1, b2, 1 - b2, learning_rate, weight_decay)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    direction = jnp.sign(c.b1 * slots["mu"] + c.one_minus_b1 * grad)
    mu = c.b2 * slots["mu"] + c.one_minus_b2 * grad
    return -c.learning_rate * add_scaled(direction, c.weight_decay, param), {"mu": mu}


LION = Rule(LionState, full_slots(mu=True), _coefficients, _update, kernel="lion")


def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    *,
    weight_decay: Scalar = 0.0,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Lion.

    The rule, with sign(0) = 0::

        θ ← (1 − ηλ)θ − η·sign(β₁m + (1 − β₁)g)
        m ← β₂m + (1 − β₂)g

    Args:
        learning_rate: η, a number or a schedule.
        b1: β₁.
        b2: β₂.
        weight_decay: λ.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.lion(0.1), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.9, -1.9]

    Reference:
        Chen et al., Symbolic Discovery of Optimization Algorithms, 2023.
    """
    check(DECAY, b1=b1, b2=b2)
    return optimizer(
        LION,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        b1=b1,
        b2=b2,
    )
