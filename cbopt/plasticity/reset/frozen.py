"""Finds the tensors that an optimizer never trains, from where their gradients go."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import optax
from jax.extend.core import JaxprEqn

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path
from cbopt.plasticity import flows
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
    gradients = [frozenset({path} if x.shape else ()) for path, x in weights.items()]
    remembered = [flows.NONE] * len(jax.tree.leaves(state))
    for _ in range(3):  # A gradient may wait in the state for a step or two.
        inputs = [*gradients, *remembered, *[flows.NONE] * len(weights)]
        reached = flows.follow(closed.jaxpr, inputs, _through_arrays)
        remembered = reached[len(outputs) :]
    trained = {path for path, found in zip(outputs, reached, strict=False) if path in found}
    frozen = {path for path, x in weights.items() if x.shape and path not in trained}
    # An optimizer that trains nothing at all is there to leave the work to the method.
    return frozenset(frozen if trained else ())


def _through_arrays(eqn: JaxprEqn, operands: list[flows.Labels]) -> flows.Labels:
    """A global norm, or a test for NaN, reads a gradient without training, and gives a scalar."""
    pairs = zip(eqn.invars, operands, strict=False)
    return flows.union([labels for var, labels in pairs if jaxprs.shape(var)])
