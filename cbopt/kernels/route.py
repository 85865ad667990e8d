"""The one place that chooses between a C++ kernel and the jax.numpy rule."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from cbopt._core.blocks import BLOCK, Blocks
from cbopt._core.leaves import Adjustment, Leaf, Stepped, wider_dtype
from cbopt._core.meshes import is_split, vary_like
from cbopt.kernels.either import either
from cbopt.kernels.library import MEASURE, STEP, has_kernels
from cbopt.kernels.order import as_one_task, is_pending, when_made, written_after
from cbopt.kernels.parts import in_parts, may_be_in_parts

MIN_KERNEL_SIZE = 1 << 15
"""Smaller leaves stay with XLA, which can fuse their step with the making of their gradient."""
VECTOR_BITS = 512
"""The widest vectors that a kernel may use. All widths give the same bits, but in `lifelong`."""
# XLA needs only two passes for momentum, so its kernel pays once the model outgrows the caches.
_MIN_TREE_FACTORS = {"momentum": 256}
FUSED_BY_XLA = ("momentum", "adagrad", "adam", "rmsprop")
"""Their updates follow from the new slots, so XLA works in place and writes no update down."""
_WITH_NORMS = ("lamb", "adafactor")

Reference = Callable[[Any, Leaf, bool], Stepped]


def for_tree(kernel: str | None, params: Any) -> str | None:
    """`kernel`, or None if a model of this size is faster without it."""
    sizes = [getattr(leaf, "size", 0) for leaf in jax.tree.leaves(params)]
    total = sum(size for size in sizes if isinstance(size, int))
    return kernel if total >= MIN_KERNEL_SIZE * _MIN_TREE_FACTORS.get(kernel or "", 0) else None


def _suits(leaf: Leaf) -> bool:
    """Whether the kernels are in use, know this leaf's formats, and pay at its size."""
    known = ("float64",) if leaf.dtype == jnp.float64 else ("float32", "bfloat16")
    floats = [leaf.param, leaf.grad, leaf.adjustment.anchor]
    floats += [slot for slot in leaf.slots.values() if not isinstance(slot, Blocks)]
    has_codes = any(isinstance(slot, Blocks) for slot in leaf.slots.values())
    return (
        isinstance(leaf.param.size, int)  # Not so under shape polymorphism.
        and leaf.param.size >= MIN_KERNEL_SIZE
        and all(x is None or x.dtype.name in known for x in floats)
        and not (has_codes and (leaf.param.size % BLOCK or leaf.dtype == jnp.float64))
        and has_kernels()
    )


def run_all(
    kernel: str | None,
    reference: Reference,
    coefficients: Mapping[str, Any],
    leaves: Mapping[str, Leaf],
    additive: bool,
) -> dict[str, Stepped]:
    """`reference(coefficients, leaf, additive)` by path, by `kernel` where that is faster.

    Coefficients are NamedTuples of scalars, whose None and bool fields are static.
    """
    pays = not (additive and kernel in FUSED_BY_XLA)
    chosen = {
        path for path, x in leaves.items() if _takes(kernel, x) and (pays or _has_narrow_numbers(x))
    }
    after = None
    if chosen and len(leaves) > 1 and not additive:
        # The backward pass reads a weight after it has made that weight's gradient. Unless a step
        # in place waits for the end of that pass, XLA copies the weight first.
        after = when_made([x.grad for x in leaves.values()])
    stepped = {}
    for path, leaf in leaves.items():
        own = coefficients[path]
        if path not in chosen:
            stepped[path] = reference(own, leaf, additive)
            continue
        static = own._make(x if x is None or isinstance(x, bool) else ... for x in own)
        numbers = [0.0 if x is None else x for x in own]
        leaf = leaf._replace(after=after)
        pending = is_pending(leaf.grad) if additive else None
        stepped[path] = _run(kernel, reference, static, numbers, leaf, pending)
        after = when_made(jax.tree.leaves(stepped[path].slots)[:1]) if additive else after
    return stepped


def _takes(kernel: str | None, leaf: Leaf) -> bool:
    has_narrow_factors = kernel == "adafactor" and any(
        slot.dtype != leaf.dtype for slot in jax.tree.leaves(leaf.slots)
    )
    fits = not has_narrow_factors and (_is_whole(leaf) or _is_for_parts(kernel, leaf))
    return kernel is not None and fits and _suits(leaf)


def _is_whole(leaf: Leaf) -> bool:
    return not any(map(is_split, jax.tree.leaves(leaf)))


def _is_for_parts(kernel: str | None, leaf: Leaf) -> bool:
    """Whether each device steps its own part. In float32 XLA is near enough, and can be cached."""
    return kernel not in _WITH_NORMS and _has_narrow_numbers(leaf) and may_be_in_parts(leaf)


def _has_narrow_numbers(leaf: Leaf) -> bool:
    return any(x.dtype.itemsize < 4 for x in jax.tree.leaves((leaf.param, leaf.slots)))


def squared_norm(param: jax.Array, grad: jax.Array, adjustment: Adjustment) -> jax.Array:
    """That of the adjusted gradient, which is never written out."""
    adjustment = adjustment._replace(anchor=None) if adjustment.pull is None else adjustment
    # Without an anchor the parameter is not read, and must not hold up its own step.
    leaf = Leaf(grad if adjustment.anchor is None else param, grad, {}, adjustment)
    return (_measure if _is_whole(leaf) and _suits(leaf) else _measure_portably)(leaf)


# Jitted, so that leaves of one shape share a trace and an eager loop compiles once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    kernel: str,
    reference: Reference,
    static: Any,
    numbers: list[Any],
    leaf: Leaf,
    pending: jax.Array | None,
) -> Stepped:
    """With `pending`, which says that of the gradient, the result is an update."""

    def portable(shared: Any, leaf: Leaf) -> Stepped:
        fields = (x if fixed is ... else fixed for x, fixed in zip(shared[0], static, strict=True))
        return reference(static._make(fields), leaf, pending is not None)

    def native(shared: Any, leaf: Leaf) -> Stepped:
        numbers, pending = shared
        if pending is None:
            return _call_step(kernel, numbers, leaf)
        call = functools.partial(_call_update, kernel, numbers, vary_like(leaf, (numbers, leaf)))
        return jax.lax.cond(pending, lambda: call(True), lambda: call(False))

    numbers = [jnp.asarray(x, leaf.dtype) for x in numbers]
    spread = functools.partial(in_parts, native) if _is_for_parts(kernel, leaf) else None
    return either(native, portable, spread)((numbers, pending), leaf)


@jax.jit
def _measure(leaf: Leaf) -> jax.Array:
    return either(_call_measure, _measure_portably)(leaf)


def _measure_portably(leaf: Leaf) -> jax.Array:
    return jnp.sum(jnp.square(leaf.adjustment.of(leaf.param, leaf.grad)))


def _gradient_operands(leaf: Leaf) -> list[jax.Array]:
    scale, pull, anchor = leaf.adjustment
    numbers = (1 if scale is None else scale, 0 if pull is None else pull)
    anchor = jnp.zeros(0, leaf.dtype) if anchor is None else anchor
    return [*(jnp.asarray(x, leaf.dtype) for x in numbers), leaf.grad, anchor]


def _call_update(kernel: str, numbers: list[jax.Array], leaf: Leaf, pending: bool) -> Stepped:
    """The kernel only reads the parameter and the caller's gradient."""
    if kernel == "lion" and not pending and not _has_narrow_numbers(leaf):
        return _call_signs(numbers, leaf)
    dtype = leaf.param.dtype if leaf.rounds else wider_dtype(leaf.param, leaf.grad)
    like = "grad" if leaf.grad.dtype == dtype else "param"
    if pending and leaf.after is not None:
        leaf = leaf._replace(grad=written_after(leaf.after, leaf.grad))
    overwrites = pending and like == "grad"
    place = like if overwrites else jax.typeof(getattr(leaf, like))
    result, slots = as_one_task(
        lambda: _call_step(kernel, numbers, leaf, place, not leaf.rounds),
        lambda: Stepped(
            leaf.grad if overwrites else jnp.zeros_like(getattr(leaf, like)), leaf.slots
        ),
    )
    return Stepped(leaf.update_to(result) if leaf.rounds else result, slots)


def _call_signs(numbers: list[jax.Array], leaf: Leaf) -> Stepped:
    """Lion's update. The kernel writes only its signs, and XLA adds the rest as it applies them."""
    *betas, rate, decay = numbers
    numbers = [*betas, -jnp.ones_like(rate), jnp.zeros_like(decay)]
    # Without an anchor the parameter need not be read.
    own = leaf._replace(param=leaf.grad) if leaf.adjustment.anchor is None else leaf
    blank = jnp.zeros_like(leaf.grad, "float64" if leaf.dtype == jnp.float64 else "bfloat16")
    signs, slots = as_one_task(
        lambda: _call_step("lion", numbers, own, jax.typeof(blank), is_additive=True),
        lambda: Stepped(blank, leaf.slots),
    )
    signs = signs.astype(leaf.dtype)
    # The choice keeps XLA from fusing the product into the sum, which rounds unlike the kernel.
    decayed = jnp.where(jnp.isnan(signs), signs, decay * leaf.param)
    return Stepped(-rate * jnp.where(decay == 0, signs, signs + decayed), slots)


def _call_step(
    kernel: str,
    numbers: list[jax.Array],
    leaf: Leaf,
    result: str | ShapedArray = "param",
    is_additive: bool = False,
) -> Stepped:
    """`result` is the type of a new array, or names the field that is overwritten.

    XLA first copies an array that is to be overwritten and is still held.
    """
    # Flattening puts the slots in alphabetical order, and codes before their scales.
    slots, structure = jax.tree.flatten(leaf.slots)
    count, salt = leaf.dither or (0, 0)
    scale, pull, grad, anchor = _gradient_operands(leaf)
    operands = {
        "coefficients": jnp.stack(numbers),
        "count": jnp.int32(count),
        "salt": jnp.uint32(salt),
        "places": jnp.zeros(1, jnp.uint32) if leaf.places is None else leaf.places,
        "scale": scale,
        "pull": pull,
        "grad": grad,
        "anchor": anchor,
        "after": jnp.zeros(()) if leaf.after is None else leaf.after,
        "param": leaf.param,
    }
    in_place = {len(operands) + i: 1 + i for i in range(len(slots))}
    if isinstance(result, str):
        in_place[list(operands).index(result)] = 0
        result = jax.typeof(operands[result])
    results = [result, *map(jax.typeof, slots)]
    call = jax.ffi.ffi_call(
        STEP, results, input_output_aliases=in_place, vmap_method="broadcast_all"
    )
    written, *slots = call(
        *operands.values(),
        *slots,
        kernel=kernel,
        is_additive=is_additive,
        vector_bits=np.int64(VECTOR_BITS),
    )
    return Stepped(written, jax.tree.unflatten(structure, slots))


def _call_measure(leaf: Leaf) -> jax.Array:
    result = jax.ShapeDtypeStruct((), leaf.dtype)
    call = jax.ffi.ffi_call(MEASURE, result, vmap_method="broadcast_all")
    return call(*_gradient_operands(leaf), leaf.param, vector_bits=np.int64(VECTOR_BITS))
