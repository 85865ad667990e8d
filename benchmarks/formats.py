"""A small transformer trained in each format: python -m benchmarks.formats"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt
from benchmarks import harness
from cbopt.suite import language
from cbopt.suite.networks import Transformer

NETWORK, BATCH = Transformer(language.VOCABULARY, context=16, width=64), 16
FULL, HALF = jnp.float32, jnp.bfloat16
# The dtypes of parameters and state, and the rounding.
FORMATS = {
    "float32": (FULL, None, None),
    "bfloat16 state, stochastic": (FULL, HALF, "stochastic"),
    "int8 state": (FULL, jnp.int8, None),
    "All in bfloat16, stochastic": (HALF, HALF, "stochastic"),
    "bfloat16 parameters, int8 state": (HALF, jnp.int8, None),
    "bfloat16 state, nearest": (FULL, HALF, "nearest"),
    "All in bfloat16, nearest": (HALF, HALF, "nearest"),
}


def loss(params, text, key, batch):
    """In float32 from the stored weights, so that the formats differ in storage alone."""
    starts = jax.random.randint(key, (batch, 1), 0, len(text) - NETWORK.context)
    windows = text[starts + np.arange(NETWORK.context + 1)]
    logits, _ = NETWORK.apply(optax.tree.cast(params, FULL), windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def held_out_loss(name, steps, seed):
    dtype, state_dtype, rounding = FORMATS[name]
    rate = optax.cosine_decay_schedule(1e-3, steps)
    tx = cbopt.adamw(rate, state_dtype=state_dtype, rounding=rounding)
    text = jnp.asarray(language.load(None))
    seen, unseen = jnp.split(text, [len(text) * 9 // 10])
    init_key, data_key = jax.random.split(jax.random.key(seed))
    params = optax.tree.cast(NETWORK.init(init_key), dtype)

    def body(index, carry):
        grads = jax.grad(loss)(carry[0], seen, jax.random.fold_in(data_key, index), BATCH)
        return cbopt.step(tx, *carry, grads)

    params, _ = jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))
    return loss(params, unseen, jax.random.key(0), 2048)


def rows(steps, seeds):
    losses = {}
    for name in FORMATS:
        losses[name] = np.array([held_out_loss(name, steps, seed) for seed in range(seeds)])
        excess = losses[name] / losses["float32"] - 1
        yield name, f"{losses[name].mean():.3f}", f"{excess.mean():+.2%}", f"{excess.max():+.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    header = ["format", "held-out loss", "over float32", "in the worst seed"]
    harness.table("AdamW on Python's help topics", header, rows(args.steps, args.seeds))


if __name__ == "__main__":
    main()
