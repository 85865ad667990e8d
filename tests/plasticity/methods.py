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
    "reset_layers": lambda inner, _: cbopt.reset_layers(inner, key=KEY, every=2, keep=0.5),
    "snr": lambda inner, units: cbopt.snr(inner, units, key=KEY),
    "trac": lambda inner, _: cbopt.trac(inner),
    "nap": lambda inner, _: cbopt.normalize_and_project(inner, every=2, mask=True),
    "spectrum": lambda inner, _: cbopt.regularize_spectrum(inner, key=KEY, strength=0.01),
    "soft": lambda inner, units: eager(inner, units, soft=4.0, utility="outgoing_gradient"),
    "rewind": lambda inner, _: cbopt.rewind(inner),
    "plastic": lambda inner, units: cbopt.plastic(inner, units, key=KEY),
    "keep_params": lambda inner, _: cbopt.keep_params(inner),
}
