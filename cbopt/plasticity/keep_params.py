"""`keep_params`: for trainers that call `update` without the parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt._core import stepping, trees
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.plasticity import callers
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.nesting import checked_inner


class KeepParamsState(NamedTuple):
    """The state of `keep_params`.

    Attributes:
        params: a copy of the parameters, with every update so far applied.
        inner_state: the inner transformation's state.
    """

    params: PyTree
    inner_state: optax.OptState


register_state(KeepParamsState, params="weights")


def keep_params(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Keeps a copy of the parameters, and passes it to `inner` when `update` gets none.

    Put it around everything else. The copy is right as long as the trainer applies every update
    as it is, and changes the parameters in no other way. If it loads other weights, call `init`
    on those. Parameters that `update` does get take the copy's place.

    Args:
        inner: any optax transformation.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx = cbopt.keep_params(optax.add_decayed_weights(0.5))
        >>> tx.update(jnp.zeros(1), tx.init(jnp.array([4.0])))[0].tolist()
        [2.0]
    """
    inner = checked_inner(inner)

    def init(params: PyTree) -> KeepParamsState:
        # orbax cannot save an empty array. Its gradient will stand in for it.
        copies = {path: jnp.array(x) for path, x in leaves_by_path(params).items() if jnp.size(x)}
        return KeepParamsState(trees.mirror(params, copies), inner.init(params))

    def kept(state: KeepParamsState, params: PyTree, inner_state: Any) -> KeepParamsState:
        leaves = leaves_by_path(params)
        # Copies, since parameters and state that share a buffer cannot both be donated.
        copies = {path: jnp.array(leaves[path]) for path in leaves_by_path(state.params)}
        return KeepParamsState(replace_leaves(state.params, copies), inner_state)

    def update(
        updates: PyTree, state: KeepParamsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, KeepParamsState]:
        if params is None:
            params = jax.tree.map(
                lambda copy, grad: grad if copy is None else copy,
                state.params,
                updates,
                is_leaf=lambda node: node is None,
            )
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        # That they reach this copy must not hide from the guard what the trainer does to them.
        own = replace_leaves(updates, callers.marked(leaves_by_path(updates), None))
        return updates, kept(state, stepping.apply_updates(params, own), inner_state)

    def tuned_step(
        params: PyTree, state: KeepParamsState, grads: PyTree, **extra: Any
    ) -> tuple[PyTree, KeepParamsState]:
        params, inner_state = stepping.step(inner, params, state.inner_state, grads, **extra)
        return params, kept(state, params, inner_state)

    return stepping.transformation(init, update, tuned_step)
