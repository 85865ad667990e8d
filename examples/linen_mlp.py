"""Continual backprop on a Flax linen MLP, whose regression target changes every 200 steps."""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import cbopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
steps = parser.parse_args().steps

model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(1)])
params = model.init(jax.random.key(0), jnp.ones((1, 8)))

units = cbopt.find_units(model.apply, params, jnp.ones((1, 8)))
print(units, end="\n\n")
tx = cbopt.continual_backprop(cbopt.adamw(3e-3), units, key=jax.random.key(1))
state = tx.init(params)


def loss_fn(params, x, y):
    return jnp.mean((model.apply(params, x) - y) ** 2)


@jax.jit
def train_step(params, state, x, y):
    grad_fn = jax.value_and_grad(cbopt.observe(loss_fn, units), has_aux=True)
    (loss, stats), grads = grad_fn(params, x, y)
    updates, state = tx.update(grads, state, params, activations=stats)
    return optax.apply_updates(params, updates), state, loss


for step in range(1, steps + 1):
    x = jax.random.normal(jax.random.fold_in(jax.random.key(2), step), (32, 8))
    target = jax.random.normal(jax.random.fold_in(jax.random.key(3), (step - 1) // 200), (8, 1))
    params, state, loss = train_step(params, state, x, jnp.tanh(x @ target))
    if step % 200 == 0 or step == steps:
        replaced = sum(group.replacements for group in cbopt.report(state).values())
        print(f"step {step:5}  loss {loss:.4f}  neurons replaced {replaced}")
