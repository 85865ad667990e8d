"""A short run for each type of state, saved in four ways.

    python -m tests.checkpoints.runs FORMAT_DIR FILES_DIR NAME...

Saved folders are never written again: every later version must open them. For a new type of
state, add a run here and save a new `format_*` and `files_*` folder beside the others.
"""

import pickle
import sys
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import cbopt
from tests.plasticity.methods import METHODS, acting
from tests.plasticity.networks import KEY, eager

PARAMS = {
    "in": {"kernel": jnp.linspace(-1, 1, 12).reshape(3, 4), "bias": jnp.zeros(4)},
    "out": {"kernel": jnp.linspace(1, -2, 8).reshape(4, 2)},
}


def loss(params):
    hidden = jnp.tanh(jnp.eye(3) @ params["in"]["kernel"] + params["in"]["bias"])
    penalty = jnp.sum(params["wide"] ** 2, dtype=jnp.float32) if "wide" in params else 0
    return jnp.sum((hidden @ params["out"]["kernel"] - jnp.eye(3, 2)) ** 2) + penalty


UNITS = cbopt.find_units(loss, PARAMS)  # generated names are part of the format
ADAM = cbopt.adam(0.01)
RUNS = {
    "sgd": cbopt.sgd(0.01, 0.9),
    "adagrad": cbopt.adagrad(0.01),
    "adam": ADAM,
    "adamw": cbopt.adamw(0.01, amsgrad=True),
    "adan": cbopt.adan(0.01),
    "rmsprop": cbopt.rmsprop(0.01, momentum=0.9, centered=True),
    "lion": cbopt.lion(0.01, state_dtype=jnp.bfloat16),
    "lamb": cbopt.lamb(0.01),
    "adafactor": cbopt.adafactor(),
    "muon": cbopt.muon(0.01),
    "int8": cbopt.adamw(0.01, state_dtype=jnp.int8),
    "lbfgs": cbopt.lbfgs(),
    "lifelong": cbopt.lifelong(),
    "by_path": cbopt.by_path({"*": ADAM, "*/bias": cbopt.sgd(0.01, 0.9)}),
    **{name: build(ADAM, UNITS) for name, build in METHODS.items()},
    "continual_backprop": eager(ADAM, UNITS, replacement_rate=0.25, utility="contribution"),
    "selective_reinit": cbopt.selective_reinit(ADAM, key=KEY, threshold=0.2, every=2, robust=False),
    "consolidate": acting("consolidate", ADAM, UNITS),
    "tracked": eager(
        ADAM, UNITS, utility="adaptable_contribution", track_weights=True, fresh=PARAMS
    ),
    "multi_steps": optax.MultiSteps(cbopt.continual_backprop(ADAM, UNITS, key=KEY), 2),
    "all_signals": eager(
        optax.sgd(0.01),
        UNITS,
        utility=lambda active, deviation, gradient, incoming, noise: gradient + noise,
    ),
}
# The same runs, in the layouts that 0.3 gave them.
RUNS |= {f"{name}_2": RUNS[name] for name in ("continual_backprop", "plastic", "selective_reinit")}
RUNS["plastic_3"] = RUNS["plastic"]  # and in today's


def params_of(name):
    """Only a large tensor gets int8 state."""
    wide = jnp.cos(jnp.arange(4096.0)).reshape(64, 64).astype(jnp.bfloat16)
    return PARAMS | {"wide": wide} if name == "int8" else PARAMS


def stepper(tx):
    def step(params, state):
        (value, stats), grads = jax.value_and_grad(cbopt.observe(loss, UNITS), has_aux=True)(params)
        return cbopt.step(tx, params, state, grads, activations=stats, value=value, value_fn=loss)

    return jax.jit(step)


def save(folder, files, names):
    runs = {}
    for name in names:
        step, run = stepper(RUNS[name]), (params_of(name), RUNS[name].init(params_of(name)))
        for _ in range(3):
            run = step(*run)
        runs[name] = {"params": run[0], "state": run[1], "next_params": step(*run)[0]}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, jax.device_get(runs))
    for marker in folder.glob("commit_success.txt"):
        marker.write_text("")  # it holds the folder's absolute path
    states = jax.device_get({name: runs[name]["state"] for name in sorted(names)})
    files.mkdir()
    (files / "states.pickle").write_bytes(pickle.dumps(states))
    (files / "states.msgpack").write_bytes(flax.serialization.to_bytes(states))
    eqx.tree_serialise_leaves(files / "states.eqx", states)


if __name__ == "__main__":
    save(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:])
