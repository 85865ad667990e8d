"""The tuned routes of cbopt's transformations, and a step that takes one where it can."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

from cbopt._core.abstract import initial_state
from cbopt._core.leaves import Adjustment
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves

StepFn = Callable[..., tuple[PyTree, optax.OptState]]


class Tuning(NamedTuple):
    """What cbopt's optimizers offer to the methods around them.

    Attributes:
        step: `(params, state, grads, adjustments, **extra) -> (params, state)`.
        update: the same arguments, to the updates and the new state.
        is_stochastic: whether changes to narrow weights are rounded without bias.
    """

    step: StepFn
    update: StepFn
    is_stochastic: bool


class Routes(NamedTuple):
    """What a transformation of cbopt's offers beyond `init` and `update`.

    Attributes:
        owner: the transformation that this is true of.
        step: `(params, state, grads, **extra) -> (params, state)`.
        tuning: that of an optimizer.
        nest: the methods and the optimizer that a nest runs.
    """

    owner: optax.GradientTransformationExtraArgs
    step: StepFn
    tuning: Tuning | None = None
    nest: Any = None


def transformation(
    init: Callable[[PyTree], optax.OptState], update: Callable[..., Any], step: StepFn, **more: Any
) -> optax.GradientTransformationExtraArgs:
    """A transformation with these `Routes`."""
    tx = optax.GradientTransformationExtraArgs(lambda params: initial_state(init, params), update)
    # On the function, since `tree.map` rebuilds the tuple.
    update.cbopt_routes = Routes(tx, step, **more)  # type: ignore[attr-defined]
    return tx


def routes_of(tx: optax.GradientTransformation) -> Routes | None:
    routes = getattr(tx.update, "cbopt_routes", None)
    # `functools.wraps` copies attributes onto a wrapper that may do something else.
    return routes if routes and routes.owner.update is tx.update else None


def optimizer(
    init: Callable[[PyTree], optax.OptState], update: Callable[..., Any], tuning: Tuning
) -> optax.GradientTransformationExtraArgs:
    """A `transformation` that can also adjust its gradients on the way."""

    def tuned_step(params: PyTree, state: optax.OptState, grads: PyTree, **extra: Any) -> Any:
        return tuning.step(params, state, grads, {}, **extra)

    return transformation(init, update, tuned_step, tuning=tuning)


def is_tuned(tx: optax.GradientTransformation) -> bool:
    return bool((routes := routes_of(tx)) and routes.tuning)


def tuning_of(tx: optax.GradientTransformation) -> Tuning:
    """That of an `optimizer`. Any other transformation gets its gradients written out."""

    def own_step(params: PyTree, state: Any, grads: PyTree, changes: Any, /, **extra: Any) -> Any:
        return step(tx, params, state, adjusted(params, grads, changes), **extra)

    def own_update(params: PyTree, state: Any, grads: PyTree, changes: Any, /, **extra: Any) -> Any:
        return tx.update(adjusted(params, grads, changes), state, params, **extra)

    if (routes := routes_of(tx)) and routes.tuning:
        return routes.tuning
    return Tuning(own_step, own_update, True)


def adjusted(params: PyTree, grads: PyTree, changes: Mapping[str, Adjustment]) -> PyTree:
    """`grads` with these changes made."""
    if not changes:
        return grads
    old, own = leaves_by_path(params), leaves_by_path(grads)
    new = {path: changes[path].written(old[path], own[path]) for path in own if path in changes}
    return replace_leaves(grads, new)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates`, except that a `None` update leaves its parameter alone."""
    with jax.numpy_dtype_promotion("standard"):  # An update may be wider than its parameter.
        return jax.tree.map(
            lambda update, param: param if update is None else optax.apply_updates(param, update),
            updates,
            params,
            is_leaf=lambda node: node is None,
        )


def step(
    tx: optax.GradientTransformation,
    params: PyTree,
    state: optax.OptState,
    grads: PyTree,
    **extra: Any,
) -> tuple[PyTree, optax.OptState]:
    """`cbopt.step`, for arguments that are known to be in order."""
    if routes := routes_of(tx):
        return routes.step(params, state, grads, **extra)
    updates, state = tx.update(grads, state, params, **extra)
    return apply_updates(params, updates), state
