"""`step`: an update and its application in one call, by a tuned route where there is one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

from cbopt._core.abstract import initial_state
from cbopt._core.leaves import Adjustment
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves

StepFn = Callable[..., tuple[PyTree, optax.OptState]]
Measured = tuple[PyTree, optax.OptState, dict[str, jax.Array]]
"""New parameters, the new state, and by path those slopes that the step has found."""


class Tuning(NamedTuple):
    """What cbopt's optimizers offer to the methods around them.

    Attributes:
        step: `(params, state, grads, adjustments, **extra) -> Measured`.
        update: the same arguments, to the updates and the new state.
        is_stochastic: whether changes to narrow weights are rounded without bias.
    """

    step: Callable[..., Measured]
    update: StepFn
    is_stochastic: bool


def transformation(
    init: Callable[[PyTree], optax.OptState], update: Callable[..., Any], tuned_step: StepFn
) -> optax.GradientTransformationExtraArgs:
    """A transformation for which `step` calls `tuned_step(params, state, grads, **extra)`."""
    # On the function, since `tree.map` rebuilds the tuple. With its owner, since
    # `functools.wraps` copies attributes onto a wrapper that may do something else.
    update.cbopt_step = (update, tuned_step)  # type: ignore[attr-defined]
    return optax.GradientTransformationExtraArgs(lambda params: initial_state(init, params), update)


def optimizer(
    init: Callable[[PyTree], optax.OptState], update: Callable[..., Any], tuning: Tuning
) -> optax.GradientTransformationExtraArgs:
    """A `transformation` that can also adjust its gradients on the way."""

    def tuned_step(params: PyTree, state: optax.OptState, grads: PyTree, **extra: Any) -> Any:
        return tuning.step(params, state, grads, {}, **extra)[:2]

    update.cbopt_tuning = (update, tuning)  # type: ignore[attr-defined]
    return transformation(init, update, tuned_step)


def is_tuned(tx: optax.GradientTransformation) -> bool:
    return getattr(tx.update, "cbopt_tuning", (None,))[0] is tx.update


def tuning_of(tx: optax.GradientTransformation) -> Tuning:
    """That of an `optimizer`. Any other transformation gets its gradients written out."""

    def own_step(params: PyTree, state: Any, grads: PyTree, changes: Any, /, **extra: Any) -> Any:
        return *step(tx, params, state, adjusted(params, grads, changes), **extra), {}

    def own_update(params: PyTree, state: Any, grads: PyTree, changes: Any, /, **extra: Any) -> Any:
        return tx.update(adjusted(params, grads, changes), state, params, **extra)

    if is_tuned(tx):
        return tx.update.cbopt_tuning[1]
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
    """Takes one step with any optax transformation, and returns `(params, state)`.

    Equals `tx.update` followed by `optax.apply_updates`, to rounding and with the same state
    tree. cbopt's own transformations take a faster route: one pass over memory, in place when
    `params` and `state` are donated. JAX pairs donated inputs with outputs in order, so let your
    jitted function take and return them in the same order.

    Args:
        tx: any optax transformation.
        params: the parameters.
        state: the state from `tx.init` or from the previous step.
        grads: the gradients. A `None` leaves its parameter alone.
        **extra: passed on as to `tx.update`, such as `activations`.

    Examples:
        >>> import cbopt, optax, jax.numpy as jnp
        >>> tx, params = optax.sgd(0.5), jnp.ones(2)
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.ones(2))
        >>> params.tolist()
        [0.5, 0.5]
    """
    owner, tuned_step = getattr(tx.update, "cbopt_step", (None, None))
    if tuned_step is not None and owner is tx.update:
        return tuned_step(params, state, grads, **extra)
    updates, state = tx.update(grads, state, params, **extra)
    return apply_updates(params, updates), state
