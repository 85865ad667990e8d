"""The schedules that optax lacks. Each maps the count of steps taken, from 0, to a value."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.validation import NONNEGATIVE, POSITIVE, check, check_choice, check_schedule

__all__ = ["combine", "lr_coupled", "noam", "periodic_cosine"]


def noam(factor: float = 1.0, *, model_size: int = 512, warmup_steps: int = 4000) -> optax.Schedule:
    """A linear warm-up, then decay with the inverse square root of the step.

    The value is F / √D · min(1 / √n, n / W^1.5), with n = count + 1.

    Args:
        factor: F.
        model_size: D, the model's width.
        warmup_steps: W, the step with the highest value.

    Examples:
        >>> import cbopt
        >>> float(cbopt.schedules.noam(model_size=16, warmup_steps=4)(3))
        0.125

    Reference:
        Vaswani et al., Attention Is All You Need, 2017.
    """
    check(NONNEGATIVE, factor=factor)
    check(POSITIVE, model_size=model_size, warmup_steps=warmup_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        n = jnp.asarray(count, float) + 1  # As a float, since a saturated count would wrap.
        return factor * model_size**-0.5 * jnp.minimum(n**-0.5, n * warmup_steps**-1.5)

    return schedule


def periodic_cosine(init_value: float, decay_steps: int, end_value: float = 0.0) -> optax.Schedule:
    """A cosine that climbs again after its decay, as in Burn and torch. optax's stays down.

    The value is η₁ + (η₀ − η₁)(1 + cos(π·count / T)) / 2, with period 2T.

    Args:
        init_value: η₀.
        decay_steps: T.
        end_value: η₁.

    Examples:
        >>> import cbopt
        >>> schedule = cbopt.schedules.periodic_cosine(1.0, 10)
        >>> [round(float(schedule(count)), 4) for count in (0, 5, 10, 20)]
        [1.0, 0.5, 0.0, 1.0]

    Reference:
        Loshchilov and Hutter, SGDR: Stochastic Gradient Descent with Warm Restarts, 2017.
    """
    check(NONNEGATIVE, init_value=init_value, end_value=end_value)
    check(POSITIVE, decay_steps=decay_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        # The remainder comes first: float32 would lose the phase of a large count.
        phase = jnp.asarray(jnp.remainder(count, 2 * decay_steps), float) / decay_steps
        return end_value + (init_value - end_value) * (1 + jnp.cos(jnp.pi * phase)) / 2

    return schedule


def combine(
    *schedules: optax.ScalarOrSchedule, reduction: Literal["product", "sum", "mean"] = "product"
) -> optax.Schedule:
    """Several schedules at once. For one after another, use `optax.join_schedules`.

    Args:
        *schedules: schedules or numbers, all read at the same count.
        reduction: how their values become one.

    Examples:
        >>> import cbopt, optax
        >>> float(cbopt.schedules.combine(optax.linear_schedule(0.0, 1.0, 10), 0.5)(5))
        0.25
    """
    check_choice(("product", "sum", "mean"), reduction=reduction)
    if not schedules:
        raise ValueError("combine needs at least one schedule.")
    check_schedule(NONNEGATIVE, **{f"schedules[{i}]": x for i, x in enumerate(schedules)})

    def schedule(count: ArrayLike) -> jax.Array:
        values = [_at(member, count) for member in schedules]
        total = jnp.asarray(math.prod(values) if reduction == "product" else sum(values))
        return total / len(values) if reduction == "mean" else total

    return schedule


def lr_coupled(
    rate: optax.ScalarOrSchedule,
    learning_rate: optax.ScalarOrSchedule,
    base_learning_rate: float,
    group_scale: optax.ScalarOrSchedule = 1.0,
    power: float = 1.0,
) -> optax.Schedule:
    """A replacement rate that follows the learning rate, as in burn_dragon.

    A new unit needs a learning rate to grow with, so replacement should slow down when learning
    does. The value is ρ·(max(0, η / η₀)·max(0, s))ᴾ. It can exceed ρ, and 0⁰ is 1.

    Args:
        rate: ρ, the replacement rate at the base learning rate.
        learning_rate: η, the optimizer's schedule.
        base_learning_rate: η₀.
        group_scale: s, the factor on the learning rate of the units' own parameters.
        power: P.

    Examples:
        >>> import cbopt, optax
        >>> learning_rate = optax.linear_schedule(1.0, 0.0, 100)
        >>> float(cbopt.schedules.lr_coupled(1.0, learning_rate, 1.0, group_scale=0.5)(50))
        0.25
    """
    check_schedule(NONNEGATIVE, rate=rate, learning_rate=learning_rate, group_scale=group_scale)
    check(POSITIVE, base_learning_rate=base_learning_rate)
    check(NONNEGATIVE, power=power)

    def schedule(count: ArrayLike) -> jax.Array:
        ratio = jnp.maximum(0, _at(learning_rate, count) / base_learning_rate)
        return _at(rate, count) * (ratio * jnp.maximum(0, _at(group_scale, count))) ** power

    return schedule


def _at(value: optax.ScalarOrSchedule, count: ArrayLike) -> jax.Array:
    return jnp.asarray(value(count) if callable(value) else value, float)
