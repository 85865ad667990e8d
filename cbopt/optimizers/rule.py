"""What an optimizer is to the driver: a rule for one leaf, and the scalars that it shares."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from cbopt import kernels
from cbopt._core.leaves import Leaf, Scalar, Stepped, wider_dtype
from cbopt._core.rounding import rounded
from cbopt.optimizers import formats

Shape = tuple[int, ...]
Slots = dict[str, jax.Array]
"""One leaf's state, keyed by the name of its field in the optimizer's state."""

Operands = tuple[Any, jax.Array, jax.Array, Slots]
LeafUpdate = Callable[[Any, jax.Array, jax.Array, Slots], tuple[jax.Array, Slots]]
JointUpdate = Callable[[Mapping[str, Operands]], dict[str, tuple[jax.Array, Slots]]]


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
        update_all: takes the place of `update`, with its arguments and results by path, for a
            rule that tells parameters apart or treats several at once.
        against_int8: what int8 state does not suit here, and why.
        is_entrywise: whether each entry's step depends on that entry alone.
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
    update_all: JointUpdate | None = None
    against_int8: str | None = None
    is_entrywise: bool = True


def full_slots(**wanted: bool) -> Callable[[str, Shape], dict[str, Shape]]:
    """A `Rule.slots` that gives each wanted slot its parameter's shape."""
    return lambda _, shape: {name: shape for name in wanted if wanted[name]}


def step_all(
    rule: Rule, coefficients: Mapping[str, Any], leaves: Mapping[str, Leaf], additive: bool
) -> dict[str, Stepped]:
    """Each leaf's new slots, and its update if `additive` or else its new parameter."""
    if rule.update_all is None:
        return kernels.run_all(rule.kernel, _Stored(rule.update), coefficients, leaves, additive)
    results = rule.update_all({path: _widened(coefficients[path], x) for path, x in leaves.items()})
    return {path: stored(leaf, *results[path], additive) for path, leaf in leaves.items()}


def leaf_step(rule: Rule, coefficients: Any, leaf: Leaf) -> Stepped:
    """One leaf's new parameter and slots, by the fastest route."""
    return step_all(rule, {"": coefficients}, {"": leaf}, False)[""]


@dataclasses.dataclass(frozen=True)
class _Stored:
    """An update, from and to the stored formats. Unlike closures, two for one rule are equal."""

    update: LeafUpdate

    def __call__(self, coefficients: Any, leaf: Leaf, additive: bool) -> Stepped:
        return stored(leaf, *self.update(*_widened(coefficients, leaf)), additive)


def _widened(coefficients: Any, leaf: Leaf) -> Operands:
    dtype, grad = leaf.dtype, leaf.adjustment.of(leaf.param, leaf.grad)
    slots = {name: formats.read(name, slot).astype(dtype) for name, slot in leaf.slots.items()}
    return coefficients, leaf.param.astype(dtype), grad.astype(dtype), slots


def stored(leaf: Leaf, delta: jax.Array, new: Slots, additive: bool) -> Stepped:
    """An update and new slots, rounded to the leaf's formats."""
    param, dither = leaf.param, leaf.dither
    slots = {
        name: formats.write(name, new[name], leaf.slots[name], dither, stream)
        for stream, name in enumerate(sorted(leaf.slots), 1)
    }
    if additive and not leaf.rounds:
        return Stepped(delta.astype(wider_dtype(param, leaf.grad)), slots)
    result = rounded(param.astype(delta.dtype) + delta, param.dtype, dither)
    return Stepped(leaf.update_to(result) if additive else result, slots)
