"""`plastic`: the recommended cure, with nothing to tune."""

import jax
import optax

from cbopt._core.trees import Mask
from cbopt.plasticity.methods.rewind import Active, Rewind
from cbopt.plasticity.need import dormant_units, slope
from cbopt.plasticity.need.outputs import listed
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.replacement.records import Chooser
from cbopt.plasticity.reset import noise
from cbopt.plasticity.reset.fresh import Initial
from cbopt.units.binding import Networks, candidates


def plastic(
    inner: optax.GradientTransformation,
    units: Networks | None = None,
    *,
    key: jax.Array | None = None,
    mask: Mask | None = None,
    active: Active = True,
    initial: Initial | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a network able to learn, and leaves a healthy one's weights to the optimizer.

    It needs no activations, task boundaries or loss values, and ignores the loss's scale. It is
    `rewind`, which damps the gradient when the data change, and takes the weights of a network
    that has grown part of the way back to their start. With `units` it also replaces, every 100
    steps, each unit that has stayed dormant while those pulls added up to the whole way back. It
    reads a unit's activity off the gradient of its outgoing weights, in every fourth step.
    `cbopt.diagnostics.summary(state=state)` says what it did.

    Args:
        inner: any optax optimizer.
        units: the groups of units, as for `continual_backprop`. They also show which layer is the
            output.
        key: the random key for fresh weights. Only `units` need one.
        mask: the parameters to act on, as for weight decay. The default is all. A group of units
            is spared if any of its tensors is.
        active: if false, it changes nothing, and the summary says what it would have done. It may
            be traced, or a function of the step count.
        initial: as in `continual_backprop`.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx = cbopt.plastic(optax.sgd(0.5))
        >>> params = jnp.array([2.0])
        >>> updates, state = tx.update(jnp.array([1.0]), tx.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [1.5]
    """
    if key is not None:
        noise.check_key(key)
    if units is None:
        if initial is not None:
            raise ValueError("initial is for the weights of replaced units, so it needs units.")
        return wrap(inner, Rewind(mask=mask, active=active))
    if key is None:
        raise ValueError("To replace units, plastic needs a key, such as key=jax.random.key(0).")
    revival = dormant_units.Revival(
        label="plastic",
        networks=candidates(units),
        rater=dormant_units.Activity(),
        chooser=Chooser(),
        key=key,
        replace_every=slope.ROUND,
        sample_every=slope.FEW_STEPS,
        initial=initial,
        mask=mask,
    )
    return wrap(wrap(inner, Rewind(mask=mask, active=active, networks=listed(units))), revival)
