"""The call to the kernel that stops a compiled program."""

import jax

from cbopt.kernels.either import either
from cbopt.kernels.library import REFUSE


def refusing(
    message: str, value: jax.Array, count: jax.Array, weights: list[jax.Array]
) -> jax.Array:
    """`value`. Where kernels run, it raises if just `count` weights, not 0, are NaN or +inf."""

    def native(value: jax.Array, count: jax.Array, weights: list[jax.Array]) -> jax.Array:
        call = jax.ffi.ffi_call(
            REFUSE, jax.typeof(value), input_output_aliases={0: 0}, vmap_method="broadcast_all"
        )
        return call(value, count, *weights, message=message)

    return either(native, lambda value, *_: value)(value, count, weights)
