"""What an optimizer is to the driver: a rule for one leaf, and the scalars that it shares."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt import kernels
from cbopt._core import storage

Scalar = float | jax.Array
Shape = tuple[int, ...]
Slots = dict[str, jax.Array]
"""One leaf's state, keyed by the name of its field in the optimizer's state."""

SQUARES = frozenset({"nu", "nu_col", "nu_max", "nu_row", "sum_of_squares"})
"""The slots that hold second moments."""

LeafUpdate = Callable[[Any, jax.Array, jax.Array, Slots], tuple[jax.Array, Slots]]


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer, as far as one floating-point leaf is concerned.

    Attributes:
        state: a NamedTuple of `count` and one field for each slot.
        slots: `(path, shape) -> {slot: shape}`, the state that a parameter needs. A slot has its
            parameter's shape, or that shape with some axes cut to length 1.
        coefficients: `(t, learning_rate, weight_decay, **hyperparameters) -> NamedTuple` of the
            scalars that all leaves share at step t = 1, 2, ... `weight_decay` is None for no
            decay. A field that is None or a bool is static.
        update: `(coefficients, param, grad, slots) -> (update, slots)`, with all arrays in one
            dtype of at least 32 bits. With a kernel, it keys compilation caches.
        kernel: the C++ kernel that does the same, if any. It reads the coefficients by position.
        reads_params: whether `update` reads `param` even without weight decay.
        reduced: the slots that lack their parameter's shape. They are kept in a dict keyed by
            path, since flax would apply the parameter's sharding to them inside its boxes.
        initial_value: what the slots hold before the first step.
        check_params: called with the parameters by `init`, to refuse what the rule cannot serve.
        update_of: `(path, shape) -> update`, for a rule whose update differs between parameters.
    """

    state: Any
    slots: Callable[[str, Shape], dict[str, Shape]]
    coefficients: Callable[..., Any]
    update: LeafUpdate
    kernel: str | None = None
    reads_params: bool = False
    reduced: tuple[str, ...] = ()
    initial_value: Scalar = 0.0
    check_params: Callable[[Any], None] = lambda _: None
    update_of: Callable[[str, Shape], LeafUpdate] | None = None

    def at(self, path: str, shape: Shape) -> "Rule":
        """The rule for one parameter."""
        if self.update_of is None:
            return self
        return dataclasses.replace(self, update=self.update_of(path, shape))


def full_slots(**wanted: bool) -> Callable[[str, Shape], dict[str, Shape]]:
    """A `Rule.slots` that gives each wanted slot its parameter's shape."""
    return lambda _, shape: {name: shape for name in wanted if wanted[name]}


def working_dtype(*arrays: Any) -> jnp.dtype:
    """The dtype for arithmetic on `arrays`: the widest of theirs, and at least float32."""
    # Not by promotion, which `jax_numpy_dtype_promotion="strict"` forbids.
    is_wide = any(jnp.result_type(x) == jnp.float64 for x in arrays)
    return jnp.dtype(jnp.float64 if is_wide else jnp.float32)


def leaf_update(
    update: LeafUpdate, coefficients: Any, param: Any, grad: Any, slots: Mapping[str, jax.Array]
) -> tuple[jax.Array, Slots]:
    """Runs `update` in the working dtype. The update stays in it; slots return to their own."""
    dtype = working_dtype(param, grad, *slots.values())
    widen = functools.partial(jnp.asarray, dtype=dtype)
    wide = {n: widen(storage.unpack_squares(x) if n in SQUARES else x) for n, x in slots.items()}
    delta, new = update(coefficients, widen(param), widen(grad), wide)
    packers = {name: storage.pack_squares if name in SQUARES else storage.pack for name in slots}
    return delta, {name: packers[name](new[name], x.dtype) for name, x in slots.items()}


def leaf_step(
    rule: Rule, coefficients: Any, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    """One leaf's new parameter and slots, by the fastest route."""
    return kernels.run(rule.kernel, _Applied(rule.update), coefficients, param, grad, slots)


@dataclasses.dataclass(frozen=True)
class _Applied:
    """An update and its application. Unlike closures, two for one rule are equal."""

    update: LeafUpdate

    def __call__(
        self, c: Any, param: jax.Array, grad: jax.Array, slots: Slots
    ) -> tuple[jax.Array, Slots]:
        delta, slots = leaf_update(self.update, c, param, grad, slots)
        return (param.astype(delta.dtype) + delta).astype(param.dtype), slots
