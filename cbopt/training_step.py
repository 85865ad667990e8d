"""`step`: an update and its application in one call, after a look at the arguments."""

from typing import Any

import jax
import optax

from cbopt._core import stepping
from cbopt._core.paths import PyTree, leaf_paths

_ORDER = (
    "The order is cbopt.step(tx, params, state, grads), which is not that of tx.update. To be "
    "safe, name them: cbopt.step(tx, params=params, state=state, grads=grads)."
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

    The parameters come first here, and last in `tx.update`. A swap is refused if the trees show
    it, but gradients often look just like parameters. Pass them by keyword to rule it out.

    Args:
        tx: any optax transformation.
        params: the parameters.
        state: the state from `tx.init` or from the previous step.
        grads: the gradients. A `None` leaves its parameter alone.
        **extra: passed on as to `tx.update`, such as `activations`.

    Examples:
        >>> import cbopt, optax, jax.numpy as jnp
        >>> tx, params = optax.sgd(0.5), jnp.ones(2)
        >>> params, state = cbopt.step(tx, params=params, state=tx.init(params), grads=jnp.ones(2))
        >>> params.tolist()
        [0.5, 0.5]
    """
    if swap := _swap(tx, params, state, grads):
        raise ValueError(f"{swap}. {_ORDER}")
    return stepping.step(tx, params, state, grads, **extra)


def _swap(tx: Any, params: PyTree, state: Any, grads: PyTree) -> str | None:
    """What shows that the arguments are out of order, if anything does."""
    if not callable(getattr(tx, "update", None)) or not hasattr(tx, "init"):
        return f"tx must be an optax transformation, not a {type(tx).__name__}"
    structures: list[Any] = [*map(jax.tree.structure, (params, state, grads))]
    own, kept, given = structures
    if any(getattr(x, "dtype", None) == jax.dtypes.float0 for x in jax.tree.leaves(params)):
        return "params holds the gradient of an integer"
    if own == given:
        return None
    weights, gradients = set(leaf_paths(params)), set(leaf_paths(grads))
    if kept in (own, given) and not set() < gradients <= weights:
        return "state is a tree like the parameters, and params or grads is not"
    if set() < weights < gradients:
        return f"There is a gradient for {min(gradients - weights)!r} but no such parameter"
    return None
