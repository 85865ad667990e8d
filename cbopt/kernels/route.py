"""The one place that chooses between a C++ kernel and the jax.numpy rule."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from cbopt._core.blocks import BLOCK, Blocks
from cbopt._core.leaves import Adjustment, Leaf, Stepped
from cbopt.kernels.library import MEASURE, STEP, cpu_kernels

MIN_KERNEL_SIZE = 1 << 15
"""Smaller leaves stay with XLA, which can fuse their step with the making of their gradient."""
VECTOR_BITS = 512
"""The widest vectors that a kernel may use. All widths give the same bits."""
# XLA needs only two passes for momentum, so its kernel pays once the model outgrows the caches.
_MIN_TREE_FACTORS = {"momentum": 256}

Reference = Callable[[Any, Leaf], Stepped]


def for_tree(kernel: str | None, params: Any) -> str | None:
    """`kernel`, or None if a model of this size is faster without it."""
    sizes = [getattr(leaf, "size", 0) for leaf in jax.tree.leaves(params)]
    total = sum(size for size in sizes if isinstance(size, int))
    return kernel if total >= MIN_KERNEL_SIZE * _MIN_TREE_FACTORS.get(kernel or "", 0) else None


def suits(leaf: Leaf) -> bool:
    """Whether the kernels are in use, know this leaf's formats, and pay at its size."""
    known = ("float64",) if leaf.dtype == jnp.float64 else ("float32", "bfloat16")
    floats = [leaf.param, leaf.grad, leaf.adjustment.anchor]
    floats += [slot for slot in leaf.slots.values() if not isinstance(slot, Blocks)]
    has_codes = any(isinstance(slot, Blocks) for slot in leaf.slots.values())
    meshes = (jax.typeof(leaf.param).sharding.mesh, jax.sharding.get_abstract_mesh())
    return (
        isinstance(leaf.param.size, int)  # Not so under shape polymorphism.
        and leaf.param.size >= MIN_KERNEL_SIZE
        and all(x is None or x.dtype.name in known for x in floats)
        and not (has_codes and (leaf.param.size % BLOCK or leaf.dtype == jnp.float64))
        # A custom call would drop the sharding that other meshes keep in an array's type.
        and all(kind == jax.sharding.AxisType.Auto for mesh in meshes for kind in mesh.axis_types)
        and cpu_kernels()
    )


def in_order(leaves: Mapping[str, Leaf]) -> Mapping[str, Leaf]:
    """`leaves`, waiting for all of their gradients.

    The backward pass reads a weight after it has made that weight's gradient. Unless the step
    waits for the end of that pass, XLA copies the weight first.
    """
    if len(leaves) < 2 or not any(map(suits, leaves.values())):
        return leaves
    firsts = [leaf.grad[(0,) * leaf.grad.ndim].astype(jnp.float32) for leaf in leaves.values()]
    after = functools.reduce(jnp.maximum, firsts)
    return {path: leaf._replace(after=after) for path, leaf in leaves.items()}


def run(kernel: str | None, reference: Reference, coefficients: Any, leaf: Leaf) -> Stepped:
    """`reference(coefficients, leaf)`, by `kernel` where that is faster.

    `coefficients` is a NamedTuple of scalars, whose None and bool fields are static.
    """
    has_narrow_factors = kernel == "adafactor" and any(
        slot.dtype != leaf.dtype for slot in jax.tree.leaves(leaf.slots)
    )
    if kernel is None or has_narrow_factors or not suits(leaf):
        return reference(coefficients, leaf)
    static = coefficients._make(
        x if x is None or isinstance(x, bool) else ... for x in coefficients
    )
    numbers = [0.0 if x is None else x for x in coefficients]
    return _run(kernel, reference, static, numbers, leaf)


def squared_norm(param: jax.Array, grad: jax.Array, adjustment: Adjustment) -> jax.Array:
    """That of the adjusted gradient, which is never written out."""
    adjustment = adjustment._replace(anchor=None) if adjustment.pull is None else adjustment
    # Without an anchor the parameter is not read, and must not hold up its own step.
    leaf = Leaf(grad if adjustment.anchor is None else param, grad, {}, adjustment)
    return (_measure if suits(leaf) else _measure_portably)(leaf)


# Jitted, so that leaves of one shape share a trace and an eager loop compiles once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(kernel: str, reference: Reference, static: Any, numbers: list[Any], leaf: Leaf) -> Stepped:
    def portable(numbers: list[jax.Array], leaf: Leaf) -> Stepped:
        fields = (x if fixed is ... else fixed for x, fixed in zip(numbers, static, strict=True))
        return reference(static._make(fields), leaf)

    numbers = [jnp.asarray(x, leaf.dtype) for x in numbers]
    return _either(functools.partial(_call_step, kernel), portable)(numbers, leaf)


@jax.jit
def _measure(leaf: Leaf) -> jax.Array:
    return _either(_call_measure, _measure_portably)(leaf)


def _measure_portably(leaf: Leaf) -> jax.Array:
    return jnp.sum(jnp.square(leaf.adjustment.of(leaf.param, leaf.grad)))


def _either(on_cpu: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
    """`on_cpu`, but `portable` under vmap, under differentiation and on other platforms."""

    @custom_vmap
    def native(*args: Any) -> Any:
        return jax.lax.platform_dependent(*args, cpu=on_cpu, default=portable)

    @native.def_vmap
    def _(size: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        results = jax.vmap(portable, axes, axis_size=size)(*args)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *args: native(*args))
    differentiable.defjvp(functools.partial(jax.jvp, portable))
    return differentiable


def _gradient_operands(leaf: Leaf) -> list[jax.Array]:
    scale, pull, anchor = leaf.adjustment
    numbers = (1 if scale is None else scale, 0 if pull is None else pull)
    anchor = jnp.zeros(0, leaf.dtype) if anchor is None else anchor
    return [*(jnp.asarray(x, leaf.dtype) for x in numbers), leaf.grad, anchor]


def _call_step(kernel: str, numbers: list[jax.Array], leaf: Leaf) -> Stepped:
    # Flattening puts the slots in alphabetical order, and codes before their scales.
    in_place, structure = jax.tree.flatten((leaf.param, leaf.slots))
    count, salt = leaf.dither or (0, 0)
    operands = [jnp.stack(numbers), jnp.int32(count), jnp.uint32(salt), *_gradient_operands(leaf)]
    operands.append(jnp.zeros(()) if leaf.after is None else leaf.after)
    new = jax.ffi.ffi_call(
        STEP,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in in_place],
        input_output_aliases={len(operands) + i: i for i in range(len(in_place))},
    )(*operands, *in_place, kernel=kernel, vector_bits=np.int64(VECTOR_BITS))
    return Stepped(*jax.tree.unflatten(structure, new))


def _call_measure(leaf: Leaf) -> jax.Array:
    call = jax.ffi.ffi_call(MEASURE, jax.ShapeDtypeStruct((), leaf.dtype))
    return call(*_gradient_operands(leaf), leaf.param, vector_bits=np.int64(VECTOR_BITS))
