"""Every plasticity method, set to act within a few steps."""

import cbopt
from tests.plasticity.networks import KEY, eager

METHODS = {
    "continual_backprop": lambda inner, units: eager(inner, units, replacement_rate=0.25),
    "redo": lambda inner, units: cbopt.redo(inner, units, key=KEY, threshold=0.9, replace_every=2),
    "shrink_and_perturb": lambda inner, _: cbopt.shrink_and_perturb(
        inner, key=KEY, shrink=0.9, noise_std=0.01, every=2
    ),
    "l2_init": lambda inner, _: cbopt.l2_init(inner, strength=0.5),
    "selective_reinit": lambda inner, _: cbopt.selective_reinit(
        inner, key=KEY, threshold=0.2, every=2
    ),
    "clip_weights": lambda inner, _: cbopt.clip_weights(inner, kappa=1.0),
}
