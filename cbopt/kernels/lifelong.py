"""The call to `lifelong`'s kernel. It pays at every size, since the rule has many small parts."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from cbopt.kernels import route
from cbopt.kernels.either import either
from cbopt.kernels.library import LIFELONG

# In the order of `LifelongCall::Constants`, in call.h.
_CONSTANTS = ("short", "long", "youth", "largest", "faint", "hold", "push")


def lifelong_step(
    portable: Callable[..., Any],
    constants: Mapping[str, float],
    has_outputs_first: bool,
    additive: bool,
) -> Callable[..., Any]:
    """`portable(now, param, grad, state) -> (result, state, slope)`, natively where it can be."""

    def native(now: jax.Array, param: jax.Array, grad: jax.Array, state: Any) -> Any:
        slots, structure = jax.tree.flatten(state)
        results = [jax.typeof(x) for x in (param, now[0], *slots)]
        in_place = {3 + i: 2 + i for i in range(len(slots))} | ({} if additive else {2: 0})
        call = jax.ffi.ffi_call(
            LIFELONG, results, input_output_aliases=in_place, vmap_method="broadcast_all"
        )
        result, slope, *slots = call(
            *(now, grad, param, *slots),
            constants=np.array([constants[name] for name in _CONSTANTS], np.float32),
            has_outputs_first=has_outputs_first,
            is_additive=additive,
            vector_bits=np.int64(route.VECTOR_BITS),
        )
        return result, jax.tree.unflatten(structure, slots), slope

    return either(native, portable)
