"""How far a network's weights have grown, also before `init` saw them."""

import math
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree
from cbopt._core.storage import widen
from cbopt._core.tree_reading import read_tree
from cbopt.plasticity.step import Step, Tensors


def growth_since(step: Step, anchors: Tensors) -> jax.Array:
    """The matrices' norms over those of their anchors.

    A layer that began tiny must grow, so an anchor's norm counts as at least an orthogonal one's.
    """
    squares = []
    for path, anchor in anchors.items():
        shape = step.shards[path].whole_shape
        if len(shape) > 1 and path in step.grads and path not in step.frozen:
            now, first = (total(step, path, widen(x) ** 2) for x in (step.old[path], anchor))
            least = min(max(shape), math.prod(shape) // max(shape))
            squares.append(now / jnp.maximum(first, least))
    return jax.lax.stop_gradient(_overall(squares))


def before_growth(
    params: PyTree, weights: Tensors, outputs: Collection[str]
) -> tuple[Tensors, jax.Array]:
    """Anchors for these weights, and how far the hidden ones have grown already.

    Trained weights are measured against He's initializer, the largest in common use, and an output
    layer's anchor is scaled down to that. A hidden layer's is not, since it may be all that a
    pretrained model knows. Fresh weights have not grown, however large they are.
    """
    fans, scales = {}, []
    for path, shown in read_tree(params).items():
        scales += [weights[path]] if path in weights and shown.vector == "scale" else []
        if path in weights and (matrix := shown.matrix) and matrix.role != "embedding":
            inputs, others = matrix.fans(weights[path].shape)
            # Where the sides may be the other way round, the larger start is assumed.
            fans[path] = min(inputs, others) if shown.doubts else inputs
    layers = {path: weights[path] for path in fans if weights[path].size and weights[path].ndim > 1}
    hidden, heads = ({p: x for p, x in layers.items() if (p in outputs) == k} for k in (0, 1))
    heads, growth = _measured(hidden, heads, scales, {path: fans[path] for path in layers})
    return {path: heads.get(path, jnp.copy(x)) for path, x in weights.items()}, growth


@jax.jit
def _measured(
    hidden: Tensors, heads: Tensors, scales: list[jax.Array], fans: dict[str, int]
) -> tuple[Tensors, jax.Array]:
    squares = {path: widen(x) ** 2 for path, x in (hidden | heads).items()}
    over_he = {path: x.mean().astype(jnp.float32) * fans[path] / 2 for path, x in squares.items()}
    ratios = [_unevenness(squares[path], axis) for path in hidden for axis in (-2, -1)]
    is_trained = sum(ratios, jnp.float32(0)) > 2 * len(ratios)
    for scale in (x for x in scales if x.size):  # Behind a norm, weights grow evenly.
        is_trained |= scale.min() < scale.max()
    growth = jnp.where(is_trained, _overall(over_he[path] for path in hidden), 1)
    factors = {p: jnp.where(growth > 1, jnp.maximum(over_he[p], 1) ** -0.5, 1) for p in heads}
    scaled = {path: (widen(x) * factors[path]).astype(x.dtype) for path, x in heads.items()}
    return scaled, jax.lax.stop_gradient(growth)


def _unevenness(squares: jax.Array, axis: int) -> jax.Array:
    """The variance of the squared norms along an axis, over that of independent normal weights.

    No initializer gives much more than 1. Training makes some units matter more than others.
    """
    norms = replicated(squares.mean([a for a in range(squares.ndim) if a != axis % squares.ndim]))
    entries = squares.size / norms.size
    return jnp.nan_to_num((norms / norms.mean()).var() * entries / 2).astype(jnp.float32)


def _overall(squares: Iterable[jax.Array]) -> jax.Array:
    """The geometric mean of growths, from their squares, so that no single layer decides."""
    logs = [jnp.log(jnp.maximum(x, 1)) for x in squares]
    return jnp.exp(sum(logs, jnp.float32(0)) / (2 * max(len(logs), 1)))


def total(step: Step, path: str, x: jax.Array) -> jax.Array:
    """The sum of a tensor's entries, on all devices."""
    return step.shards[path].whole_sum(x, ()).reshape(()).astype(jnp.float32)
