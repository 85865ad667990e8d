"""What JAX's primitives are called and how they hold their bodies, in each supported version."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.extend.core import JaxprEqn

T = TypeVar("T")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These change at most the precision, the placement or the label of a value.
COPIES = _names("""
    convert_element_type copy device_put layout_constraint mesh_cast name pvary reduce_precision
    relayout reshard sharding_constraint stage stop_gradient
""")

# Each entry of the result depends on the same entry of each operand, and on nothing else.
ELEMENTWISE = COPIES | _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp complex conj cos cosh cospi digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul ne neg
    nextafter not one_minus_square or polygamma polynomial pow real regularized_incomplete_beta rem
    round rsqrt select_n sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
""")

REDUCTIONS = _names("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
COLLECTIVES = _names("pmax pmin psum psum_invariant")
CALLS = _names("call closed_call eval_jaxpr jit")
CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")
REMAT = "remat2"

# With jax_remat3, jax_custom_jvp3 and jax_custom_vjp3, one primitive holds an object for each.
_HIGH_LEVEL = "call_hi_primitive"


class Body(NamedTuple):
    """A jaxpr and the values of its constants."""

    jaxpr: Any
    consts: Sequence[Any]


def unpack(jaxpr: Any) -> Body:
    """The body held by an open or a closed jaxpr, which later versions make one class."""
    return Body(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))


def name(eqn: JaxprEqn) -> str:
    """The name of the operation, the same whichever of JAX's implementations of it is on."""
    if eqn.primitive.name != _HIGH_LEVEL:
        return eqn.primitive.name
    kind: type = type(_operation(eqn))
    return _name_of(kind)


def _operation(eqn: JaxprEqn) -> Any:
    return next((value for value in eqn.params.values() if hasattr(value, "expand")), None)


@functools.cache
def _name_of(kind: type) -> str:
    """JAX keeps these classes private, so they are known by the public call that makes each."""
    with_jvp, with_vjp = jax.custom_jvp(lambda x: -x), jax.custom_vjp(lambda x: -x)
    with_jvp.defjvp(lambda xs, slopes: (-xs[0], -slopes[0]))
    with_vjp.defvjp(lambda x: (-x, None), lambda _, slope: (-slope,))
    examples: dict[str, Any] = {
        "name": lambda x: checkpoint_name(x, ""),
        "custom_jvp_call": with_jvp,
        "custom_vjp_call": with_vjp,
        REMAT: jax.checkpoint(lambda x: -x),
    }
    for name, example in examples.items():
        if any(type(_operation(eqn)) is kind for eqn in jax.make_jaxpr(example)(0.0).eqns):
            return name
    return kind.__name__


def remat_options(eqn: JaxprEqn) -> dict[str, Any]:
    """The arguments of `jax.checkpoint` that made a remat."""
    params = _operation(eqn).params if eqn.primitive.name == _HIGH_LEVEL else eqn.params
    return {key: params[key] for key in ("prevent_cse", "policy") if key in params}


def body(eqn: JaxprEqn) -> Body:
    """The body of a call, a custom derivative, a remat, a scan or a shard_map."""
    if eqn.primitive.name == _HIGH_LEVEL:
        operation = _operation(eqn)
        if "jaxpr" in operation.params:
            return unpack(operation.params["jaxpr"])

        def expand(*operands: Any) -> list[Any]:
            arguments = jax.tree.unflatten(operation.in_tree, operands)
            return jax.tree.leaves(operation.expand(*arguments))

        with eqn.ctx.manager:
            return unpack(jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars)))
    return unpack(eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"])


@contextlib.contextmanager
def plain_scans() -> Iterator[None]:
    """Turns `jax_scan3` off. With it a scan hides its carry in references, which have no rules."""
    if not jax.config.values.get("jax_scan3"):
        yield
        return
    jax.config.update("jax_scan3", False)
    try:
        yield
    finally:
        jax.config.update("jax_scan3", True)


def scan_operands(eqn: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """One item for each operand of a scan, split into constants, carry and scanned inputs."""
    if "ft_in" in eqn.params:
        consts, carry, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        consts, carry = eqn.params["num_consts"], eqn.params["num_carry"]
    items = list(operands)
    return items[:consts], items[consts : consts + carry], items[consts + carry :]


def shape(var: Any) -> tuple[int, ...]:
    """The shape of a variable or literal. A token has that of a scalar."""
    return getattr(var.aval, "shape", ())


def is_float(var: Any) -> bool:
    """Whether a variable or literal holds real or complex floats."""
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)


def sharded_axes(spec: Any) -> set[int]:
    """The axes that a shard_map's partition spec splits."""
    return {axis for axis, names in enumerate(spec) if names}


def axis_names() -> tuple[Hashable, ...]:
    """The named axes of the `pmap`, `vmap` and `shard_map` calls around this code.

    JAX has no stable way to list vmap's, so the answer may only serve to refuse something.
    """
    listed = getattr(core, "unsafe_get_axis_names_DO_NOT_USE", None)
    names = listed() if listed else jax.sharding.get_abstract_mesh().manual_axes
    return tuple(name for name in names if name != "_internal_pmap_axis_name")
