"""When XLA may start on each leaf. Nothing here changes a value.

XLA's CPU scheduler starts all that is ready, so whatever a leaf needs on its way exists for all
leaves at once. That memory is mapped afresh in each call, which takes longer than the step. One
leaf after another, each reuses the last one's buffers while they are in the cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from cbopt._core.meshes import is_split


def when_made(arrays: list[jax.Array]) -> jax.Array:
    """A number that cannot be had before all of `arrays`."""
    firsts = [_first(x).astype(jnp.float32) for x in jax.lax.stop_gradient(arrays)]
    return functools.reduce(jnp.maximum, firsts)


def _first(x: jax.Array) -> jax.Array:
    if not is_split(x):
        return x[(0,) * x.ndim]
    # An Explicit mesh refuses such a slice, but takes a gather.
    everywhere = jax.typeof(x).sharding.update(spec=PartitionSpec())
    return x.at[(jnp.zeros(1, jnp.int32),) * x.ndim].get(out_sharding=everywhere)[0]


def is_pending(x: jax.Array) -> jax.Array:
    """Whether the program has yet to work `x` out entry by entry, as it has a clipped gradient.

    It should then be `written_after` the last leaf. For an argument of the program or a product of
    matrices, that copy would be one pass more. Lowering makes the answer a constant.
    """
    return _is_pending_p.bind(jax.lax.stop_gradient(x))


def _lower_is_pending(_: mlir.LoweringRuleContext, x: ir.Value) -> list[Any]:
    maker = getattr(x.owner, "name", "argument").removeprefix("stablehlo.")
    is_whole = maker in ("argument", "dot_general", "transpose", "convolution")
    return [mlir.ir_constant(np.bool_(not is_whole))]


_is_pending_p = Primitive("cbopt_is_pending")
_is_pending_p.def_abstract_eval(lambda _: ShapedArray((), np.bool_))
_is_pending_p.def_impl(lambda _: jnp.asarray(False))
batching.primitive_batchers[_is_pending_p] = lambda args, _: (_is_pending_p.bind(*args), None)
mlir.register_lowering(_is_pending_p, _lower_is_pending, cacheable=False)


def written_after(after: jax.Array, x: jax.Array) -> jax.Array:
    """A copy of `x` that waits for `after`. What makes `x`, such as a clip, fuses into it."""
    always = after.view(jnp.uint32) | jnp.uint32(1) != 0
    return jnp.where(always, x, jnp.zeros_like(x))


def as_one_task(function: Callable[[], Any], idle: Callable[[], Any]) -> Any:
    """`function()`. `idle` never runs, and returns just what it overwrites, or else zeros.

    XLA copies what a kernel overwrites if someone keeps it, as `optax.MultiSteps` keeps the state.
    It moves no copy out of a conditional, so those wait for the kernel's turn.
    """
    return jax.lax.cond(jax.lax.optimization_barrier(True), function, idle)
