"""Whether a model's inputs are a batch of separate examples, and how to take some of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import optax
from jax.extend.core import JaxprEqn

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree
from cbopt.units.program import jaxprs
from cbopt.units.program.tracing import trace

Args = tuple[Any, ...]

# With a prime number of examples, an axis that holds them is known by its length.
_PRIME = 1009
_WITH_A_BODY = {*jaxprs.CALLS, *jaxprs.CUSTOM_DERIVATIVES, jaxprs.REMAT, "scan", "shard_map"}


def length(args: Args) -> int:
    """The length of the first axis that all inputs share, or 0 if there is none."""
    arrays = [x for x in jax.tree.leaves(args) if getattr(x, "ndim", 0)]
    is_shared = any(x.ndim > 1 for x in arrays) and len({len(x) for x in arrays}) == 1
    return len(arrays[0]) if is_shared else 0


def are_separate(fn: Callable[..., Any], params: PyTree, args: Args) -> bool:
    """Whether the model treats each entry of that axis alone: no graph's nodes, and no sequence."""
    shapes = _each(
        lambda x: jax.ShapeDtypeStruct((_PRIME, *x.shape[1:]), jax.typeof(x).dtype), args
    )
    try:
        body = trace(fn, (params, *shapes), {}, abstract=True).body
    except Exception:  # It took the whole inputs, so it depends on their length.
        return False
    return not any(map(_mixes, _equations(body)))


def examples(args: Args, part: slice) -> Args:
    return _each(lambda x: replicated(x)[part], args)


def piece(args: Args, index: jax.Array, size: int) -> Args:
    return _each(lambda x: jax.lax.dynamic_slice_in_dim(replicated(x), index * size, size), args)


def in_pieces(add_up: Callable[[Args], PyTree], args: Args, size: int | None) -> PyTree:
    """The sum of `add_up` over pieces of at most `size` examples."""
    total = length(args)
    if size is None or total <= size:
        return add_up(args)

    rest = total % size or size  # The first piece starts the sums.
    start = add_up(examples(args, slice(total - rest, total)))
    pieces = (total - rest) // size
    return jax.lax.fori_loop(
        0, pieces, lambda i, x: optax.tree.add(x, add_up(piece(args, i, size))), start
    )


def _each(change: Callable[[Any], Any], args: Args) -> Args:
    return jax.tree.map(lambda x: change(x) if getattr(x, "ndim", 0) else x, args)


def _equations(body: jaxprs.Body) -> Iterator[JaxprEqn]:
    for eqn in body.jaxpr.eqns:
        yield eqn
        inner = [*map(jaxprs.unpack, eqn.params.get("branches", ()))]
        inner += [jaxprs.unpack(eqn.params["body_jaxpr"])] if "body_jaxpr" in eqn.params else []
        for each in [jaxprs.body(eqn)] if jaxprs.name(eqn) in _WITH_A_BODY else inner:
            yield from _equations(each)


def _mixes(eqn: JaxprEqn) -> bool:
    """Whether the operation sums over examples, pairs them up, or moves values between them."""

    def along(var: Any) -> list[int]:
        return [axis for axis, n in enumerate(jaxprs.shape(var)) if n and n % _PRIME == 0]

    if jaxprs.name(eqn) == "scan":
        return eqn.params["length"] % _PRIME == 0
    if jaxprs.name(eqn) in _WITH_A_BODY or not any(map(along, eqn.invars)):
        return False
    is_kept = max((len(along(var)) for var in eqn.outvars), default=1) == 1
    return not is_kept or bool(set(along(eqn.invars[0])) & set(_worked_axes(eqn)))


def _worked_axes(eqn: JaxprEqn) -> Iterable[int]:
    """The axes of the first operand along which an operation that keeps their length works."""
    name, params = jaxprs.name(eqn), eqn.params
    if name == "gather":
        return params["dimension_numbers"].start_index_map
    if name.startswith("scatter"):
        return params["dimension_numbers"].scatter_dims_to_operand_dims
    if name == "conv_general_dilated":
        return params["dimension_numbers"].lhs_spec[2:]
    if name.startswith("reduce_window"):
        return [axis for axis, n in enumerate(params["window_dimensions"]) if n > 1]
    if name.startswith("cum"):
        return [params["axis"]]
    if name == "sort":
        return [params["dimension"]]
    return params["dimensions"] if name == "rev" else ()
