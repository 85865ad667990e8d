"""Continual backprop on the heads and neurons of an Equinox transformer, with padded batches.

Each token is the last plus a stride, which changes every 100 steps.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import cbopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
steps = parser.parse_args().steps
VOCABULARY, WIDTH, LENGTH = 32, 32, 12


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    norm: eqx.nn.RMSNorm
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.norm = eqx.nn.RMSNorm(WIDTH, use_weight=False, use_bias=False)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=keys[1])
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=keys[2])

    def __call__(self, tokens):
        x = jax.vmap(self.embedding)(tokens)
        h = jax.vmap(self.norm)(x)
        x += self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        x += jax.vmap(self.mlp)(jax.vmap(self.norm)(x))
        return x @ self.embedding.weight.T / WIDTH**0.5


model = Transformer(jax.random.key(0))
units = cbopt.find_units(Transformer.__call__, model, jnp.zeros(LENGTH, int))
print(units, end="\n\n")
tx = cbopt.continual_backprop(cbopt.adamw(3e-3), units, key=jax.random.key(1))
state = tx.init(eqx.filter(model, eqx.is_inexact_array))


def loss_fn(model, tokens, mask):
    logits = jax.vmap(model)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(where=mask)


@eqx.filter_jit
def train_step(model, state, tokens, mask):
    observed = cbopt.observe(loss_fn, units, where=lambda model, tokens, mask: mask)
    (loss, stats), grads = eqx.filter_value_and_grad(observed, has_aux=True)(model, tokens, mask)
    params = eqx.filter(model, eqx.is_inexact_array)
    updates, state = tx.update(grads, state, params, activations=stats)
    return eqx.apply_updates(model, updates), state, loss


for step in range(1, steps + 1):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(2), step))
    starts = jax.random.randint(keys[0], (16, 1), 0, VOCABULARY)
    tokens = (starts + (1 + (step - 1) // 100) * jnp.arange(LENGTH + 1)) % VOCABULARY
    mask = jnp.arange(LENGTH) < jax.random.randint(keys[1], (16, 1), 1, LENGTH + 1)
    model, state, loss = train_step(model, state, tokens, mask)
    if step % 100 == 0 or step == steps:
        replaced = sum(group.replacements for group in cbopt.report(state).values())
        print(f"step {step:5}  loss {loss:.4f}  units replaced {replaced}")
