"""The ReLU network that both problems train."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cbopt.units.declare import Axis, Units

Params = list[dict[str, jax.Array]]


def init(key: jax.Array, widths: Sequence[int]) -> Params:
    """Kaiming's uniform weights, with gain 1 in the output layer, and zero biases."""
    layers = []
    for index, shape in enumerate(itertools.pairwise(widths)):
        is_output = index == len(widths) - 2
        draw = jax.nn.initializers.variance_scaling(1 if is_output else 2, "fan_in", "uniform")
        kernel = draw(jax.random.fold_in(key, index), shape)
        layers.append({"kernel": kernel, "bias": jnp.zeros(shape[1])})
    return layers


def apply(params: Params, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The output, and each hidden layer's activations."""
    hidden = {}
    for index, layer in enumerate(params[:-1]):
        x = hidden[f"hidden{index}"] = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"], hidden


def units(widths: Sequence[int]) -> dict[str, Units]:
    return {
        f"hidden{index}": Units(
            incoming=[Axis(f"{index}/kernel", 1)],
            outgoing=[Axis(f"{index + 1}/kernel", 0)],
            attached=[Axis(f"{index}/bias", 0)],
        )
        for index in range(len(widths) - 2)
    }
