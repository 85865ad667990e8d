"""L2 Init: a penalty on the distance from the initial weights."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import stepping, trees
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.validation import NONNEGATIVE, check
from cbopt.plasticity.wrapper import check_call, checked_inner, selected


class L2InitState(NamedTuple):
    """The state of `l2_init`.

    Attributes:
        anchor: a copy of the initial parameters, with `None` outside the mask.
        inner_state: the inner optimizer's state.
    """

    anchor: PyTree
    inner_state: optax.OptState


def l2_init(
    inner: optax.GradientTransformation, *, strength: ArrayLike, mask: trees.Mask | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds (strength / 2)·‖θ − θ₀‖² to the loss, where θ₀ are the parameters at `init`.

    The penalty's gradient is added before `inner`, so it passes through Adam's scaling.

    Args:
        inner: any optax optimizer.
        strength: the penalty's weight. It may be traced.
        mask: the parameters to act on, as for weight decay. The default is all; the authors
            leave out layer norms.

    Example:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx = cbopt.l2_init(optax.sgd(1.0), strength=0.5)
        >>> state = tx.init(jnp.array([1.0]))
        >>> params, _ = cbopt.step(tx, jnp.array([3.0]), state, jnp.zeros(1))
        >>> params.tolist()
        [2.0]

    Reference:
        Kumar, Marklund and Van Roy, Maintaining plasticity in continual learning via
        regenerative regularization, 2023.
    """
    inner = checked_inner(inner)
    check(NONNEGATIVE, strength=strength)

    def init(params: PyTree) -> L2InitState:
        copies = {path: jnp.copy(weight) for path, weight in selected(mask, params).items()}
        return L2InitState(trees.mirror(params, copies), inner.init(params))

    def penalised(grads: PyTree, state: L2InitState, params: PyTree) -> PyTree:
        check_call("l2_init", params, state, L2InitState)
        anchors = leaves_by_path(state.anchor)
        changed = {
            path: (grad + strength * (param - anchors[path])).astype(grad.dtype)
            for path, (param, grad) in trees.pair(grads, params).items()
            if path in anchors
        }
        return replace_leaves(grads, changed)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        grads = penalised(grads, state, params)
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        return updates, state._replace(inner_state=inner_state)

    def tuned_step(params: PyTree, state: Any, grads: PyTree, **extra: Any) -> Any:
        grads = penalised(grads, state, params)
        params, inner_state = stepping.step(inner, params, state.inner_state, grads, **extra)
        return params, state._replace(inner_state=inner_state)

    return stepping.transformation(init, update, tuned_step)
