"""`chain`: optax's, but one that cbopt can see through."""

import optax

from cbopt import clipping
from cbopt.plasticity import nesting, pipeline


def chain(*members: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optax.chain`, with the same state and result, that keeps `step`'s tuned route and resets.

    In an `optax.chain`, whatever follows a method that changes weights also scales or clips those
    changes. Here it acts on the optimizer's updates alone, and the method comes afterwards. The
    moments of all members follow a reset.

    Args:
        *members: optax transformations, in the order in which they act. The last one takes its
            tuned route. At most one may be a method that changes weights, or a nest of them.

    Examples:
        >>> import cbopt, optax, jax.numpy as jnp
        >>> tx = cbopt.chain(optax.clip_by_global_norm(1.0), cbopt.sgd(0.5))
        >>> params = jnp.zeros(2)
        >>> cbopt.step(tx, params, tx.init(params), jnp.array([0.0, 8.0]))[0].tolist()
        [0.0, -0.5]
    """
    checked = tuple(nesting.checked_inner(tx, "Each member of a chain") for tx in members)
    if not checked:
        raise ValueError("A chain needs at least one member, such as cbopt.adam(1e-3).")
    nests = enumerate(map(pipeline.nest_of, checked))
    editors = [index for index, nest in nests if nest and nest.writers.methods]
    if len(editors) > 1:
        raise ValueError(
            f"Members {editors[0]} and {editors[1]} of this chain both change weights, so the "
            "later one's optimizer would rescale the earlier one's changes. Nest them around one "
            "optimizer instead, as in cbopt.clip_weights(cbopt.redo(optimizer, ...), ...)."
        )
    middle = editors[0] if editors else len(checked) - 1
    # Unwrapped, so that they are still known for what they are.
    pairs = zip(members, checked[:middle], strict=False)
    before = tuple(given if clipping.only_scales(given) else own for given, own in pairs)
    return pipeline.around(checked[middle], nesting.Chain(before, checked[middle + 1 :]))
