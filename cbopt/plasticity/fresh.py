"""Where the weights of a replaced unit come from."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.meshes import replicated
from cbopt._core.paths import nearest
from cbopt.plasticity import noise
from cbopt.plasticity.shards import Shard
from cbopt.units.layout import Span


class Spread(NamedTuple):
    """A tensor's initial distribution. Each field has length 1 on all but the stack axes.

    Attributes:
        mean: the mean, which is exactly the value if the tensor was constant.
        std: the standard deviation.
    """

    mean: jax.Array
    std: jax.Array


def state_key(path: str) -> str:
    """`path` as a checkpoint key. orbax confuses a key `a.b` with `b` inside `a`."""
    return path.replace("%", "%25").replace(".", "%2E")


def measure(weight: jax.Array, stack: Iterable[int] = ()) -> Spread:
    weight = jnp.asarray(weight, jnp.promote_types(weight.dtype, jnp.float32))
    axes = tuple(set(range(weight.ndim)) - set(stack))
    low, high, mean, std = (
        replicated(statistic(weight, axes, keepdims=True))
        for statistic in (jnp.min, jnp.max, jnp.mean, jnp.std)
    )
    return Spread(jnp.where(low == high, low, mean), jnp.where(low == high, 0, std))


def draw_like(
    spread: Spread, seed: jax.Array, like: jax.Array, shard: Shard | None = None
) -> jax.Array:
    """Uniform values with the mean and variance of `spread`."""
    mean, std = spread if shard is None else map(shard.local, spread)
    return mean + math.sqrt(3) * std * noise.uniform(seed, like, shard)


def remember(
    spans: Iterable[Span], weights: Mapping[str, Any], fresh: Mapping[str, Any] | None
) -> dict[str, Spread | jax.Array]:
    """What `draw` needs of each tensor: its spread, or its copy in the fresh model."""
    sources: dict[str, Spread | jax.Array] = {}
    for span in spans:
        if span.init is not None:
            continue
        weight = weights[span.path]
        if fresh is None:
            sources[state_key(span.path)] = measure(weight, span.stack)
            continue
        if span.path not in fresh or jnp.shape(fresh[span.path]) != span.shape:
            raise ValueError(
                f"fresh needs an array of shape {span.shape} at {span.path!r}; its nearest paths "
                f"are {nearest(span.path, fresh)}. Pass a tree like the parameters, such as "
                "another initialisation of the same model."
            )
        # The sum is a new buffer, sharded like the parameter.
        copy = jnp.zeros_like(weight) + jnp.asarray(fresh[span.path], weight.dtype)
        sources[state_key(span.path)] = copy
    return sources


def check_sources(spans: Iterable[Span], sources: Mapping[str, Any], copies: bool) -> None:
    """Raises unless `remember` made `sources` for these spans, and with or without `copies`."""
    expected = {state_key(span.path): not copies for span in spans if span.init is None}
    if {key: isinstance(source, Spread) for key, source in sources.items()} != expected:
        raise ValueError(
            "The state was made for other fresh weights: fresh=, an Axis(init=) or a group's "
            "tensors have changed. Start from "
            "tx.init(params)._replace(inner_state=state.inner_state)."
        )


def draw(
    span: Span, sources: Mapping[str, Any], seed: jax.Array, like: jax.Array, shard: Shard
) -> jax.Array:
    """Fresh values for the whole tensor, of which the caller keeps the replaced units'."""
    if span.init is not None:
        return shard.local(_initialised(span, span.init, noise.as_key(seed), like.dtype))
    source = sources[state_key(span.path)]
    return draw_like(source, seed, like, shard) if isinstance(source, Spread) else source


def _initialised(
    span: Span, init: jax.nn.initializers.Initializer, key: jax.Array, dtype: Any
) -> jax.Array:
    # Each copy in a stack is drawn apart, so that the stack does not count towards the fans.
    shape = tuple(n for axis, n in enumerate(span.shape) if axis not in span.stack)
    keys = jax.random.split(key, math.prod(span.stack_shape))
    copies = jax.vmap(lambda key: init(key, shape, jnp.promote_types(dtype, jnp.float32)))(keys)
    if copies.shape[1:] != shape:
        raise ValueError(
            f"The init of {span.path!r} was asked for shape {shape} and returned "
            f"{copies.shape[1:]}. It must be a function of (key, shape, dtype)."
        )
    return jnp.moveaxis(
        copies.reshape(*span.stack_shape, *shape), range(len(span.stack)), span.stack
    )
