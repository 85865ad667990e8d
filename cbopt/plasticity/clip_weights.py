"""Weight clipping: keep each layer's weights within a multiple of their initial range."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree, nearest
from cbopt._core.trees import Mask
from cbopt._core.validation import POSITIVE, check, check_choice, check_static_int
from cbopt.plasticity.wrapper import Step, Tensors, checked_inner, selected, wrap


class ClipWeightsState(NamedTuple):
    """The state of `clip_weights`.

    Attributes:
        inner_state: the inner optimizer's state.
    """

    inner_state: optax.OptState


def clip_weights(
    inner: optax.GradientTransformation,
    *,
    kappa: ArrayLike,
    output_axis: int = -1,
    fan_in: Mapping[str, int] | None = None,
    mask: Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After each step of `inner`, clips the weights to ±kappa / √fan_in.

    A tensor's fan-in is its size over the length of `output_axis`; above 1, it is a weight.
    Any other tensor is a bias if a weight with as many outputs stands beside it
    in the tree, and takes that weight's bound. The rest, such as norm scales, are not clipped.
    Like `continual_backprop`, it must come last in a chain.

    Args:
        inner: any optax optimizer. Its state is left alone.
        kappa: the bound, in units of torch's and Equinox's initial range. He's uniform
            initialisation reaches √6 ≈ 2.4, and flax's default 2.3. It may be traced.
        output_axis: -1 for flax's layout, 0 for Equinox's.
        fan_in: fan-ins by path, for tensors that the rule above would misjudge: stacked layers,
            attention projections, embeddings.
        mask: the parameters to act on, as for weight decay. The default is all.

    Example:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> params = {"kernel": jnp.zeros((4, 2)), "bias": jnp.array([-3.0, 0.25])}
        >>> tx = cbopt.clip_weights(optax.sgd(0.0), kappa=1.0)
        >>> params, _ = cbopt.step(tx, params, tx.init(params), params)
        >>> params["bias"].tolist()
        [-0.5, 0.25]

    Reference:
        Elsayed et al., Weight clipping for deep continual and reinforcement learning, RLC 2024.
    """
    inner = checked_inner(inner)
    check(POSITIVE, kappa=kappa)
    check_choice((-1, 0), output_axis=output_axis)
    given = dict(fan_in or {})
    check_static_int(1, **{f"fan_in[{path!r}]": value for path, value in given.items()})

    def fans(params: PyTree) -> dict[str, int]:
        shapes = {path: weight.shape for path, weight in selected(None, params).items()}
        if unknown := [path for path in given if path not in shapes]:
            raise ValueError(
                f"fan_in names {unknown[0]!r}, which is no parameter. The nearest paths are "
                f"{nearest(unknown[0], shapes)}."
            )
        found = {path: _fan_in(path, shapes, output_axis, given) for path in selected(mask, params)}
        return {path: fan for path, fan in found.items() if fan is not None}

    def init(params: PyTree) -> ClipWeightsState:
        if not fans(params):
            raise ValueError(
                "clip_weights found no weight matrix to clip. Check mask, or name the tensors in "
                "fan_in."
            )
        return ClipWeightsState(inner.init(params))

    def edit(
        step: Step, results: Tensors, state: ClipWeightsState
    ) -> tuple[Tensors, ClipWeightsState]:
        results = dict(results)
        for path, fan in fans(step.params).items():
            if path in results:
                weight, bound = step.weight(path, results[path]), kappa / math.sqrt(fan)
                clipped = jnp.clip(weight, -bound, bound)
                results[path] = step.assign(path, results[path], jnp.abs(weight) > bound, clipped)
        return results, state

    return wrap("clip_weights", inner, ClipWeightsState, init, edit)


def _fan_in(
    path: str, shapes: Mapping[str, tuple[int, ...]], output_axis: int, given: Mapping[str, int]
) -> int | None:
    def own(path: str) -> int | None:
        shape = shapes[path]
        fan = math.prod(shape) // shape[output_axis] if len(shape) > 1 else 1
        return given.get(path, fan if fan > 1 else None)

    if (fan := own(path)) is not None:
        return fan
    layer, outputs = path.rpartition("/")[0], math.prod(shapes[path])
    beside = (p for p, shape in shapes.items() if shape and p.rpartition("/")[0] == layer)
    candidates = {own(p) for p in beside if shapes[p][output_axis] == outputs} - {None}
    if len(candidates) > 1:
        raise ValueError(
            f"{path!r} could be the bias of several weights with different fan-ins. Give its own "
            f"as fan_in={{{path!r}: ...}}, or leave it out with mask."
        )
    return next(iter(candidates), None)
