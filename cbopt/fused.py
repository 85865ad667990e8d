"""Stateless steps on single tensors, as in boostr. The caller owns the state and the count.

Every tensor of a call has the parameter's shape and dtype, which is float32 or float64. The steps
run the optimizers' own rules and kernels; jit them and donate their inputs to work in place.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.leaves import Leaf, Scalar
from cbopt._core.validation import (
    DECAY,
    FRACTION,
    NONNEGATIVE,
    POSITIVE,
    check,
    check_flag,
    is_traced,
)
from cbopt.optimizers.adagrad import ADAGRAD
from cbopt.optimizers.adagrad import Coefficients as AdaGradCoefficients
from cbopt.optimizers.adam import ADAM
from cbopt.optimizers.adam import Coefficients as AdamCoefficients
from cbopt.optimizers.lamb import Coefficients as LAMBCoefficients
from cbopt.optimizers.lamb import direction
from cbopt.optimizers.rule import Rule, leaf_step
from cbopt.optimizers.sgd import WITH_MOMENTUM
from cbopt.optimizers.sgd import Coefficients as SGDCoefficients

__all__ = ["adagrad_step", "adamw_step", "lamb_step", "multi_tensor_adamw", "sgd_step"]

Triple = tuple[jax.Array, jax.Array, jax.Array]


def adamw_step(
    param: jax.Array,
    grad: jax.Array,
    m: jax.Array,
    v: jax.Array,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    eps: Scalar,
    wd: Scalar,
    step_size: Scalar,
) -> Triple:
    """One AdamW step. Returns `(param, m, v)`.

    The rule::

        m ← β₁m + (1 − β₁)g,   v ← β₂v + (1 − β₂)g²
        θ ← (1 − lr·wd)θ − step_size·m / (√v + eps)

    For `cbopt.adamw` at step t, pass step_size = lr·√(1 − β₂ᵗ) / (1 − β₁ᵗ) and eps = ε·√(1 − β₂ᵗ).

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> one, zero = jnp.ones(1), jnp.zeros(1)
        >>> new = cbopt.fused.adamw_step(one, one, zero, zero, 0.1, 0.5, 0.75, 0.0, 0.0, 0.25)
        >>> [x.item() for x in new]
        [0.75, 0.5, 0.25]
    """
    return _adamw("adamw_step", [(param, grad, m, v)], lr, beta1, beta2, eps, wd, step_size)[0]


def multi_tensor_adamw(
    groups: Iterable[tuple[jax.Array, jax.Array, jax.Array, jax.Array]],
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    eps: Scalar,
    wd: Scalar,
    step_size: Scalar,
) -> list[Triple]:
    """`adamw_step` on each `(param, grad, m, v)` of `groups`, with exactly its results.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> groups = [(jnp.ones(n), jnp.ones(n), jnp.zeros(n), jnp.zeros(n)) for n in (1, 2)]
        >>> new = cbopt.fused.multi_tensor_adamw(groups, 0.1, 0.5, 0.75, 0.0, 0.0, 0.25)
        >>> [param.tolist() for param, m, v in new]
        [[0.75], [0.75, 0.75]]
    """
    return _adamw("multi_tensor_adamw", groups, lr, beta1, beta2, eps, wd, step_size)


def sgd_step(
    param: jax.Array,
    grad: jax.Array,
    momentum_buf: jax.Array | None,
    lr: Scalar,
    momentum: Scalar,
    dampening: Scalar,
    wd: Scalar,
    nesterov: bool,
) -> tuple[jax.Array, jax.Array]:
    """One SGD step. Returns `(param, momentum_buf)`.

    The rule::

        g ← g + wd·θ
        b ← μb + (1 − τ)g,   or g if μ = 0 or `momentum_buf` is None
        θ ← θ − lr·b,        or θ − lr·(g + μb) with `nesterov`

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> new = cbopt.fused.sgd_step(jnp.ones(1), jnp.ones(1), None, 0.25, 0.9, 0.0, 0.0, False)
        >>> [x.item() for x in new]
        [0.75, 1.0]
    """
    check(NONNEGATIVE, lr=lr, wd=wd)
    check(FRACTION, momentum=momentum, dampening=dampening)
    check_flag(nesterov=nesterov)
    buffer = {} if momentum_buf is None else {"momentum_buf": momentum_buf}
    param, grad, *given = _tensors("sgd_step", param, grad=grad, **buffer)
    lr, momentum, dampening, wd = _scalars(param, lr, momentum, dampening, wd)
    weight = 1 - dampening * (momentum > 0) if given else 1.0
    trace = jnp.where(momentum > 0, given[0], 0) if given else jnp.zeros_like(param)
    c = SGDCoefficients(lr, _none_if_zero(wd), momentum, weight, nesterov)
    param, slots = _step(WITH_MOMENTUM, c, param, grad, {"trace": trace})
    return param, slots["trace"]


def adagrad_step(
    param: jax.Array, grad: jax.Array, accum: jax.Array, lr: Scalar, eps: Scalar, wd: Scalar
) -> tuple[jax.Array, jax.Array]:
    """One AdaGrad step. Returns `(param, accum)`.

    The rule::

        g ← g + wd·θ,   s ← s + g²,   θ ← θ − lr·g / (√s + eps)

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> new = cbopt.fused.adagrad_step(jnp.ones(1), jnp.full(1, 2.0), jnp.zeros(1), 0.25, 0, 0)
        >>> [x.item() for x in new]
        [0.75, 4.0]
    """
    check(NONNEGATIVE, lr=lr, eps=eps, wd=wd)
    param, grad, accum = _tensors("adagrad_step", param, grad=grad, accum=accum)
    lr, eps, wd = _scalars(param, lr, eps, wd)
    c = AdaGradCoefficients(lr, _none_if_zero(wd), eps)
    param, slots = _step(ADAGRAD, c, param, grad, {"sum_of_squares": accum})
    return param, slots["sum_of_squares"]


def lamb_step(
    param: jax.Array,
    grad: jax.Array,
    m: jax.Array,
    v: jax.Array,
    beta1: Scalar,
    beta2: Scalar,
    eps: Scalar,
    wd: Scalar,
    bias_corr1: Scalar,
    bias_corr2: Scalar,
) -> Triple:
    """LAMB's direction. Returns `(u, m, v)`, not a parameter: the trust ratio is the caller's.

    The rule, with m and v as in `adamw_step`, and bias_corrᵢ = 1 − βᵢᵗ::

        u = (m / bias_corr1) / (√(v / bias_corr2) + eps) + wd·θ

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> one, zero = jnp.ones(1), jnp.zeros(1)
        >>> new = cbopt.fused.lamb_step(one, one, zero, zero, 0.5, 0.75, 0.0, 0.5, 0.5, 0.25)
        >>> [x.item() for x in new]
        [1.5, 0.5, 0.25]
    """
    check(DECAY, beta1=beta1, beta2=beta2)
    check(NONNEGATIVE, eps=eps, wd=wd)
    check(POSITIVE, bias_corr1=bias_corr1, bias_corr2=bias_corr2)
    param, grad, m, v = _tensors("lamb_step", param, grad=grad, m=m, v=v)
    b1, b2, eps, wd, c1, c2 = _scalars(param, beta1, beta2, eps, wd, bias_corr1, bias_corr2)
    root = c2**0.5
    c = LAMBCoefficients(
        b1, 1 - b1, b2, 1 - b2, root / c1, eps * root, _none_if_zero(wd), 1.0, False
    )
    u, slots = direction(c, param, grad, {"mu": m, "nu": v})
    return u, slots["mu"], slots["nu"]


def _adamw(
    name: str,
    groups: Iterable[Any],
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    eps: Scalar,
    wd: Scalar,
    step_size: Scalar,
) -> list[Triple]:
    check(DECAY, beta1=beta1, beta2=beta2)
    check(NONNEGATIVE, lr=lr, eps=eps, wd=wd, step_size=step_size)
    results = []
    for param, grad, m, v in groups:
        param, grad, m, v = _tensors(name, param, grad=grad, m=m, v=v)
        b1, b2, size, floor, shrinkage = _scalars(param, beta1, beta2, step_size, eps, lr * wd)
        c = AdamCoefficients(
            b1, 1 - b1, b2, 1 - b2, size, floor, None, _none_if_zero(shrinkage), False
        )
        param, slots = _step(ADAM, c, param, grad, {"mu": m, "nu": v})
        results.append((param, slots["mu"], slots["nu"]))
    return results


def _step(rule: Rule, coefficients: Any, *tensors: Any) -> tuple[jax.Array, Any]:
    return leaf_step(rule, coefficients, Leaf(*tensors))


def _tensors(operation: str, param: Any, **others: Any) -> list[jax.Array]:
    for name, other in others.items():
        if np.shape(other) != np.shape(param):
            raise ValueError(
                f"{operation}: shape mismatch: param has {np.shape(param)}, but {name} has "
                f"{np.shape(other)}. Nothing is broadcast."
            )
    tensors = [jnp.asarray(x) for x in (param, *others.values())]
    dtype = tensors[0].dtype
    if dtype not in (jnp.float32, jnp.float64):
        raise ValueError(
            f"{operation}: unsupported dtype {dtype}; param must be float32 or float64. "
            "The optimizers, through cbopt.step, also take half precision."
        )
    for name, other in zip(others, tensors[1:], strict=True):
        if other.dtype != dtype:
            raise ValueError(
                f"{operation}: dtype mismatch: param is {dtype}, but {name} is {other.dtype}. "
                "Cast it."
            )
    return tensors


def _scalars(param: jax.Array, *values: Any) -> list[Scalar]:
    return [x.astype(param.dtype) if is_traced(x) else float(x) for x in values]


def _none_if_zero(decay: Scalar) -> Scalar | None:
    return decay if is_traced(decay) or decay != 0 else None
