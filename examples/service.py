"""A model in service: raw rows, late labels and checkpoints. Kill it, and run it again."""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import cbopt

DELAY, ROWS = 7, 24  # A day's rows are labelled a week later.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000, help="the days to serve")
parser.add_argument("--checkpoint", type=Path, help="the default is a temporary folder")
options, scratch = parser.parse_args(), tempfile.TemporaryDirectory()
tx = cbopt.lifelong(delay=DELAY)


def log(day):
    """Stands in for your own log, which must give the same rows when it is read again."""
    rng = np.random.default_rng(day)
    x = rng.normal([1013, 15, 0], [8, 6, 1e-3], (ROWS, 3))
    y = 500 + day / 4 + 9 * np.sin(day / 90) * abs(x[:, 1] - 15) + 4e4 * x[:, 2]
    return np.where(rng.random(x.shape) < 0.02, np.nan, x), rng.normal(y, 10)


def network(params, x):
    return jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["head"]


@jax.jit
def predict(model, x):
    params = cbopt.evaluation_params(model["state"], model["params"])
    return model["y"].invert(network(params, model["x"].apply(x)))


@jax.jit
def learn(model, x, y):
    (x, x_scaler), (y, y_scaler) = model["x"].update(x), model["y"].update(y)
    grads = jax.grad(lambda params: jnp.mean((network(params, x) - y) ** 2))(model["params"])
    params, state = cbopt.step(tx, model["params"], model["state"], grads)
    return {"params": params, "state": state, "x": x_scaler, "y": y_scaler}


hidden, head = jax.random.normal(jax.random.key(0), (2, 3, 32))
params, (x, y) = {"hidden": hidden, "bias": jnp.zeros(32), "head": head[0] / 32}, log(0)
scalers = {"x": cbopt.standardizer(x), "y": cbopt.standardizer(y)}
model = {"params": params, "state": tx.init(params), **scalers}

folder = (options.checkpoint or Path(scratch.name)).resolve()
keeping = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
with scratch, ocp.CheckpointManager(folder, options=keeping) as checkpoints:
    if first := checkpoints.latest_step() or 0:
        model = checkpoints.restore(first, args=ocp.args.StandardRestore(model))
    for day in range(first, options.steps):
        x, y = log(day)  # In service y is not known yet. Here it is only for the report.
        error = np.abs(predict(model, x) - y).mean()
        if day >= DELAY:
            model = learn(model, *log(day - DELAY))
        if (done := day + 1) % 200 == 0 or done == options.steps:
            checkpoints.save(done, args=ocp.args.StandardSave(model))
            print(f"day {done}: mean absolute error {error}", flush=True)
