"""The gradients on their way to the optimizer. Scalings and pulls wait for its kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from cbopt import clipping
from cbopt._core import stepping, trees
from cbopt._core.leaves import Adjustment, Leaf, Scalar, wider_dtype
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.storage import widen

Terms = Mapping[str, jax.Array | Adjustment]
"""By path, what a method adds to the loss's gradient, or how it adjusts that gradient."""


@dataclasses.dataclass(frozen=True)
class Gradients:
    """A tree of gradients, and the adjustments that are still to be made.

    Attributes:
        params: the parameters.
        tree: the gradients as last written out.
        pending: the adjustments, by path.
        penalised: the paths at which a method has changed them since a chain last did.
    """

    params: PyTree
    tree: PyTree
    pending: Mapping[str, Adjustment] = dataclasses.field(default_factory=dict)
    penalised: frozenset[str] = frozenset()

    def written_out(self) -> PyTree:
        return stepping.adjusted(self.params, self.tree, self.pending)

    def scalings(self) -> dict[str, tuple[jax.Array, Scalar]]:
        """The gradients that wait for a factor and no more, each with that factor."""
        leaves, pending = leaves_by_path(self.tree), self.pending.items()
        return {
            p: (leaves[p], x.scale) for p, x in pending if x.pull is None and x.scale is not None
        }

    def through(
        self, tx: optax.GradientTransformation, state: optax.OptState, extra: Mapping[str, Any]
    ) -> tuple[Self, optax.OptState]:
        """After a member of a chain."""
        leaves = leaves_by_path(self.tree)
        if self.params is None or not clipping.only_scales(tx) or not self._are_plain(leaves):
            tx = optax.with_extra_args_support(tx)
            tree, state = tx.update(self.written_out(), state, self.params, **extra)
            return type(self)(self.params, tree), state
        weights = leaves_by_path(self.params)
        unclipped = {
            path: Leaf(jnp.asarray(weights[path]), jnp.asarray(grad), {}, self._pending(path))
            for path, grad in leaves.items()
        }
        pending = clipping.as_adjustments(tx, unclipped)
        return dataclasses.replace(self, pending=pending, penalised=frozenset()), state

    def plus(self, terms: Terms, weights: Mapping[str, Any], seen: Mapping[str, Any]) -> Self:
        """With a method's terms. `seen` are the gradients that it was shown."""
        if not terms:
            return self
        leaves, pending, written = leaves_by_path(self.tree), dict(self.pending), {}
        for path in (path for path in terms if path in leaves):
            term, own = terms[path], self._pending(path)
            if isinstance(term, Adjustment) and self._can_wait(path, term):
                pending[path] = own if term.scale is None else own.scaled(term.scale)
                if term.anchor is not None:
                    pending[path] = pending[path]._replace(pull=term.pull, anchor=term.anchor)
                continue
            if pending.pop(path, None) is not None:
                leaves[path] = own.written(weights[path], leaves[path])
            grad = jnp.asarray(leaves[path], wider_dtype(weights[path], leaves[path]))
            written[path] = plus(grad, as_term(term, weights[path], seen[path]))
        tree = replace_leaves(self.tree, written)
        return type(self)(self.params, tree, pending, self.penalised | terms.keys())

    def _pending(self, path: str) -> Adjustment:
        return self.pending.get(path, Adjustment())

    def _can_wait(self, path: str, term: Adjustment) -> bool:
        """A kernel takes one anchor, and a method's scale is for the loss's gradient alone."""
        has_two_anchors = term.anchor is not None and self._pending(path).anchor is not None
        only_pulls = term.scale is None and term.pull is not None
        return not has_two_anchors and (only_pulls or path not in self.penalised)

    def _are_plain(self, leaves: Mapping[str, Any]) -> bool:
        """Whether there are some, and all are real floats, each with a parameter like it."""
        weights = leaves_by_path(self.params)
        return bool(leaves) and all(
            trees.is_trainable(x) and trees.is_trainable(weights.get(path))
            for path, x in leaves.items()
        )


def as_term(term: jax.Array | Adjustment, weight: jax.Array, seen: jax.Array) -> jax.Array:
    """What `term` adds to the gradient."""
    if not isinstance(term, Adjustment):
        return term
    if term.scale is None:
        return term.of(weight, jnp.zeros_like(seen))
    return term._replace(scale=term.scale - 1).of(weight, seen)


def plus(x: jax.Array, term: jax.Array | float) -> jax.Array:
    """x + term, in the dtype of `x`."""
    wide = widen(x)
    return (wide + jnp.asarray(term, wide.dtype)).astype(jnp.result_type(x))
