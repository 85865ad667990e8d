"""Utilities: formulas that rate units. Each names the signals that it reads as its arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from cbopt.plasticity.replacement.typical import typical

# Read at every sampled step, and averaged.
ACTIVATION_SIGNALS = ("mean", "magnitude", "deviation", "active")
AVERAGED_SIGNALS = (*ACTIVATION_SIGNALS, "gradient", "outgoing_gradient")
# Read when a replacement is due.
WEIGHT_SIGNALS = ("incoming", "outgoing")
SIGNALS = (*AVERAGED_SIGNALS, *WEIGHT_SIGNALS, "noise")


def _over(x: jax.Array, incoming: jax.Array) -> jax.Array:
    return x / jnp.maximum(incoming, 1e-6)


def _centered(
    mean: jax.Array, magnitude: jax.Array, incoming: jax.Array, outgoing: jax.Array
) -> jax.Array:
    excess = magnitude - jnp.abs(mean)
    # For a non-negative unit the two averages differ by rounding alone, which must not rank it.
    return _over(jnp.where(excess > 1e-5 * magnitude, excess, 0) * outgoing, incoming)


def _response(gradient: jax.Array, outgoing: jax.Array) -> jax.Array:
    """How much a unit still responds to its inputs, as a share of its group's mean.

    The gradient of the incoming weights is the activation's slope times the outgoing weights. Over
    those weights it is small for a dead ReLU and a saturated tanh, but not for a young unit. The
    divisor is at most the group's mean, so that a unit which carries much is spared.
    """
    carried = jnp.minimum(outgoing, typical(outgoing, outgoing > 0))
    slope = jnp.where(carried > 0, gradient / carried, 0)
    usual = typical(slope)
    # A group that gets no gradient at all is out of use, like the head of another task.
    return jnp.where(slope.max(-1, keepdims=True) > 1e-30, slope / jnp.maximum(usual, 1e-30), 1)


def _variation(deviation: jax.Array, magnitude: jax.Array, outgoing: jax.Array) -> jax.Array:
    # The magnitude breaks ties where nothing has varied yet, as after one reading of one example.
    return (deviation + 1e-3 * magnitude) * outgoing


UTILITIES: dict[str, Callable[..., jax.Array]] = {
    "variation": _variation,
    "contribution": lambda magnitude, outgoing: magnitude * outgoing,
    "zero_contribution": lambda deviation, outgoing: deviation * outgoing,
    "adaptable_contribution": lambda deviation, incoming, outgoing: _over(
        deviation * outgoing, incoming
    ),
    "feature_by_input": lambda deviation, incoming: _over(deviation, incoming),
    "weight": lambda outgoing: outgoing,
    "adaptation": lambda incoming: _over(jnp.ones_like(incoming), incoming),
    "random": lambda noise: noise,
    "centered": _centered,
    "activation": lambda magnitude: magnitude,
    "gradient": lambda gradient: gradient,
    "outgoing_gradient": lambda outgoing_gradient: outgoing_gradient,
    "response": _response,
}


class Utility(NamedTuple):
    """A formula, and the names of the signals that it reads."""

    formula: Callable[..., jax.Array]
    signals: tuple[str, ...]

    def reads(self, among: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in among if name in self.signals)

    def __call__(self, signals: Mapping[str, jax.Array]) -> jax.Array:
        value = self.formula(**{name: signals[name] for name in self.signals})
        shape = signals[self.signals[0]].shape
        if jnp.shape(value) != shape:
            raise ValueError(
                f"utility must return one value for each unit, of shape {shape} like its "
                f"arguments; got shape {jnp.shape(value)}."
            )
        return jnp.asarray(value, jnp.float32)


def parse(utility: str | Callable[..., jax.Array]) -> Utility:
    formula = UTILITIES.get(utility) if isinstance(utility, str) else utility
    if not callable(formula):
        raise ValueError(
            f"utility must be a function or one of {', '.join(map(repr, UTILITIES))}; "
            f"got {utility!r}."
        )
    arguments = inspect.signature(formula).parameters
    unknown = [n for n, p in arguments.items() if n not in SIGNALS and p.default is p.empty]
    signals = tuple(name for name in arguments if name in SIGNALS)
    if unknown or not signals:
        raise ValueError(
            f"A utility function names the signals that it reads as its arguments, from "
            f"{', '.join(SIGNALS)}; got ({', '.join(arguments)}). For example: "
            "lambda magnitude, outgoing: magnitude * outgoing."
        )
    return Utility(formula, signals)
