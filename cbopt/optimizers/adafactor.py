"""Adafactor: second moments factored over the last two axes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask
from cbopt._core.validation import (
    NEGATIVE,
    POSITIVE,
    check,
    check_flag,
)
from cbopt.optimizers.driver import optimizer
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.numerics import add_scaled, rms, times
from cbopt.optimizers.rule import Rule, Shape, Slots


class AdafactorState(NamedTuple):
    """The state of `adafactor`. A field that no parameter needs is None.

    Attributes:
        count: the number of steps taken.
        nu: the running mean of the squared gradients, like the parameters, for scalars and
            vectors. None in the place of every other parameter.
        nu_row: their mean over the last axis, of shape `[..., rows, 1]`, for parameters of rank
            two and more. A dict keyed by the parameter's path.
        nu_col: their mean over the last axis but one, of shape `[..., 1, columns]`, likewise.
    """

    count: jax.Array  # type: ignore[assignment]
    nu: PyTree
    nu_row: dict[str, jax.Array] | None
    nu_col: dict[str, jax.Array] | None


class Coefficients(NamedTuple):
    old_weight: Scalar
    new_weight: Scalar
    epsilon_1: Scalar
    epsilon_2: Scalar
    clip_threshold: Scalar
    step_size: Scalar
    shrinkage: Scalar | None
    scale_parameter: bool


def _slots(path: str, shape: Shape) -> dict[str, Shape]:
    if len(shape) < 2:
        return {"nu": shape}
    *leading, rows, columns = shape
    return {"nu_row": (*leading, rows, 1), "nu_col": (*leading, 1, columns)}


def _coefficients(
    t: jax.Array,
    learning_rate: Scalar,
    weight_decay: Scalar | None,
    decay_rate: Scalar,
    relative_step: bool,
    **unchanged: Any,
) -> Coefficients:
    weight = t**decay_rate
    step_size = jnp.minimum(learning_rate, 1 / jnp.sqrt(t)) if relative_step else learning_rate
    shrinkage = times(weight_decay, learning_rate)
    return Coefficients(1 - weight, weight, step_size=step_size, shrinkage=shrinkage, **unchanged)


def _update(
    c: Coefficients, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    def average(name: str, squares: jax.Array) -> jax.Array:
        return c.old_weight * slots[name] + c.new_weight * (squares + c.epsilon_1)

    squares = jnp.square(grad)
    if "nu" in slots:
        new = {"nu": average("nu", squares)}
        u = grad / jnp.sqrt(new["nu"])
    else:
        row = average("nu_row", squares.mean(-1, keepdims=True))
        column = average("nu_col", squares.mean(-2, keepdims=True))
        new = {"nu_row": row, "nu_col": column}
        # Each root on its own: row·column and row / mean(row) can both underflow float32.
        row_scale = jnp.sqrt(row.mean(-2, keepdims=True)) * jax.lax.rsqrt(row)
        u = grad * row_scale * jax.lax.rsqrt(column)
    size = c.step_size / jnp.maximum(1, rms(u) / c.clip_threshold)
    if c.scale_parameter:
        size = size * jnp.maximum(c.epsilon_2, rms(param))
    return -add_scaled(size * u, c.shrinkage, param), new


ADAFACTOR = Rule(
    AdafactorState,
    _slots,
    _coefficients,
    _update,
    kernel="adafactor",
    reads_params=True,
    is_entrywise=False,
    reduced=("nu_row", "nu_col"),
    against_int8="Adafactor, whose state is small already",
)


def adafactor(
    learning_rate: optax.ScalarOrSchedule = 0.01,
    *,
    epsilon_1: Scalar = 1e-30,
    epsilon_2: Scalar = 1e-3,
    clip_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    relative_step: bool = True,
    scale_parameter: bool = True,
    weight_decay: Scalar = 0.0,
    mask: Mask | None = None,
    clip: optax.GradientTransformation | None = None,
    state_dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adafactor, as in Burn: the last two axes are factored, separately for each leading index.

    The rule, with w = tᶜ, q = g² + ε₁, and rms over each whole tensor::

        rank 0, 1:  V ← (1 − w)V + wq
        rank ≥ 2:   R ← (1 − w)R + w·mean(q, axis −1)
                    C ← (1 − w)C + w·mean(q, axis −2)
                    V = R·C / mean(R, axis −2)
        u = g / √V,   u ← u / max(1, rms(u) / d)
        θ ← (1 − ηλ)θ − min(η, 1/√t)·max(ε₂, rms(θ))·u

    Args:
        learning_rate: η, a number or a schedule. The default gives the paper's step sizes.
        epsilon_1: ε₁.
        epsilon_2: ε₂.
        clip_threshold: d.
        decay_rate: c, which is negative. optax takes it with the opposite sign.
        relative_step: False drops the cap of 1/√t.
        scale_parameter: False drops the factor max(ε₂, rms(θ)).
        weight_decay: λ.
        mask: where weight decay applies: a tree of bools, or a function that gives one.
        clip: a stateless transformation applied to the gradients first.
        state_dtype: a float dtype, to keep the state in. By default at least float32.
        rounding: of narrow parameters and state. The default, `"stochastic"`, has no bias.
            `"nearest"` is the usual rounding, which loses small changes.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> tx, params = cbopt.adafactor(0.1, scale_parameter=False), jnp.array([1.0, -2.0])
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([0.5, -4.0]))
        >>> [round(x, 4) for x in params.tolist()]
        [0.9, -1.9]

    Reference:
        Shazeer and Stern, Adafactor: Adaptive Learning Rates with Sublinear Memory Cost, 2018.
    """
    check(POSITIVE, epsilon_1=epsilon_1, epsilon_2=epsilon_2, clip_threshold=clip_threshold)
    wording = f"{NEGATIVE.wording} (optax uses the opposite sign: its 0.8 is -0.8 here)"
    check(NEGATIVE._replace(wording=wording), decay_rate=decay_rate)
    check_flag(relative_step=relative_step, scale_parameter=scale_parameter)
    return optimizer(
        ADAFACTOR,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        clip=clip,
        state_dtype=state_dtype,
        rounding=rounding,
        epsilon_1=epsilon_1,
        epsilon_2=epsilon_2,
        clip_threshold=clip_threshold,
        decay_rate=decay_rate,
        relative_step=relative_step,
        scale_parameter=scale_parameter,
    )
