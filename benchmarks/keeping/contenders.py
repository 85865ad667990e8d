"""Every method at its defaults, and some combinations, for `cbopt.compare`."""

import optax

import cbopt

RATE, MEMORY, HORIZON = 3e-3, 600, 1000


def untold(tx):
    """`tx`, without the keyword `task`."""

    def update(grads, state, params, *, task, **extra):
        return tx.update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def single(data, steps):
    """By name, from a key to the transformation. Strengths without a default are the demo's."""
    adam, units, matrices = optax.adam(RATE), data.units, data.matrices
    return {
        "Adam": lambda key: adam,
        "weight decay": lambda key: optax.adamw(RATE, weight_decay=0.01),
        "plastic": lambda key: cbopt.plastic(adam, units, key=key),
        "continual_backprop": lambda key: cbopt.continual_backprop(adam, units, key=key),
        "redo": lambda key: cbopt.redo(adam, units, key=key, utility_decay=0.0),
        "snr": lambda key: cbopt.snr(adam, units, key=key),
        "l2_init": lambda key: cbopt.l2_init(adam, strength=1e-3),
        "shrink_and_perturb": lambda key: cbopt.shrink_and_perturb(
            adam, key=key, shrink=0.999, noise_std=1e-3, every=10
        ),
        "selective_reinit": lambda key: cbopt.selective_reinit(adam, key=key, threshold=1e-5),
        "clip_weights": lambda key: cbopt.clip_weights(adam, kappa=3.0, matrices=matrices),
        # Just after each boundary, so that the scores there are taken first.
        "reset_layers": lambda key: cbopt.reset_layers(
            adam,
            key=key,
            at=[steps * task + 1 for task in range(1, 8)],
            keep=0.5,
            moments="restart",
        ),
        "trac": lambda key: cbopt.trac(adam),
        "normalize_and_project": lambda key: cbopt.normalize_and_project(adam, matrices=matrices),
        "regularize_spectrum": lambda key: cbopt.regularize_spectrum(adam, key=key),
        "consolidate": lambda key: untold(cbopt.consolidate(adam)),
        "consolidate + plastic": lambda key: untold(
            cbopt.consolidate(cbopt.plastic(adam, units, key=key))
        ),
    }


def averaged(build):
    return lambda key: cbopt.average(build(key), horizon=HORIZON)
