"""`find_matrices`."""

import collections
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from cbopt._core.matrices import Matrix
from cbopt._core.paths import PyTree
from cbopt.units.declare import Units
from cbopt.units.finding import reasons
from cbopt.units.finding.report import in_reading_order
from cbopt.units.finding.survey import survey, unread
from cbopt.units.finding.wiring import Use

_Role = Literal["embedding", "head", "hidden"]


def find_matrices(
    fn: Callable[..., Any], params: PyTree, /, *args: Any, **kwargs: Any
) -> dict[str, Matrix]:
    """Finds how a model uses each weight: its input, output and stack axes, and its role.

    A weight whose features no other layer reads is a "head". One whose rows are looked up, or
    picked by one-hot rows, is an "embedding", even if it is the head too. A depthwise convolution
    is a stack of filters. Biases and scales are not in the result, whatever their rank. Nor is a
    weight that is used in a way that is not understood, and a warning names it.

    Without this function's result, cbopt reads the same from the tree alone. It knows Equinox's
    layers by type, and takes further leading axes for a stack. Otherwise it goes by names: Flax's
    `query`, `key`, `value` and `out` are attention; `kernel` or `w` has its outputs last, unless
    the shape of its bias shows otherwise; `embedding`, `wte` or `table` is an embedding; `head`,
    `logits` or `classifier` is a head; `bias` and `scale` are vectors. A matrix of another name or
    of rank 3 that has no bias is in doubt, and so is a convolution with one input channel.

    Args:
        fn: the model or the loss, as for `find_units`. It is traced, not run.
        params: the tree that the optimizer will get, an Equinox model, or an NNX model.
        *args: example inputs, or their shapes.
        **kwargs: likewise, by keyword.

    Returns:
        A dict from paths to `Matrix`, for the `matrices` argument of `muon` and others.

    Raises:
        ValueError: if there is no matrix.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> params = {"table": jnp.ones((9, 4)), "w": jnp.ones((8, 4)), "out": jnp.ones((8, 2))}
        >>> model = lambda p, tokens: jnp.tanh(p["table"][tokens] @ p["w"].T) @ p["out"]
        >>> for path, matrix in cbopt.find_matrices(model, params, jnp.arange(5)).items():
        ...     print(path, matrix)
        out Matrix(inputs=(0,), outputs=(1,), stack=(), role='head')
        table Matrix(inputs=(0,), outputs=(1,), stack=(), role='embedding')
        w Matrix(inputs=(1,), outputs=(0,), stack=(), role='hidden')
    """
    found, wiring, candidates = survey("find_matrices", fn, params, args, kwargs)
    stacks = _stacks(found)
    outputs = {p for c in candidates if not c.hidden and c.reason not in _INNER for p in c.paths}
    outputs -= {p for c in candidates if c.hidden or c.reason in _INNER for p in c.paths}
    matrices, unknown = {}, unread(wiring)
    for path, uses in wiring.uses.items():
        role: _Role = "head" if path in outputs else "hidden"
        if any(use.picks_rows for use in uses):
            uses, role = [use for use in uses if use.picks_rows], "embedding"
        if matrix := _matrix(wiring.shapes[path], uses[0], stacks[path], role):
            matrices[path] = matrix
        elif sum(n > 1 for n in wiring.shapes[path]) > 1:
            unknown.append(path)
    for path, axis in wiring.tables.items():
        rank = len(wiring.shapes[path])
        # Experts' biases are looked up too, and so are experts that have another use.
        is_table = path not in matrices or axis not in matrices[path].stack
        if rank > 1 and is_table:
            others = [a for a in range(rank) if a != axis]
            matrices[path] = Matrix(axis, others, role="embedding")
    if not matrices:
        raise ValueError(
            "find_matrices found no matrix, because the function uses none of its first argument "
            "in a matrix product, a convolution or a lookup. Call it as find_matrices(fn, params, "
            "*inputs), and check that fn takes the parameters from there, not from a closure."
        )
    if unknown:
        warnings.warn(
            f"find_matrices cannot tell how the model uses {', '.join(sorted(unknown))}. They "
            "count as no matrices. Add any that are, as matrices | {path: cbopt.Matrix(0, 1)}.",
            stacklevel=2,
        )
    return in_reading_order(matrices)


# The last layer of a residual network without a head is still no head.
_INNER = (reasons.RESIDUAL, reasons.BESIDE_DATA, reasons.FROZEN_BASE)


def _stacks(groups: Mapping[str, Units]) -> dict[str, set[int]]:
    """Experts that one product computes all at once show only in that their units stay apart."""
    stacks = collections.defaultdict[str, set[int]](set)
    for units in groups.values():
        for axis in (*units.incoming, *units.outgoing):
            stacks[axis.path].update(axis.stack)
    return stacks


def _matrix(shape: tuple[int, ...], use: Use, stack: Collection[int], role: _Role) -> Matrix | None:
    """None if one axis of the tensor holds both inputs and outputs, as in a flat vector."""
    if use.inputs & use.outputs or len(shape) < 2:
        return None
    inputs, outputs = (sorted(axes - set(stack)) for axes in (use.inputs, use.outputs))
    others = [axis for axis in range(len(shape)) if axis not in inputs + outputs]
    short = [axis for axis in others if shape[axis] == 1]
    if not outputs and short:
        outputs = [short.pop()]
    copies = [axis for axis in others if shape[axis] > 1]
    return Matrix(sorted(inputs + short), outputs, stack=copies, role=role)
