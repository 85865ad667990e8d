"""DER++ (Buzzega et al., 2020) on `cbopt.reservoir`: replay old labels, and old logits too."""

import argparse

import jax
import jax.numpy as jnp
import optax

import cbopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200, help="for each pair of classes")
steps, SIZE = parser.parse_args().steps, 32
keys = jax.random.split(jax.random.key(0), 5)
centres = jax.random.normal(keys[0], (10, 20))


def draw(key, y):
    return {"x": centres[y] + jax.random.normal(key, (*y.shape, 20)), "y": y}


def model(params, x):
    return jax.nn.relu(x @ params["hidden"]) @ params["head"]


def loss(params, batch, weight):
    """The batch is a third new, a third for the old labels and a third for the old logits."""
    logits = model(params, batch["x"])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    drifts = jnp.mean((logits - batch["logits"]) ** 2, axis=-1)
    (new, old, _), (*_, drift) = jnp.split(errors, 3), jnp.split(drifts, 3)
    return new.mean() + weight * (old.mean() + drift.mean())


def train(params, stream, weight):
    def step(carry, batch):
        params, state, memory = carry
        batch = batch | {"logits": model(params, batch["x"])}
        batch, memory = memory.mix(batch, replayed=2 * SIZE)
        return (*cbopt.step(tx, params, state, jax.grad(loss)(params, batch, weight)), memory), None

    tx, form = cbopt.adam(3e-3), {"x": stream["x"][0], "y": stream["y"][0]}
    memory = cbopt.reservoir(form | {"logits": model(params, form["x"])}, capacity=200, key=keys[1])
    return jax.lax.scan(step, (params, tx.init(params), memory), stream)[0][0]


pairs = jnp.repeat(jnp.arange(5), steps)[:, None]
stream, test = draw(keys[2], 2 * pairs + jnp.arange(SIZE) % 2), draw(keys[3], jnp.arange(1000) % 10)
params = {"hidden": jax.random.normal(keys[4], (20, 64)) / 4, "head": jnp.zeros((64, 10))}
for name, weight in (("Adam", 0.0), ("DER++", 0.5)):
    guesses = model(jax.jit(train)(params, stream, weight), test["x"]).argmax(-1)
    print(f"{name}: {jnp.mean(guesses == test['y']):.0%} of all ten classes")
