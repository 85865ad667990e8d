"""Where the weights of a replaced unit come from."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.leaves import working_dtype
from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt._core.storage import widen
from cbopt._core.tree_reading import read_tree
from cbopt._core.trees import is_function
from cbopt.plasticity.reset import noise
from cbopt.plasticity.shards import Shard, put
from cbopt.units.layout import Group, Span

Initial = PyTree | jax.nn.initializers.Initializer
_MOST_GAIN = 2.0  # He's initializer has √2, and the others less.


class Spread(NamedTuple):
    """A tensor's initial distribution. Each field has length 1 on all but the stack axes.

    Attributes:
        mean: the mean, which is exactly the value if the tensor was constant.
        std: the standard deviation.
    """

    mean: jax.Array
    std: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedSpread:
    """A `Spread` in a table of many. Its offset is data, so equal tensors share their code."""

    table: Any
    offset: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def read(self) -> Spread:
        both = jax.lax.dynamic_slice_in_dim(self.table, self.offset, math.prod(self.shape), 1)
        return Spread(*both.reshape(2, *self.shape))


def packed(spreads: Iterable[Spread]) -> jax.Array | None:
    """The table: a row of means, and one of deviations."""
    if not (spreads := list(spreads)):
        return None
    dtype = working_dtype(spreads)
    rows = ([x.astype(dtype).ravel() for x in row] for row in zip(*spreads, strict=True))
    return jnp.stack([jnp.concatenate(row) for row in rows])


def check_source(fresh: PyTree | None, initial: Initial | None) -> None:
    if fresh is not None and initial is not None:
        raise ValueError("Give fresh, for the new weights themselves, or initial, not both.")


def state_key(path: str) -> str:
    """`path` as a checkpoint key. orbax confuses a key `a.b` with `b` inside `a`."""
    return path.replace("%", "%25").replace(".", "%2E")


def measure(weight: jax.Array, stack: Iterable[int] = ()) -> Spread:
    weight = widen(jnp.asarray(weight))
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
    return mean + math.sqrt(3) * std * noise.uniform(seed, like, shard).astype(std.dtype)


def counterpart(tree: Mapping[str, Any], label: str, path: str, shape: tuple[int, ...]) -> Any:
    """The tensor at `path` in another initialisation, which the user gave as `label`."""
    if path not in tree or jnp.shape(tree[path]) != shape:
        raise ValueError(
            f"{label} needs an array of shape {shape} at {path!r}; its nearest paths are "
            f"{nearest(path, tree)}. Pass a tree like the parameters, such as another "
            "initialisation of the same model."
        )
    return tree[path]


def copy_of(fresh: Mapping[str, Any], path: str, weight: jax.Array) -> jax.Array:
    # The sum is a new buffer, sharded like the parameter.
    values = counterpart(fresh, "fresh", path, weight.shape)
    return jnp.zeros_like(weight) + jnp.asarray(values, weight.dtype)


def source_shapes(groups: Mapping[str, Group]) -> dict[str, tuple[int, ...]]:
    """By state key, the tensors that `remember` keeps something for, and their spreads' shapes."""
    spans = (span for group in groups.values() for span in group.incoming + group.attached)
    return {
        state_key(span.path): tuple(n if a in span.stack else 1 for a, n in enumerate(span.shape))
        for span in spans
        if span.init is None
    }


def remember(
    groups: Mapping[str, Group],
    weights: Mapping[str, Any],
    fresh: PyTree | None,
    initial: Initial | None,
    seed: jax.Array,
) -> dict[str, Spread | jax.Array]:
    """What `draw` needs of each tensor: its spread, or its copy in the fresh model."""
    is_initializer = is_function(initial)
    copies, scales = leaves_by_path(fresh), leaves_by_path(initial)
    sources: dict[str, Spread | jax.Array] = {}
    for group in groups.values():  # Where groups share a tensor, the last one's stack counts.
        for span in (span for span in group.incoming + group.attached if span.init is None):
            weight = weights[span.path]
            if fresh is not None:
                sources[state_key(span.path)] = copy_of(copies, span.path, weight)
                continue
            if is_initializer and span in group.incoming:
                weight = _initialised(span, initial, noise.as_key(seed), weight.dtype)  # type: ignore[arg-type]
            elif initial is not None and not is_initializer:
                weight = counterpart(scales, "initial", span.path, span.shape)
            spread = measure(weight, span.stack)
            if weight is weights[span.path] and (initial is None or is_initializer):
                spread = _untrained(spread, span, group, weights)
            sources[state_key(span.path)] = spread
    return sources


def _untrained(spread: Spread, span: Span, group: Group, weights: Mapping[str, Any]) -> Spread:
    """The usual start in place of `spread`, if the weights are larger than initializers make them.

    `init` may have got trained weights. A unit drawn like those would be born dead or saturated.
    """
    if span.multiplies:
        return spread
    is_incoming = span in group.incoming
    judged = span if is_incoming else group.incoming[0]
    incoming = spread if is_incoming else measure(weights[judged.path], judged.stack)
    is_large = _looks_trained(incoming, _fan_in(judged))
    by_copy = jnp.moveaxis(is_large, judged.stack, range(len(judged.stack)))
    by_copy = by_copy.reshape(span.stack_shape + (1,) * (len(span.shape) - len(span.stack)))
    is_trained = jnp.moveaxis(by_copy, range(len(span.stack)), span.stack) & (spread.std > 0)
    usual = 0.0, _fan_in(span) ** -0.5 if is_incoming else 0.0
    return Spread(*(jnp.where(is_trained, *pair) for pair in zip(usual, spread, strict=True)))


def layer_spreads(params: PyTree, weights: Mapping[str, jax.Array]) -> dict[str, Spread]:
    """`measure` by state key, with the usual start for what is plainly a trained layer's matrix."""
    shown, spreads = read_tree(params), {}
    for path, weight in weights.items():
        spread, matrix = measure(weight), shown[path].matrix
        if matrix and matrix.role != "embedding" and not shown[path].doubts:
            fan_in = matrix.fans(weight.shape)[0]
            pairs = zip((0.0, fan_in**-0.5), spread, strict=True)
            spread = Spread(*[jnp.where(_looks_trained(spread, fan_in), *pair) for pair in pairs])
        spreads[state_key(path)] = spread
    return spreads


def _looks_trained(spread: Spread, fan_in: int) -> jax.Array:
    # Training leaves the mean near zero. Weights far from it were put there on purpose.
    return (spread.std**2 * fan_in > _MOST_GAIN**2) & (jnp.abs(spread.mean) < spread.std)


def _fan_in(span: Span) -> int:
    return math.prod(span.shape) // math.prod(span.stack_shape) // span.shape[span.axis]


def draw(
    span: Span,
    is_incoming: bool,
    source: Any,
    seed: jax.Array,
    like: jax.Array,
    shard: Shard,
) -> jax.Array:
    """Fresh values for the whole tensor, of which the caller keeps the replaced units'.

    `source` is what `remember` has kept for the tensor, if anything.

    A new unit's outgoing weights are zero. If its incoming weights or its scale were zero too,
    neither would ever get a gradient, so where those began at zero they take the usual start.
    """
    usual = (0.0, _fan_in(span) ** -0.5) if is_incoming else (1.0, 0.0) if span.multiplies else None
    if span.init is not None:
        values = shard.local(_initialised(span, span.init, noise.as_key(seed), like.dtype))
        source = put(True, values, widen(like))  # sharded like the tensor
    if isinstance(source, PackedSpread):
        source = Spread(*(x.astype(widen(like).dtype) for x in source.read()))
        if usual:
            is_zero = (source.mean == 0) & (source.std == 0)
            source = Spread(
                *(jnp.where(is_zero, *pair) for pair in zip(usual, source, strict=True))
            )
        return draw_like(source, seed, like, shard)
    assert source is not None
    if not usual:
        return source
    within_copy = tuple(axis for axis in range(source.ndim) if axis not in span.stack)
    is_zero = shard.max(jnp.abs(source), within_copy) == 0
    return put(
        is_zero, usual[0] + math.sqrt(3) * usual[1] * noise.uniform(seed, like, shard), source
    )


def _initialised(
    span: Span, init: jax.nn.initializers.Initializer, key: jax.Array, dtype: Any
) -> jax.Array:
    # Each copy in a stack is drawn apart, so that the stack does not count towards the fans.
    shape = tuple(n for axis, n in enumerate(span.shape) if axis not in span.stack)
    keys = jax.random.split(key, math.prod(span.stack_shape))
    copies = jax.vmap(lambda key: init(key, shape, widen(jnp.zeros((), dtype)).dtype))(keys)
    if copies.shape[1:] != shape:
        raise ValueError(
            f"An Axis's init was asked for shape {shape} and returned "
            f"{copies.shape[1:]}. It must be a function of (key, shape, dtype)."
        )
    return jnp.moveaxis(
        copies.reshape(*span.stack_shape, *shape), range(len(span.stack)), span.stack
    )
