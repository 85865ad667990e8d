"""`plastic`: the recommended recipe, with nothing to tune."""

import jax
import optax

from cbopt.plasticity.methods.redo import redo
from cbopt.plasticity.methods.rewind import rewind
from cbopt.plasticity.reset import noise
from cbopt.plasticity.reset.fresh import Initial
from cbopt.plasticity.selection.binding import Networks


def plastic(
    inner: optax.GradientTransformation,
    units: Networks | None = None,
    *,
    key: jax.Array,
    initial: Initial | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a network able to learn, and does next to nothing while the data stay the same.

    It needs no activations, task boundaries or loss values, and ignores the loss's scale. `rewind`
    takes the weights part of the way back to their start when the data change. If there are
    `units`, those that no longer respond to their inputs are also replaced::

        redo(rewind(inner), units, key=key, utility="response", threshold=0.01,
             replace_every=100, sample_every=4, utility_decay=0.95)

    Args:
        inner: any optax optimizer.
        units: the groups of units, as for `continual_backprop`.
        key: the random key for fresh weights.
        initial: as in `continual_backprop`.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> tx = cbopt.plastic(optax.sgd(0.5), key=jax.random.key(0))
        >>> params = jnp.array([2.0])
        >>> updates, state = tx.update(jnp.array([1.0]), tx.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [1.5]
    """
    noise.check_key(key)
    if units is None:
        if initial is not None:
            raise ValueError("initial is for the weights of replaced units, so it needs units.")
        return rewind(inner)
    return redo(
        rewind(inner),
        units,
        key=key,
        utility="response",
        threshold=0.01,
        replace_every=100,
        sample_every=4,
        utility_decay=0.95,
        initial=initial,
    )
