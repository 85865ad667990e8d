"""One operation with two implementations, of which only the portable one can go everywhere.

What a program is for is known only when it is lowered. `jax.lax.platform_dependent` tells
platforms apart, but neither an export from a compilation, nor one device from several.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

Function = Callable[..., Any]


def either(native: Function, portable: Function, spread: Function | None = None) -> Function:
    """`native` where it can run, and `portable` elsewhere and under differentiation.

    `spread` stands in for `native` in a program that `jit` spreads over several CPU devices. All
    take and return the same trees of arrays, and close over no tracer.
    """

    @custom_vmap
    def chosen(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(portable, return_shape=True)(*args)
        results = _either_p.bind(
            *jax.tree.leaves(args),
            native=jax.make_jaxpr(native)(*args),
            portable=jaxpr,
            spread=jax.make_jaxpr(spread)(*args) if spread else None,
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @chosen.def_vmap
    def _(size: int, is_batched: list[Any], *args: Any) -> tuple[Any, Any]:
        over = functools.partial(jax.vmap, in_axes=_axes(tuple(is_batched)), axis_size=size)
        varies = _batched_results(over, portable, args)
        if all(jax.tree.leaves(varies)):
            return either(over(native), over(portable))(*args), varies
        # A kernel would repeat for each member what they all share.
        return over(portable, out_axes=_axes(varies))(*args), varies

    differentiable = jax.custom_jvp(lambda *args: chosen(*args))
    differentiable.defjvp(functools.partial(_jvp, portable), symbolic_zeros=True)
    return differentiable


def _axes(is_batched: Any) -> Any:
    return jax.tree.map(lambda batched: 0 if batched else None, is_batched)


def _batched_results(over: Function, function: Function, args: tuple[Any, ...]) -> Any:
    """Which results of `function` differ between the members of the vmap that is `over` it."""
    found, witness = [], custom_vmap(lambda results: results)

    @witness.def_vmap
    def _(size: int, is_batched: list[Any], results: Any) -> tuple[Any, Any]:
        found.extend(is_batched)
        return results, is_batched[0]

    shapes = jax.eval_shape(over(lambda *args: witness(function(*args))), *args)
    return found[0] if found else jax.tree.map(lambda _: False, shapes)


def _jvp(function: Function, primals: Any, tangents: Any) -> Any:
    """Along the inputs that move. A zero tangent would turn an infinite slope into NaN."""
    values, structure = jax.tree.flatten(primals)
    slopes = {
        i: x for i, x in enumerate(jax.tree.leaves(tangents)) if not isinstance(x, SymbolicZero)
    }

    def of_moving(moving: dict[int, jax.Array]) -> Any:
        leaves = [moving.get(i, x) for i, x in enumerate(values)]
        return function(*jax.tree.unflatten(structure, leaves))

    return jax.jvp(of_moving, ({i: values[i] for i in slopes},), (slopes,))


def _lower(
    context: mlir.LoweringRuleContext,
    *args: Any,
    native: ClosedJaxpr,
    portable: ClosedJaxpr,
    spread: ClosedJaxpr | None,
) -> Any:
    module = context.module_context
    # XLA would gather the operands of a custom call if they were split, which Auto axes hide.
    mesh = jax.sharding.get_abstract_mesh()
    is_split = any(isinstance(x, ShapedArray) and any(x.sharding.spec) for x in context.avals_in)
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    is_local = is_alone or not (mesh.empty or mesh.auto_axes or is_split)
    # An export may be loaded where cbopt is not.
    can_run = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    has_devices = getattr(module.axis_context, "device_assignment", None) is not None
    fast = native if is_local else spread if has_devices else None
    jaxpr = fast if can_run and fast is not None else portable
    return mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)(context, *args)


_either_p = Primitive("cbopt_either")
_either_p.multiple_results = True
_either_p.def_abstract_eval(lambda *_, portable, **__: portable.out_avals)
_either_p.def_impl(lambda *args, portable, **_: jaxpr_as_fun(portable)(*args))
mlir.register_lowering(_either_p, _lower)
