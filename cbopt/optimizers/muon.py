"""Muon: orthogonalised momentum for matrices, and AdamW for all else."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

from cbopt._core import patterns
from cbopt._core.leaves import Scalar
from cbopt._core.matrices import Matrix, check_matrices
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    DECAY,
    FRACTION,
    NONNEGATIVE,
    POSITIVE,
    Range,
    check,
    check_choice,
    check_flag,
    check_schedule,
    check_static_int,
    is_traced,
)
from cbopt.optimizers.adam import ADAM
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.muon_routing import Routing
from cbopt.optimizers.newton_schulz import (
    POLAR_EXPRESS,
    POLAR_MARGIN,
    Iteration,
    Quintic,
    orthogonalised,
)
from cbopt.optimizers.numerics import add_scaled
from cbopt.optimizers.rule import Operands, Rule, Shape, Slots
from cbopt.optimizers.sgd import WITH_MOMENTUM

_FINITE = Range("finite", lambda _: True)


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


class Coefficients(NamedTuple):
    learning_rate: Scalar
    weight_decay: Scalar | None
    eps: Scalar
    quintics: tuple[Quintic, ...]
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
    ns_a: Scalar | None = None,
    ns_b: Scalar = 0.0,
    ns_c: Scalar = 0.0,
    **adamw: Scalar,
) -> Coefficients:
    # At a learning rate of -1, SGD's update is its direction.
    sgd = WITH_MOMENTUM.coefficients(t, -1.0, None, momentum, dampening, nesterov)
    adamw = {name.removeprefix("adamw_"): value for name, value in adamw.items()}
    return Coefficients(
        learning_rate,
        weight_decay,
        eps,
        POLAR_EXPRESS if ns_a is None else ((ns_a, ns_b, ns_c),),
        sgd,
        ADAM.coefficients(t, weight_decay=weight_decay, **adamw),
    )


def _update_all(
    routing: Routing,
    scaling: str,
    steps: int | jax.Array,
    precision: str | None,
    operands: Mapping[str, Operands],
) -> dict[str, tuple[jax.Array, Slots]]:
    results, matrices = {}, {}
    for path, (c, param, grad, slots) in operands.items():
        if matrix := routing.matrix(path, param.shape):
            results[path], matrices[path] = WITH_MOMENTUM.update(c.sgd, param, grad, slots), matrix
        else:
            results[path] = ADAM.update(c.adamw, param, grad, slots)
    precision = precision or ("highest" if jax.default_backend() == "cpu" else None)
    # Of the coefficients that the iteration reads, there is one set for each dtype.
    for dtype, c in {operands[path][1].dtype: operands[path][0] for path in matrices}.items():
        margin = POLAR_MARGIN if c.quintics is POLAR_EXPRESS else 1.0
        iteration = Iteration(c.quintics, steps, margin, c.eps, precision)
        directions = {p: results[p][0] for p in matrices if operands[p][1].dtype == dtype}
        for path, x in orthogonalised(iteration, directions, matrices).items():
            own, param, *_ = operands[path]
            scaled = _scale(scaling, *matrices[path].fans(param.shape)) * x
            delta = -own.learning_rate * add_scaled(scaled, own.weight_decay, param)
            results[path] = delta, results[path][1]
    return results


def _scale(scaling: str, fan_in: int, fan_out: int) -> float:
    if scaling == "original":
        return max(1, fan_out / fan_in) ** 0.5
    return 0.2 * max(fan_in, fan_out) ** 0.5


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
    layout: Literal["in_out", "out_in"] | None = None,
    stack_axes: int = 0,
    adamw_paths: patterns.Pattern | Sequence[patterns.Pattern] | None = None,
    adamw_learning_rate: optax.ScalarOrSchedule | None = None,
    adamw_b1: Scalar = 0.9,
    adamw_b2: Scalar = 0.999,
    adamw_eps: Scalar = 1e-8,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    matrices: Mapping[str, Matrix] | None = None,
    ns_coefficients: Quintic | Literal["polar_express"] = (3.4445, -4.775, 2.0315),
    ns_precision: Literal["default", "high", "highest"] | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the matrices, and AdamW for all other parameters.

    The rule, with d the direction of `sgd` and (a, b, c) the `ns_coefficients`::

        X = d / max(‖d‖, ε)
        `ns_steps` times:   A = XXᵀ,   X ← aX + (bA + cA²)X
        θ ← (1 − ηλ)θ − η·k·X

    With `matrices`, Muon takes the hidden ones, and AdamW takes embeddings, heads and all that is
    no matrix. Without, a parameter of rank two or more is one matrix, its output axis against all
    the others, and `init` refuses a tree that shows this to be wrong or leaves doubt. Either way,
    AdamW takes the matrices with a side of length 1, such as depthwise filters, and `adamw_paths`.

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
            in Equinox and torch. With `adamw_paths` too, shapes alone decide.
        stack_axes: the number of leading axes that hold independent copies, as scanned layers do.
        adamw_paths: patterns, as in `by_path`, of further parameters for AdamW. Without
            `matrices`, None takes the embeddings: every path with "embed" in it, in any case.
        adamw_learning_rate: AdamW's learning rate. None is η.
        adamw_b1: AdamW's β₁.
        adamw_b2: AdamW's β₂.
        adamw_eps: AdamW's ε.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype or `jnp.int8`, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.
        matrices: the result of `find_matrices`, or a dict from paths to `Matrix`. It takes the
            place of `layout` and `stack_axes`.
        ns_coefficients: (a, b, c). The default is Keller Jordan's, which trades convergence for
            speed: singular values end near 1, not at 1. `"polar_express"` takes the best triple
            for each step, which lifts small singular values further.
        ns_precision: that of the iteration's matrix products, as in `jax.lax.Precision`. None is
            float32 on a CPU, and elsewhere JAX's default: TF32 on a GPU, bfloat16 on a TPU.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> params = {"kernel": jnp.eye(4), "bias": jnp.ones(4), "embedding": jnp.ones((9, 4))}
        >>> state = cbopt.muon(0.02, adamw_learning_rate=3e-4).init(params)
        >>> [name for name, buffer in state.trace.items() if buffer is not None]
        ['kernel']

    References:
        Jordan et al., Muon: An optimizer for hidden layers in neural networks, 2024.
        Amsel et al., The Polar Express, 2025.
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
    if layout is not None:
        check_choice(("in_out", "out_in"), layout=layout)
    check_static_int(0, stack_axes=stack_axes)
    if not is_traced(ns_steps):
        ns_steps = ns_steps.item() if isinstance(ns_steps, jax.Array) else ns_steps
        check_static_int(1, ns_steps=ns_steps)
        ns_steps = int(ns_steps)
    check_choice((None, "default", "high", "highest"), ns_precision=ns_precision)
    quintic = _named_coefficients(ns_coefficients)
    if matrices is not None:
        check_matrices(matrices)
        if layout == "out_in" or stack_axes:
            raise ValueError(
                "matrices says how each tensor is read, so layout and stack_axes would have no "
                "effect. Leave them out."
            )
    named = None if adamw_paths is None else patterns.as_tuple(adamw_paths)
    routing = Routing(None if matrices is None else dict(matrices), layout, stack_axes, named)

    def slots(path: str, shape: Shape) -> dict[str, Shape]:
        # The driver asks with no path which fields the state can have at all.
        may_be_matrix = matrices and not path and len(shape) > 2 and path not in matrices
        is_matrix = may_be_matrix or routing.matrix(path, shape)
        return {"trace": shape} if is_matrix else {"mu": shape, "nu": shape}

    update_all = functools.partial(_update_all, routing, scaling, ns_steps, ns_precision)
    return optimizer(
        Rule(
            MuonState,
            slots,
            _coefficients,
            ADAM.update,
            check_params=routing.check,
            update_all=update_all,
            is_entrywise=False,
        ),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
        eps=eps,
        **quintic,
        adamw_learning_rate=adamw_learning_rate,
        adamw_b1=adamw_b1,
        adamw_b2=adamw_b2,
        adamw_eps=adamw_eps,
    )


def _named_coefficients(given: Any) -> dict[str, Any]:
    """A triple as hyperparameters, or none for Polar Express."""
    if isinstance(given, str) and given == "polar_express":
        return {}
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise ValueError(
            f"ns_coefficients must be a tuple (a, b, c) or 'polar_express'; got {given!r}."
        )
    check(_FINITE, **{f"ns_coefficients[{i}]": x for i, x in enumerate(given)})
    return dict(zip(("ns_a", "ns_b", "ns_c"), given, strict=True))
