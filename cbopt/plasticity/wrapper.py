"""The frame of a method that takes the inner optimizer's step and then edits some weights.

A method states its edit once. `step` makes it in the new parameters and `update` in the updates.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt._core import stepping, trees
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.plasticity.shards import put

Tensors = dict[str, jax.Array]


class Step(NamedTuple):
    """One step in progress. Its result is a tensor for each path: a weight or an update.

    Attributes:
        params: the tree of parameters before the step.
        old: its leaves.
        grads: the gradients. A path is missing where the gradient is `None`.
        additive: whether results are updates.
    """

    params: PyTree
    old: Tensors
    grads: Tensors
    additive: bool

    def editable(self, mask: trees.Mask | None, results: Tensors) -> list[str]:
        """The paths that `mask` marks and that have a gradient."""
        return [path for path in selected(mask, self.params) if path in results]

    def weight(self, path: str, result: jax.Array) -> jax.Array:
        """The weight that `result` stands for."""
        return optax.apply_updates(self.old[path], result) if self.additive else result

    def new_params(self, results: Tensors) -> PyTree:
        return replace_leaves(self.params, {p: self.weight(p, r) for p, r in results.items()})

    def assign(self, path: str, result: jax.Array, mask: Any, value: Any) -> jax.Array:
        """The result that gives the weight `value` where `mask` is set."""
        # Replacing the update, not adding to it, is what makes a zero exact.
        value = value - self.old[path] if self.additive else value
        return put(mask, value, result)


def checked_inner(inner: Any) -> optax.GradientTransformationExtraArgs:
    """`inner`, taking extra arguments."""
    if isinstance(inner, optax.MultiSteps):  # it takes them, but its type does not say so
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (callable(getattr(inner, "init", None)) and callable(getattr(inner, "update", None))):
        raise ValueError(
            f"inner must be an optax transformation, such as cbopt.adam(1e-3); got {inner!r}."
        )
    return optax.with_extra_args_support(inner)


def check_call(method: str, params: PyTree | None, state: Any, state_type: type) -> None:
    if params is None:
        raise ValueError(
            f"{method} reads the weights, so it needs them: call tx.update(grads, state, params)."
        )
    if not isinstance(state, state_type):
        raise ValueError(
            f"{method} needs the state that its own init made, not a {type(state).__name__}. "
            "Restore a checkpoint into tx.init(params) as the target. To go on from a plain "
            "optimizer's state, use tx.init(params)._replace(inner_state=that_state)."
        )


def selected(mask: trees.Mask | None, params: PyTree) -> Tensors:
    """The trainable tensors that `mask` marks."""
    weights = trees.trainable(leaves_by_path(params))
    paths = trees.masked_paths(mask, params, weights)
    return {path: weight for path, weight in weights.items() if path in paths}


def wrap(
    method: str,
    inner: optax.GradientTransformationExtraArgs,
    state_type: Any,
    init: Callable[[PyTree], Any],
    edit: Callable[..., tuple[Tensors, Any]],
    keywords: tuple[str, ...] = (),
) -> optax.GradientTransformationExtraArgs:
    """The transformation that follows `inner` with `edit(step, results, state, **own)`.

    The state has a field `inner_state`, which `edit` sees after the inner step. `keywords` are
    the extra arguments that go to `edit`; the others go to `inner`.
    """

    def init_or_outline(params: PyTree) -> Any:
        if not trees.is_placeholder(params):
            return init(params)
        own_fields = dict.fromkeys(state_type._fields, 0)  # None of them mirrors the parameters.
        return state_type(**own_fields | {"inner_state": inner.init(params)})

    def advance(
        additive: bool, params: PyTree, state: Any, grads: PyTree, extra: Mapping[str, Any]
    ) -> tuple[PyTree, Any]:
        check_call(method, params, state, state_type)
        own = {name: extra.get(name) for name in keywords}
        rest = {name: value for name, value in extra.items() if name not in keywords}
        if additive:
            tree, inner_state = inner.update(grads, state.inner_state, params, **rest)
        else:
            tree, inner_state = stepping.step(inner, params, state.inner_state, grads, **rest)
        step = Step(params, leaves_by_path(params), leaves_by_path(grads), additive)
        results = {
            # Only an update as wide as its weight can cancel it.
            path: result.astype(jnp.result_type(result, step.old[path]))
            for path, result in leaves_by_path(tree).items()
            if path in step.grads and is_float(result)
        }
        results, state = edit(step, results, state._replace(inner_state=inner_state), **own)
        return replace_leaves(tree, results), state

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return advance(True, params, state, grads, extra)

    def tuned_step(params: PyTree, state: Any, grads: PyTree, **extra: Any) -> Any:
        return advance(False, params, state, grads, extra)

    return stepping.transformation(init_or_outline, update, tuned_step)


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
