"""Every method at its defaults, and some combinations, for `cbopt.compare`."""

import jax
import jax.numpy as jnp
import optax

import cbopt
from benchmarks.keeping import streams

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
        "redo": lambda key: cbopt.redo(adam, units, key=key),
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


def averaged(build, units, repeats=True):
    """The manual's recipe, on a model of two copies: one that trains and one that is scored."""

    def transformation(key):
        tx = optax.with_extra_args_support(build(key))

        def init(both):
            return tx.init(both["live"]), jnp.zeros((), jnp.int32)

        def update(grads, state, both, *, activations, task, **_):
            (state, count), seen = (
                state,
                {k.removeprefix("live/"): x for k, x in activations.items()},
            )
            live, state = cbopt.step(
                tx, both["live"], state, grads["live"], activations=seen, task=task
            )
            share = 1 / jnp.minimum(count + 1, HORIZON)
            average = optax.incremental_update(live, both["average"], share)
            if units and repeats:
                average = cbopt.repeat_reset(average, live, state, units)
            return optax.tree.sub({"live": live, "average": average}, both), (state, count + 1)

        return optax.GradientTransformationExtraArgs(init, update)

    return transformation


def two_copies(data):
    """Arguments for `compare`. The online score is the live copy's; the rest, the average's."""

    def init(key):
        return dict.fromkeys(("live", "average"), data.init(key))

    def live_logits(both, x):
        return streams.logits(both["live"], x)

    return {
        "init": init,
        "loss": lambda both, batch: streams.loss(both["live"], batch),
        "score": lambda both, batch: streams.accuracy(
            both["live" if "task" in batch else "average"], batch
        ),
        "units": cbopt.find_units(live_logits, init(jax.random.key(0)), data.test[0][:1]),
    }
