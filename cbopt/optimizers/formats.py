"""How an optimizer stores its state and rounds: `state_dtype` and `rounding`."""

import dataclasses
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cbopt._core import blocks, storage
from cbopt._core.blocks import Blocks
from cbopt._core.leaves import Scalar, Stored, working_dtype
from cbopt._core.rounding import Dither
from cbopt._core.validation import check_choice

Rounding = Literal["nearest", "stochastic"]

SQUARES = frozenset({"nu", "nu_col", "nu_max", "nu_row", "sum_of_squares"})
"""The slots that hold second moments."""


@dataclasses.dataclass(frozen=True)
class Format:
    """The two options, checked."""

    dtype: jnp.dtype | None
    is_stochastic: bool

    @classmethod
    def of(
        cls, state_dtype: Any, rounding: Any, fields: tuple[str, ...], against_int8: str | None
    ) -> Self:
        dtype = _checked_dtype(state_dtype)
        check_choice((None, "nearest", "stochastic"), rounding=rounding)
        own = cls(dtype, rounding != "nearest")
        if own.is_coded and against_int8:
            raise ValueError(f"int8 state does not suit {against_int8}. Use jnp.bfloat16.")
        if own.is_coded and rounding == "nearest":
            raise ValueError("Rounded to nearest, int8 state would never move. Leave rounding out.")
        if dtype is not None and not own.is_coded and dtype.itemsize < 2 and SQUARES & {*fields}:
            raise ValueError(
                f"Second moments vanish in {dtype.name}, and the steps explode. Use "
                "state_dtype=jnp.bfloat16, or jnp.int8 for eight bits."
            )
        return own

    @property
    def is_coded(self) -> bool:
        return self.dtype is not None and self.dtype == jnp.int8

    def new_slot(
        self, name: str, param: jax.Array, shape: tuple[int, ...], value: Scalar
    ) -> Stored:
        # Derived from the parameter, not from its shape, so that the slot inherits its sharding.
        cut = tuple(axis for axis, length in enumerate(shape) if length != param.shape[axis])
        like = param.sum(cut, keepdims=True) if cut else param
        if self.dtype is None or (self.is_coded and math.prod(shape) < blocks.LEAST_ENTRIES):
            return jnp.full_like(like, value, working_dtype(param))
        if not self.is_coded:
            return jnp.full_like(like, value, self.dtype)
        return blocks.full_like(like, value, jnp.uint8 if name in SQUARES else jnp.int8)


def read(name: str, stored: Stored) -> jax.Array:
    """A slot's values, in at least float32."""
    if isinstance(stored, Blocks):
        return blocks.decode(stored)
    return storage.unpack_squares(stored) if name in SQUARES else storage.widen(stored)


def write(
    name: str, values: jax.Array, like: Stored, dither: Dither | None = None, stream: int = 0
) -> Stored:
    """`values` in the format of `like`."""
    if isinstance(like, Blocks):
        return blocks.encode(values, like.codes.dtype, dither and dither.noise(values, stream))
    return (storage.pack_squares if name in SQUARES else storage.pack)(
        values, like.dtype, dither, stream
    )


def _checked_dtype(state_dtype: DTypeLike | None) -> jnp.dtype | None:
    if state_dtype is None:
        return None
    try:
        is_known = not isinstance(state_dtype, jax.Array) and (
            jnp.issubdtype(state_dtype, jnp.floating) or jnp.dtype(state_dtype) == jnp.int8
        )
    except TypeError:
        is_known = False
    if not is_known:
        raise ValueError(
            f"state_dtype must be a floating-point dtype or jnp.int8; got {state_dtype!r}. "
            "Under optax.inject_hyperparams, pass static_args=('state_dtype',)."
        )
    return jnp.dtype(state_dtype)
