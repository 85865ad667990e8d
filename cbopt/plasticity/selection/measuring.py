"""The signals that come from weights and gradients, not from activations."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from cbopt._core.storage import scaled
from cbopt.plasticity.reset import noise
from cbopt.plasticity.selection.records import Measure
from cbopt.plasticity.shards import Shard
from cbopt.plasticity.spans import unit_magnitudes, unit_sums
from cbopt.plasticity.step import Step
from cbopt.units.layout import Group


def of_weights(
    group: Group, weight: Callable[[str], jax.Array], shards: Mapping[str, Shard], seed: jax.Array
) -> Measure:
    def measure(signal: str) -> jax.Array:
        if signal == "noise":
            return noise.uniform(seed, jnp.zeros(group.shape)) / 2 + 0.5
        spans = group.outgoing if signal == "outgoing" else group.incoming
        return unit_magnitudes(spans, weight, shards)

    return measure


def of_step(group: Group, step: Step, seed: jax.Array) -> Measure:
    def grad(path: str) -> jax.Array:
        array, factor = step.factored_grad(path)
        return scaled(factor, array.astype(jnp.float32))

    def product(path: str) -> jax.Array:
        return step.old[path].astype(jnp.float32) * grad(path)

    def measure(signal: str) -> jax.Array:
        if signal == "gradient":
            return unit_magnitudes(group.incoming, grad, step.shards)
        if signal == "outgoing_gradient":
            return jnp.abs(unit_sums(group.outgoing, product, step.shards))
        return of_weights(group, step.weight, step.shards, seed)(signal)

    return measure
