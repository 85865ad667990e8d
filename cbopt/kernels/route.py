"""The one place that chooses between a C++ kernel and the jax.numpy rule."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from cbopt.kernels.library import TARGET, cpu_kernels

MIN_KERNEL_SIZE = 1 << 15
"""Smaller leaves stay with XLA, which can fuse their step with the making of their gradient."""
# XLA needs only two passes for momentum, so its kernel pays once the model outgrows the caches.
_MIN_TREE_FACTORS = {"momentum": 256}

# The dtypes of (parameter, gradient) that kernels.cc knows, and the state that goes with them.
_STATE_DTYPES = {
    ("float32", "float32"): "float32",
    ("float32", "bfloat16"): "float32",
    ("bfloat16", "bfloat16"): "float32",
    ("bfloat16", "float32"): "float32",
    ("float64", "float64"): "float64",
}

Slots = dict[str, jax.Array]
Stepped = tuple[jax.Array, Slots]
Reference = Callable[[Any, jax.Array, jax.Array, Slots], Stepped]


def for_tree(kernel: str | None, params: Any) -> str | None:
    """`kernel`, or None if a model of this size is faster without it."""
    sizes = [getattr(leaf, "size", 0) for leaf in jax.tree.leaves(params)]
    total = sum(size for size in sizes if isinstance(size, int))
    return kernel if total >= MIN_KERNEL_SIZE * _MIN_TREE_FACTORS.get(kernel or "", 0) else None


def run(
    kernel: str | None,
    reference: Reference,
    coefficients: Any,
    param: jax.Array,
    grad: jax.Array,
    slots: Slots,
) -> Stepped:
    """`reference(coefficients, param, grad, slots)`, by `kernel` where that is faster.

    `coefficients` is a NamedTuple of scalars, whose None and bool fields are static.
    """
    dtype = _STATE_DTYPES.get((param.dtype.name, grad.dtype.name))
    if kernel is None or dtype is None or not _suits_kernel(param, slots, dtype):
        return reference(coefficients, param, grad, slots)
    static = coefficients._make(
        x if x is None or isinstance(x, bool) else ... for x in coefficients
    )
    numbers = [0.0 if x is None else x for x in coefficients]
    return _dispatch(kernel, reference, static, dtype, numbers, param, grad, slots)


def _suits_kernel(param: jax.Array, slots: Slots, state_dtype: str) -> bool:
    meshes = (jax.typeof(param).sharding.mesh, jax.sharding.get_abstract_mesh())
    return (
        isinstance(param.size, int)  # Not so under shape polymorphism.
        and param.size >= MIN_KERNEL_SIZE
        and all(slot.dtype == state_dtype for slot in slots.values())
        # A custom call would drop the sharding that other meshes keep in an array's type.
        and all(kind == jax.sharding.AxisType.Auto for mesh in meshes for kind in mesh.axis_types)
        and cpu_kernels()
    )


# Jitted, so that leaves of one shape share a trace and an eager loop compiles once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _dispatch(
    kernel: str, reference: Reference, static: Any, dtype: str, numbers: list[Any], *leaf: Any
) -> Stepped:
    """The kernel, but `reference` under vmap, under differentiation and on other platforms."""

    def portable(numbers: list[jax.Array], *leaf: Any) -> Stepped:
        fields = (x if fixed is ... else fixed for x, fixed in zip(numbers, static, strict=True))
        return reference(static._make(fields), *leaf)

    @custom_vmap
    def native(*args: Any) -> Stepped:
        on_cpu = functools.partial(_call, kernel)
        return jax.lax.platform_dependent(*args, cpu=on_cpu, default=portable)

    @native.def_vmap
    def _(size: int, is_batched: list[Any], *args: Any) -> tuple[Stepped, Any]:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        stepped = jax.vmap(portable, axes, axis_size=size)(*args)
        return stepped, jax.tree.map(lambda _: True, stepped)

    differentiable = jax.custom_jvp(lambda *args: native(*args))
    differentiable.defjvp(functools.partial(jax.jvp, portable))
    return differentiable([jnp.asarray(x, dtype) for x in numbers], *leaf)


def _call(
    kernel: str, numbers: list[jax.Array], param: jax.Array, grad: jax.Array, slots: Slots
) -> Stepped:
    names = sorted(slots)  # The kernels take their slots in alphabetical order.
    in_place = [param, *(slots[name] for name in names)]
    param, *new = jax.ffi.ffi_call(
        TARGET,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in in_place],
        input_output_aliases={2 + i: i for i in range(len(in_place))},
    )(jnp.stack(numbers), grad, *in_place, kernel=kernel)
    return param, dict(zip(names, new, strict=True))
