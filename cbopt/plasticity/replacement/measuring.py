"""The signals that come from weights and gradients, not from activations."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from cbopt._core.storage import scaled, widen
from cbopt.plasticity.replacement.records import Measure
from cbopt.plasticity.reset import noise
from cbopt.plasticity.shards import Shard
from cbopt.plasticity.spans import unit_magnitudes, unit_sums
from cbopt.plasticity.step import Step
from cbopt.units.layout import Group, Span

Tensor = Callable[[str], jax.Array]
_OUTGOING = ("activity", "outgoing", "outgoing_gradient", "step")


def of_weights(
    group: Group, weight: Tensor, shards: Mapping[str, Shard], seed: jax.Array
) -> Measure:
    def measure(signal: str) -> jax.Array:
        if signal == "noise":
            return noise.uniform(seed, jnp.zeros(group.shape)) / 2 + 0.5
        return unit_magnitudes(_spans(group, signal), weight, shards)

    return measure


def of_step(group: Group, step: Step, seed: jax.Array) -> Measure:
    def measure(signal: str) -> jax.Array:
        if signal == "noise":
            return of_weights(group, step.weight, step.shards, seed)(signal)
        return _summed(group, signal, _tensor(step, signal), step.shards)

    return measure


def of_stack(groups: Sequence[Group], step: Step, signal: str) -> jax.Array:
    """One signal of equal groups, from stacks of their tensors."""
    first, tensor = groups[0], _tensor(step, signal)
    stacks = {
        spans[0].path: jnp.stack([tensor(span.path) for span in spans])
        for spans in zip(*(_spans(group, signal) for group in groups), strict=True)
    }
    return jax.vmap(lambda own: _summed(first, signal, own.__getitem__, step.shards))(stacks)


def _spans(group: Group, signal: str) -> Sequence[Span]:
    return group.outgoing if signal in _OUTGOING else group.incoming


def _tensor(step: Step, signal: str) -> Tensor:
    def grad(path: str) -> jax.Array:
        array, factor = step.factored_grad(path)
        return scaled(factor, array.astype(jnp.float32))

    def product(path: str) -> jax.Array:
        return step.old[path].astype(jnp.float32) * grad(path)

    def change(path: str) -> jax.Array:
        return widen(step.weight(path)) - widen(step.old[path])

    tensors = {"activity": grad, "gradient": grad, "outgoing_gradient": product, "step": change}
    return tensors.get(signal, step.weight)


def _summed(group: Group, signal: str, tensor: Tensor, shards: Mapping[str, Shard]) -> jax.Array:
    if signal == "outgoing_gradient":
        return jnp.abs(unit_sums(group.outgoing, tensor, shards))
    return unit_magnitudes(_spans(group, signal), tensor, shards)
