"""Checks of a group that use only what `Axis` documents, and the model's own forward pass."""

import functools

import jax
import numpy as np

from cbopt._core.paths import leaves_by_path, replace_leaves


def entries(axis, shape, chosen):
    """Which entries of a tensor belong to the units in `chosen`, of shape stack + (size,)."""
    index = np.indices(shape)
    position = index[axis.axis]
    stop = shape[axis.axis] if axis.stop is None else axis.stop
    unit = (position - axis.start) // axis.block % chosen.shape[-1]
    inside = (axis.start <= position) & (position < stop)
    return inside & chosen[(*(index[a] for a in axis.stack), unit)]


def rewritten(params, axes, chosen, draw):
    leaves = leaves_by_path(params)
    for axis in axes:
        old = leaves[axis.path]
        new = np.where(entries(axis, old.shape, chosen), draw(old.shape), old)
        leaves[axis.path] = jax.numpy.asarray(new, old.dtype)
    return replace_leaves(params, leaves)


def prediction(output):
    """Flat, and without the new state that a model with batch norm returns second."""
    leaves = jax.tree.leaves(output[0] if isinstance(output, tuple) else output)
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def every_other(params, units, rng):
    first = units.incoming[0]
    stack = [leaves_by_path(params)[first.path].shape[a] for a in first.stack]
    return (np.arange(units.size) + rng.integers(2, size=(*stack, 1))) % 2 == 0


def stuck_units(gradient, params, x, units, rng):
    """How many of about half the units get no gradient after a reset, though they had one before:
    in their outgoing weights at once, or in their incoming ones after a step."""
    chosen = every_other(params, units, rng)

    def moving(grads, axes, above=0.0):
        leaves, result = leaves_by_path(grads), np.zeros(chosen.shape, bool)
        for unit in zip(*np.nonzero(chosen), strict=True):
            one = np.zeros_like(chosen)
            one[unit] = True
            for axis in axes:
                grad = np.asarray(leaves[axis.path])
                result[unit] |= (np.abs(grad[entries(axis, grad.shape, one)]) > above).any()
        return result

    before = gradient(params, x)
    stuck = moving(before, units.incoming, above=1e-5)  # More than rounding.
    for _ in range(3):  # A fresh unit may be dead by chance, but not each time.
        draw = functools.partial(rng.normal, 0, 0.5)
        reset = rewritten(params, [*units.incoming, *units.attached], chosen, draw)
        reset = rewritten(reset, units.outgoing, chosen, np.zeros)
        grads = gradient(reset, x)
        stepped = jax.tree.map(lambda w, g: w - 0.01 * np.sign(g), reset, grads)
        stuck &= ~(moving(grads, units.outgoing) & moving(gradient(stepped, x), units.incoming))
        if not stuck.any():
            break
    return int(stuck.sum())


def reset_effects(fn, params, x, units, rng):
    """How far fresh weights for about half the units move the output: with the units' outgoing
    weights zeroed, and with those left alone."""
    chosen = every_other(params, units, rng)

    def output(p):
        return prediction(fn(p, x))

    def redrawn():
        return rewritten(params, [*units.incoming, *units.attached], chosen, rng.standard_normal)

    def zeroed(p):
        return rewritten(p, units.outgoing, chosen, np.zeros)

    silenced = output(zeroed(params))
    assert np.isfinite(silenced).all()
    leak = max(np.abs(output(zeroed(redrawn())) - silenced).max() for _ in range(2))
    # Unflattening copies NNX state, so that every call has the same dropout.
    return leak, np.abs(output(redrawn()) - output(replace_leaves(params, {}))).max()
