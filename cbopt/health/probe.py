"""`probe`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt._core.validation import FRACTION, check, check_static_int
from cbopt.diagnostics import dormant_units, rank_of_spectrum
from cbopt.health import batches, refit, sums, verdicts
from cbopt.health.layers import Layer, find_layers
from cbopt.health.result import Health, Measures, Row
from cbopt.units.stats import DORMANT


def probe(
    fn: Callable[..., Any],
    params: PyTree,
    /,
    *args: Any,
    earlier: PyTree = None,
    fresh: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    threshold: float = DORMANT,
    batch_size: int | None = 1024,
) -> Health:
    """Measures, layer by layer, whether a network is losing its ability to learn.

    The model needs no change. Print the result for a table and a verdict, plot it, or log its
    `scalars()`. It works inside `jit` and `scan`. Outside them, each call compiles anew.

    Growth counts only above a size of 1/√(3·fan-in), so a layer that starts small raises no alarm.
    A rank is that of at most 256 features. The verdict is "cannot tell" on inputs of at most 12
    real features, if under a quarter of their mean square varies between examples and no layer is
    wholly dead.

    Args:
        fn: the model, called as `fn(params, *args)`, without dropout. It returns its predictions.
        params: a tree of parameters, an Equinox model or an NNX model.
        *args: inputs like those that it is to learn from now. Some hundreds of examples will do.
        earlier: the parameters at an earlier time, usually the start. The verdict then also knows
            how weights and ranks have changed.
        fresh: a new initialisation. This asks for the direct test: both networks learn to add the
            same random numbers to their outputs, for 500 steps on the first 128 examples.
            Masked logits do not count, and those of up to 896 later examples take their places.
        optimizer: for that test. The default is `optax.adam(1e-3)`.
        threshold: a unit is dormant if its mean |activation| is at most this share of its layer's.
        batch_size: more examples than this are run in pieces, if the model treats the entries of
            its inputs' first axis separately. `None` always runs them whole.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> params = {"w1": jnp.array([[1.0, -1.0, -1.0, -1.0]]), "w2": jnp.ones((4, 1))}
        >>> model = lambda p, x: jax.nn.relu(x @ p["w1"]) @ p["w2"]
        >>> float(cbopt.probe(model, params, jnp.ones((8, 1))).scalars()["w1/dead"])
        0.75

    References:
        Sokar et al., The dormant neuron phenomenon in deep reinforcement learning, ICML 2023.
        Lyle et al., Understanding plasticity in neural networks, ICML 2023.
    """
    check(FRACTION, threshold=threshold)
    if batch_size is not None:
        check_static_int(1, batch_size=batch_size)
    if optimizer is not None and fresh is None:
        raise ValueError("optimizer is for the direct test, which needs fresh= as well.")
    for name, other in {"earlier": earlier, "fresh": fresh}.items():
        _check_alike(name, other, params)
    layers = find_layers(fn, params, args)
    if batch_size is not None:
        most = batch_size if fresh is None else min(batch_size, refit.EXAMPLES)
        if batches.length(args) <= most or not batches.are_separate(fn, params, args):
            batch_size = None

    def measure(params: PyTree, args: tuple[Any, ...], earlier: PyTree, fresh: PyTree) -> Health:
        now, outputs = _measures(fn, params, args, layers, threshold, batch_size)
        if earlier is not None:
            then, _ = _measures(fn, earlier, args, layers, threshold, batch_size)
            for name, measures in now.items():
                for old, new in {"weight_size": "weight_growth", "rank": "rank_kept"}.items():
                    if old in measures:
                        is_same = measures[old] == then[name][old]
                        measures[new] = jnp.where(is_same, 1, measures[old] / then[name][old])
        fits = {}
        if fresh is not None:
            is_divisible = batch_size is not None and batches.length(args) > refit.EXAMPLES
            tx = optimizer or optax.adam(1e-3)
            models = {"unfitted": params, "unfitted_fresh": fresh}.items()
            fits = {
                name: refit.unfitted(fn, model, args, tx, is_divisible) for name, model in models
            }
        weights = leaves_by_path(params)
        rows = tuple(_row(name, layer, weights) for name, layer in layers.items())
        return Health(now, outputs, fits, _of_inputs(args), rows)

    # One program, with all that is no array held fixed.
    leaves, treedef = jax.tree.flatten((params, args, earlier, fresh))

    def of_arrays(arrays: dict[int, Any]) -> Health:
        return measure(*jax.tree.unflatten(treedef, [arrays.get(*x) for x in enumerate(leaves)]))

    return jax.jit(of_arrays)({i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype")})


def _check_alike(name: str, other: PyTree, params: PyTree) -> None:
    if other is None:
        return
    theirs = leaves_by_path(other)
    for path, leaf in leaves_by_path(params).items():
        if hasattr(leaf, "shape") and getattr(theirs.get(path), "shape", None) != leaf.shape:
            raise ValueError(
                f"{name} needs an array of shape {leaf.shape} at {path!r}; its nearest paths are "
                f"{nearest(path, theirs)}. Pass parameters of the same model."
            )


def _measures(
    fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...],
    layers: dict[str, Layer],
    threshold: float,
    batch_size: int | None,
) -> tuple[dict[str, Measures], dict[str, Measures]]:
    groups = {name: layer.group for name, layer in layers.items() if layer.group}
    add_up = functools.partial(sums.summed, fn, params, groups=groups)
    by_layer, by_output = batches.in_pieces(add_up, args, batch_size)
    weights = leaves_by_path(params)
    measures = {name: {"weight_size": _size(layer, weights)} for name, layer in layers.items()}
    for name, found in by_layer.items():
        measures[name] |= _of_activations(found, threshold)
    outputs = {
        f"output_{index}" if len(by_output) > 1 else "output": {
            "size": jnp.sqrt(y.squares / (y.examples - y.nonfinite)),
            "saturated": y.saturated / (y.examples - y.nonfinite),
            "nonfinite": y.nonfinite / y.examples,
        }
        for index, y in enumerate(by_output)
    }
    return measures, outputs


def _of_inputs(args: tuple[Any, ...]) -> Measures:
    """For a few real features, the share of their mean square that varies between examples."""
    arrays = [x for x in jax.tree.leaves(args) if getattr(x, "ndim", 0)]
    length = batches.length(args)
    is_few = 0 < sum(x.size for x in arrays) <= length * verdicts.FEW_FEATURES
    if not is_few or len(sums.predictions(arrays)) < len(arrays):
        return {}
    x = jnp.hstack([replicated(x).reshape(length, -1).astype(jnp.float32) for x in arrays])
    x = jnp.nan_to_num(x, posinf=0, neginf=0)
    return {"variation": jnp.nan_to_num(x.var(0).sum() / jnp.square(x).mean(0).sum())}


def _of_activations(found: sums.LayerSums, threshold: float) -> Measures:
    # An expert that no example was routed to is idle, like a dead one.
    count = jnp.maximum(found.stats.count - found.nonfinite.sum, 1)
    flags = {
        "dormant": dormant_units(found.stats.abs_sum / count, threshold),
        "dead": found.stats.active == 0,
        "saturated": found.saturated.sum >= 0.9 * count,
    }
    # A unit that was never finite is none of these.
    is_seen = (found.nonfinite.sum == 0) | (found.nonfinite.sum < found.stats.count)
    measures = {key: x.mean(-1, dtype=jnp.float32, where=is_seen) for key, x in flags.items()}
    measures["nonfinite"] = found.nonfinite.sum.sum(-1) / jnp.maximum(found.stats.count.sum(-1), 1)
    if found.gram is not None:
        squares = jnp.linalg.eigvalsh(found.gram)
        # Below this they are float32's rounding, which the root would magnify.
        is_real = squares > 1e-6 * squares[..., -1:]
        measures["rank"] = rank_of_spectrum(jnp.sqrt(jnp.where(is_real, squares, 0)))
    return measures


def _size(layer: Layer, weights: dict[str, Any]) -> jax.Array:
    """The root mean square of the layer's weights, for each copy in its stack."""
    squares, entries = [], 0
    for path, stack in layer.weights.items():
        weight = jnp.moveaxis(jnp.asarray(weights[path], jnp.float32), stack, range(len(stack)))
        squares.append(replicated(jnp.square(weight).sum(tuple(range(len(stack), weight.ndim)))))
        entries += weight.size // squares[-1].size
    return jnp.sqrt(sum(squares) / float(entries))


def _row(name: str, layer: Layer, weights: dict[str, Any]) -> Row:
    path, stack = next(iter(layer.weights.items()))
    shape = tuple(weights[path].shape[axis] for axis in stack)
    return Row(name, shape, layer.group.size if layer.group else 0, layer.resettable, layer.fan_in)
