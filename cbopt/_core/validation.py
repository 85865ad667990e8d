"""Checks of hyperparameters. A concrete value is checked at once; a traced one passes."""

import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.rounding import is_narrow


class Range(NamedTuple):
    """The finite numbers that a hyperparameter accepts."""

    wording: str
    holds: Callable[[float], bool]


INT32_MAX = 2**31 - 1

POSITIVE = Range("positive and finite", lambda x: x > 0)
NEGATIVE = Range("negative and finite", lambda x: x < 0)
NONNEGATIVE = Range("nonnegative and finite", lambda x: x >= 0)
DECAY = Range("in [0, 1)", lambda x: 0 <= x < 1)
FRACTION = Range("in [0, 1]", lambda x: 0 <= x <= 1)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def check(allowed: Range, **values: Any) -> None:
    """Raises a `ValueError` for the first concrete value that is no number in `allowed`."""
    for name, value in values.items():
        is_real = isinstance(value, numbers.Real | jax.Array | np.ndarray | np.generic)
        if not is_real or isinstance(value, bool) or np.shape(value) != ():
            raise ValueError(f"{name} must be a single number, {allowed.wording}; got {value!r}.")
        # Half precision rounds a decay of 0.999 to 1, and float16 an ε of 1e-8 to 0.
        is_half = allowed == POSITIVE and getattr(value, "dtype", None) == jnp.float16
        if is_half or (allowed in (DECAY, FRACTION) and is_narrow(value)):
            raise ValueError(
                f"{name} is {jnp.result_type(value).name}, which is too coarse for it. Give it in "
                "float32: under optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
            )
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"{name} must be {allowed.wording}; got an integer beyond any float.")
        if not is_traced(value) and not (np.isfinite(float(value)) and allowed.holds(float(value))):
            raise ValueError(f"{name} must be {allowed.wording}; got {value}.")


def check_schedule(allowed: Range, **values: Any) -> None:
    """As `check`, except that a schedule passes."""
    check(allowed, **{name: value for name, value in values.items() if not callable(value)})


def check_choice(choices: tuple[Any, ...], **values: Any) -> None:
    """Raises a `ValueError` for the first value that is none of `choices`."""
    for name, value in values.items():
        if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}; got {value!r}.")


def check_flag(**values: Any) -> None:
    """Raises a `ValueError` for the first value that is no Python bool."""
    check_choice((True, False), **values)


def check_static_int(minimum: int, **values: Any) -> None:
    """Raises a `ValueError` unless each value is a Python integer of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, jax.Array):
            raise ValueError(
                f"{name} shapes the compiled program, so it must be a Python int, not an array. "
                f"Under optax.inject_hyperparams, pass static_args=({name!r},)."
            )
        if (
            not isinstance(value, numbers.Integral)
            or isinstance(value, bool)
            or int(value) < minimum
        ):
            raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_count(minimum: int, **values: Any) -> None:
    """As `check_static_int`, for a number that meets the int32 counters of a state."""
    check_static_int(minimum, **values)
    for name, value in values.items():
        if value > INT32_MAX:
            raise ValueError(
                f"{name} must be at most {INT32_MAX}, since counters are int32; got {value}."
            )


def real(value: Any) -> Any:
    """A checked hyperparameter, as a number that goes with any array of floats."""
    return jnp.asarray(value, jnp.float32) if is_traced(value) else float(value)
