"""Muon: orthogonalised momentum for matrices, and AdamW for all else."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from cbopt._core import patterns
from cbopt._core.paths import PyTree, leaf_paths
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    DECAY,
    FRACTION,
    NONNEGATIVE,
    POSITIVE,
    check,
    check_choice,
    check_flag,
    check_schedule,
    check_static_int,
    is_traced,
)
from cbopt.optimizers.adam import ADAM
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.numerics import add_scaled, norm
from cbopt.optimizers.rule import Rule, Scalar, Shape, Slots
from cbopt.optimizers.sgd import WITH_MOMENTUM

# Keller Jordan's quintic. It trades convergence for speed: singular values end near 1, not at 1.
_QUINTIC = (3.4445, -4.775, 2.0315)


class MuonState(NamedTuple):
    """The state of `muon`. Each tree is like the parameters, with None where it does not apply.

    Attributes:
        count: the number of steps taken.
        trace: the momentum buffer of each matrix.
        mu: AdamW's running mean of the gradients, for every other parameter.
        nu: AdamW's running mean of their squares.
    """

    count: jax.Array  # type: ignore[assignment]
    trace: PyTree
    mu: PyTree
    nu: PyTree


class Geometry(NamedTuple):
    """How a parameter is read as a stack of matrices."""

    layout: str
    stack_axes: int

    def matrices(self, shape: Shape) -> Shape:
        stack, rest = shape[: self.stack_axes], shape[self.stack_axes :]
        split = -1 if self.layout == "in_out" else 1
        return (*stack, math.prod(rest[:split]), math.prod(rest[split:]))

    def fans(self, shape: Shape) -> tuple[int, int]:
        *_, rows, columns = self.matrices(shape)
        return (rows, columns) if self.layout == "in_out" else (columns, rows)


class Coefficients(NamedTuple):
    learning_rate: Scalar
    weight_decay: Scalar | None
    eps: Scalar
    sgd: Any
    adamw: Any


def _coefficients(
    t: jax.Array,
    learning_rate: Scalar,
    weight_decay: Scalar | None,
    momentum: Scalar,
    dampening: Scalar,
    nesterov: bool,
    eps: Scalar,
    **adamw: Scalar,
) -> Coefficients:
    # At a learning rate of -1, SGD's update is its direction.
    sgd = WITH_MOMENTUM.coefficients(t, -1.0, None, momentum, dampening, nesterov)
    adamw = {name.removeprefix("adamw_"): value for name, value in adamw.items()}
    return Coefficients(
        learning_rate,
        weight_decay,
        eps,
        sgd,
        ADAM.coefficients(t, weight_decay=weight_decay, **adamw),
    )


def _orthogonalise(x: jax.Array, steps: int | jax.Array, eps: Scalar) -> jax.Array:
    if x.ndim > 2:
        return jax.vmap(lambda matrix: _orthogonalise(matrix, steps, eps))(x)
    if x.shape[0] > x.shape[1]:  # The Gram matrix is cheaper on the short side.
        return _orthogonalise(x.T, steps, eps).T
    a, b, c = _QUINTIC

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return a * x + (b * gram + c * (gram @ gram)) @ x

    return jax.lax.fori_loop(0, steps, iterate, x / jnp.maximum(norm(x), eps))


def _update(
    geometry: Geometry,
    scaling: str,
    steps: int | jax.Array,
    c: Coefficients,
    param: jax.Array,
    grad: jax.Array,
    slots: Slots,
) -> tuple[jax.Array, Slots]:
    if "trace" not in slots:
        return ADAM.update(c.adamw, param, grad, slots)
    direction, slots = WITH_MOMENTUM.update(c.sgd, param, grad, slots)

    def orthogonalise(x: jax.Array) -> jax.Array:
        return _orthogonalise(x.reshape(geometry.matrices(x.shape)), steps, c.eps).reshape(x.shape)

    sharding = jax.typeof(direction).sharding
    if sharding.mesh.explicit_axes:
        # The products contract sharded axes, which an Explicit mesh leaves us to resolve.
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            x = jax.sharding.auto_axes(
                orthogonalise, axes=sharding.mesh.explicit_axes, out_sharding=sharding.spec
            )(direction)
    else:
        x = orthogonalise(direction)
    fan_in, fan_out = geometry.fans(param.shape)
    scale = (
        max(1, fan_out / fan_in) ** 0.5
        if scaling == "original"
        else 0.2 * max(fan_in, fan_out) ** 0.5
    )
    return -c.learning_rate * add_scaled(scale * x, c.weight_decay, param), slots


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    weight_decay: Scalar = 0.0,
    dampening: Scalar = 0.0,
    eps: Scalar = 1e-7,
    scaling: Literal["original", "match_rms_adamw"] = "original",
    layout: Literal["in_out", "out_in"] = "in_out",
    stack_axes: int = 0,
    adamw_paths: patterns.Pattern | Sequence[patterns.Pattern] | None = None,
    adamw_learning_rate: optax.ScalarOrSchedule | None = None,
    adamw_b1: Scalar = 0.9,
    adamw_b2: Scalar = 0.999,
    adamw_eps: Scalar = 1e-8,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the matrices, and AdamW for all other parameters.

    The rule, with d the direction of `sgd` and (a, b, c) = (3.4445, −4.775, 2.0315)::

        X = d / max(‖d‖, ε)
        `ns_steps` times:   A = XXᵀ,   X ← aX + (bA + cA²)X
        θ ← (1 − ηλ)θ − η·k·X

    A parameter of rank three or more is one matrix: its output axis against all the others.
    AdamW takes scalars, vectors, matrices with a side of length 1, and `adamw_paths`.

    Args:
        learning_rate: η, a number or a schedule.
        momentum: as in `sgd`.
        nesterov: as in `sgd`.
        ns_steps: the number of Newton-Schulz iterations.
        weight_decay: λ, for AdamW's parameters too.
        dampening: as in `sgd`.
        eps: ε.
        scaling: "original" is k = √max(1, outputs / inputs). "match_rms_adamw" is
            k = 0.2·√max(inputs, outputs), which suits a learning rate tuned for AdamW.
        layout: "in_out" if the last axis is the output, as in flax. "out_in" if the first is, as
            in Equinox and torch.
        stack_axes: the number of leading axes that hold independent copies, as scanned layers do.
        adamw_paths: patterns, as in `by_path`, of further parameters for AdamW. None takes the
            embeddings: every path with "embed" in it, in any case.
        adamw_learning_rate: AdamW's learning rate. None is η.
        adamw_b1: AdamW's β₁.
        adamw_b2: AdamW's β₂.
        adamw_eps: AdamW's ε.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: the dtype that the state is kept in. By default at least float32.

    Example:
        >>> import cbopt, jax.numpy as jnp
        >>> params = {"kernel": jnp.eye(4), "bias": jnp.ones(4), "embedding": jnp.ones((9, 4))}
        >>> state = cbopt.muon(0.02, adamw_learning_rate=3e-4).init(params)
        >>> [name for name, buffer in state.trace.items() if buffer is not None]
        ['kernel']

    References:
        Jordan et al., Muon: An optimizer for hidden layers in neural networks, 2024.
        Liu et al., Muon is Scalable for LLM Training, 2025.
    """
    adamw_learning_rate = learning_rate if adamw_learning_rate is None else adamw_learning_rate
    check_schedule(
        NONNEGATIVE, learning_rate=learning_rate, adamw_learning_rate=adamw_learning_rate
    )
    check(FRACTION, momentum=momentum, dampening=dampening)
    check(DECAY, adamw_b1=adamw_b1, adamw_b2=adamw_b2)
    check(POSITIVE, eps=eps, adamw_eps=adamw_eps)
    check_flag(nesterov=nesterov)
    check_choice(("original", "match_rms_adamw"), scaling=scaling)
    check_choice(("in_out", "out_in"), layout=layout)
    check_static_int(0, stack_axes=stack_axes)
    if not is_traced(ns_steps):
        ns_steps = ns_steps.item() if isinstance(ns_steps, jax.Array) else ns_steps
        check_static_int(1, ns_steps=ns_steps)
    geometry = Geometry(layout, stack_axes)
    named = () if adamw_paths is None else patterns.as_tuple(adamw_paths)

    def slots(path: str, shape: Shape) -> dict[str, Shape]:
        is_named = "embed" in path.lower() if adamw_paths is None else patterns.matches(named, path)
        if is_named or min(geometry.fans(shape)) == 1:
            return {"mu": shape, "nu": shape}
        return {"trace": shape}

    return optimizer(
        Rule(
            MuonState,
            slots,
            _coefficients,
            functools.partial(_update, geometry, scaling, ns_steps),
            check_params=lambda params: patterns.check_used(named, leaf_paths(params)),
        ),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
        eps=eps,
        adamw_learning_rate=adamw_learning_rate,
        adamw_b1=adamw_b1,
        adamw_b2=adamw_b2,
        adamw_eps=adamw_eps,
    )
