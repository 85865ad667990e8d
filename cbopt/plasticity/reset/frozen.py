"""Finds the tensors that an optimizer never trains, from where their gradients go."""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.extend.core import Literal

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path
from cbopt.units.layout import Group
from cbopt.units.program import jaxprs


class Frozen:
    """The frozen tensors of one optimizer, worked out once for each structure of parameters."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        self._tx, self._known = tx, dict[Any, frozenset[str]]()

    def paths(self, params: PyTree) -> frozenset[str]:
        shapes = {
            path: jax.ShapeDtypeStruct(x.shape, x.dtype)
            for path, x in leaves_by_path(params).items()
            if hasattr(x, "dtype")
        }
        key = tuple(shapes.items())
        if key not in self._known:
            self._known[key] = _frozen(self._tx, trees.mirror(params, shapes))
        return self._known[key]


def check_trained(groups: Mapping[str, Group], frozen: Collection[str]) -> None:
    for group in groups.values():
        for path in (span.path for span in group.spans if span.path in frozen):
            raise ValueError(
                f"Group {group.name!r} resets {path!r}, but the optimizer freezes it, so it "
                "could never learn again. Train that tensor, or drop the group: "
                f"units.without({group.name!r})."
            )


def _frozen(tx: optax.GradientTransformation, params: PyTree) -> frozenset[str]:
    try:
        state = jax.eval_shape(tx.init, params)
        closed, (updates, _) = jax.make_jaxpr(tx.update, return_shape=True)(params, state, params)
    except Exception:  # It needs more arguments, or other gradients. `cbopt.check` has those.
        return frozenset()
    weights, outputs = leaves_by_path(params), leaf_paths(updates)
    bits = {path: 1 << index for index, path in enumerate(weights)}
    remembered = [0] * len(jax.tree.leaves(state))
    for _ in range(3):  # A gradient may wait in the state for a step or two.
        reached = _follow(closed.jaxpr, [*bits.values(), *remembered, *[0] * len(bits)])
        remembered = reached[len(outputs) :]
    trained = {path for path, found in zip(outputs, reached, strict=False) if found & bits[path]}
    frozen = {path for path, x in weights.items() if x.shape and path not in trained}
    # An optimizer that trains nothing at all is there to leave the work to the method.
    return frozenset(frozen if trained else ())


def _follow(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
    """For each output, the gradients that reach it, as bits.

    Not through scalars: a global norm, or a test for NaN, reads a gradient without training.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> int:
        return 0 if isinstance(var, Literal) or not jaxprs.shape(var) else known.get(var, 0)

    def union(sets: Sequence[int]) -> int:
        return functools.reduce(operator.or_, sets, 0)

    for eqn in jaxpr.eqns:
        operands = [*map(read, eqn.invars)]
        if eqn.primitive.name in jaxprs.CALLS:
            results = _follow(jaxprs.body(eqn).jaxpr, operands)
        elif eqn.primitive.name == "cond":
            branches = (jaxprs.unpack(branch).jaxpr for branch in eqn.params["branches"])
            results = [*map(union, zip(*(_follow(b, operands[1:]) for b in branches), strict=True))]
        else:
            results = [union(operands)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]
