"""LAMB: AdamW's step, scaled to the norm of each tensor."""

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
from cbopt.optimizers.numerics import add_scaled, bias_correction, norm, sqrt
from cbopt.optimizers.rule import Rule, Slots, full_slots


class LAMBState(NamedTuple):
    """The state of `lamb`.

    Attributes:
        count: the number of steps taken.
        mu: the running mean of the gradients, like the parameters.
        nu: the running mean of their squares.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


class Coefficients(NamedTuple):
    b1: Scalar
    one_minus_b1: Scalar
    b2: Scalar
    one_minus_b2: Scalar
    correction: Scalar
    eps: Scalar
    weight_decay: Scalar | None
    learning_rate: Scalar
    use_trust_ratio: bool


def _coefficients(
    t: jax.Array,
    learning_rate: Scalar,
    weight_decay: Scalar | None,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    use_trust_ratio: bool,
) -> Coefficients:
    root = jnp.sqrt(bias_correction(b2, t))
    moments = (b1, 1 - b1, b2, 1 - b2, root / bias_correction(b1, t), eps * root)
    return Coefficients(*moments, weight_decay, learning_rate, use_trust_ratio)


def direction(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    """The direction u, before the learning rate and the trust ratio, and the new moments."""
    mu = c.b1 * slots["mu"] + c.one_minus_b1 * grad
    nu = c.b2 * slots["nu"] + c.one_minus_b2 * jnp.square(grad)
    adaptive = c.correction * mu / (sqrt(nu) + c.eps)
    return add_scaled(adaptive, c.weight_decay, param), {"mu": mu, "nu": nu}


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    u, slots = direction(c, param, grad, slots)
    if not c.use_trust_ratio:
        return -c.learning_rate * u, slots
    param_norm, u_norm = norm(param), norm(u)
    is_defined = (param_norm > 0) & (u_norm > 0)
    ratio = jnp.where(is_defined, param_norm, 1) / jnp.where(is_defined, u_norm, 1)
    return -(c.learning_rate * ratio) * u, slots


LAMB = Rule(
    LAMBState,
    full_slots(mu=True, nu=True),
    _coefficients,
    _update,
    kernel="lamb",
    reads_params=True,
    is_entrywise=False,
)


def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    *,
    weight_decay: Scalar = 0.0,
    use_trust_ratio: bool = True,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """LAMB.

    The rule, with the moments m̂ and v̂ of `adam` and norms over each whole tensor::

        u = m̂ / (√v̂ + ε) + λθ
        r = ‖θ‖ / ‖u‖, or 1 if either norm is 0
        θ ← θ − η·r·u

    Args:
        learning_rate: η, a number or a schedule.
        b1: β₁.
        b2: β₂.
        eps: ε.
        weight_decay: λ.
        use_trust_ratio: False sets r = 1, which is AdamW.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.lamb(0.1), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.8419, -1.8419]

    Reference:
        You et al., Large Batch Optimization for Deep Learning: Training BERT in 76 minutes, 2020.
    """
    check(DECAY, b1=b1, b2=b2)
    check(POSITIVE, eps=eps)
    check_flag(use_trust_ratio=use_trust_ratio)
    return optimizer(
        LAMB,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        b1=b1,
        b2=b2,
        eps=eps,
        use_trust_ratio=use_trust_ratio,
    )
