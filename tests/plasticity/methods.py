"""Every plasticity method, set to act within a few steps."""

import jax
import jax.numpy as jnp
import optax

import cbopt
from cbopt.plasticity.need.slope import ROUND
from tests.contract import random_like
from tests.plasticity.networks import KEY, eager


def _trimming(step, phase):
    phase, due = step.tick(phase, 2)
    edit = cbopt.extend.Edit(
        lambda weights: optax.tree.scale(0.5, weights),
        when=due,
        afresh=lambda weights: jax.tree.map(lambda x: x > 0.3, weights),
    )
    return edit, phase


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
    "consolidate": lambda inner, _: cbopt.consolidate(inner, importance="path"),
    "average": lambda inner, _: cbopt.average(inner, horizon=4),
    "keep_params": lambda inner, _: cbopt.keep_params(inner),
    "with_edits": lambda inner, _: cbopt.extend.with_edits(
        inner, lambda params: jnp.zeros((), jnp.int32), _trimming, resets=True
    ),
    "accumulate": lambda inner, units: cbopt.accumulate(
        cbopt.redo(inner, units, key=KEY, threshold=0.9, replace_every=1), 2
    ),
}


def acting(name, inner, units):
    """The method, with an `init` that starts it where it acts at once.

    Those that wait for evidence get it from their state. For `snr`, unit 0 must stay silent.
    """
    tx = METHODS[name](inner, units)
    return tx._replace(init=lambda params: _primed(name, tx.init(params)))


def _primed(name, state):
    def filled(like, value):
        return jnp.full_like(like, value)

    def with_signals(state, **values):
        def changed(group):
            first_half = jnp.indices(group.age.shape)[-1] < group.age.shape[-1] // 2
            new = {k: jnp.where(first_half, *x).astype(jnp.float32) for k, x in values.items()}
            return group._replace(signals=group.signals | new)

        return state._replace(stacks={k: changed(group) for k, group in state.stacks.items()})

    if name == "snr":
        return with_signals(state, silence=(1e3, 0), examples=(1e6, 0))
    if name == "plastic":
        state = with_signals(state, activity=(-1, 1), pulled=(1, 0), considered=(1, 0))
        last = filled(state.replace_phase, ROUND - 1)
        return state._replace(replace_phase=last, inner_state=_primed("rewind", state.inner_state))
    if name == "consolidate":
        importance = jax.tree.map(jnp.ones_like, state.importance)
        return state._replace(importance=importance, count=filled(state.count, 100))
    if name == "rewind":
        # It pulls in each step whose slope is positive, as that of the contract's gradients is.
        settled = {"readings": ROUND, "usual": 1e-9, "trend": 1e3}
        slope = state.slope._replace(
            **{k: filled(getattr(state.slope, k), x) for k, x in settled.items()}
        )
        grads = (random_like(state.anchor, seed) for seed in range(3))
        anchor = jax.tree.map(lambda x, *own: jnp.zeros_like(x) - sum(own), state.anchor, *grads)
        growth = filled(state.growth, 4)
        return state._replace(anchor=anchor, slope=slope, first_growth=growth)
    return state
