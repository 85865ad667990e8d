"""Trains a small BDH language model on one text after another, with and without continual backprop.

BDH is the "Dragon Hatchling" of Kosowski et al. (2025). As in burn_dragon, all layers share one
encoder, value encoder, decoder and time decay, and a unit is one latent slot across all heads.
Here the decay alone tells positions apart. The model reads bytes.
"""

import argparse
import pathlib
import sysconfig

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt

HEADS, WIDTH, LATENTS, LAYERS = 4, 64, 64, 2
BATCH, LENGTH = 16, 48
HELD_OUT = BATCH * (LENGTH + 1)  # Bytes at the end of each text.
LEARNING_RATE = 3e-3

# Four files that come with Python: its manual, code, a table of names, and more code.
LIBRARY = pathlib.Path(sysconfig.get_path("stdlib"))
TEXTS = ["pydoc_data/topics.py", "argparse.py", "html/entities.py", "_pydecimal.py"]

# Declared by hand: find_units would not offer these slots, since they are also the attention's
# queries and keys. A new slot therefore moves the output a little even with a zero decoder row.
UNITS = {
    "latents": cbopt.Units(
        incoming=[cbopt.Axis("params/encoder", 2), cbopt.Axis("params/value_encoder", 2)],
        outgoing=[cbopt.Axis("params/decoder", 0)],  # Slot j has rows j, LATENTS + j, ...
        attached=[cbopt.Axis("params/time_decay", 1)],
    )
}


def norm(x):
    return jax.nn.standardize(x, epsilon=1e-5)


def attend(latents, values, time_decay):
    """Causal linear attention, in which each slot forgets at its own rate."""
    rate = 0.25 * nn.sigmoid(time_decay)  # Bounded, so that exp(rate * LENGTH) is a safe float32.
    fading = jnp.exp(-rate[:, None, :] * jnp.arange(LENGTH)[:, None])
    scores = jnp.einsum("bhtn,bhsn->bhts", latents * fading, latents / fading)
    return jnp.einsum("bhts,bsd->bhtd", jnp.tril(scores, -1), values)


class BDH(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        init = nn.initializers.normal(0.02)
        encoder = self.param("encoder", init, (HEADS, WIDTH, LATENTS))
        value_encoder = self.param("value_encoder", init, (HEADS, WIDTH, LATENTS))
        decoder = self.param("decoder", init, (HEADS * LATENTS, WIDTH))
        time_decay = self.param("time_decay", nn.initializers.normal(1.0), (HEADS, LATENTS))
        x = norm(nn.Embed(256, WIDTH, embedding_init=init)(tokens))
        for _ in range(LAYERS):
            p = nn.relu(jnp.einsum("btd,hdn->bhtn", x, encoder))
            q = nn.relu(jnp.einsum("bhtd,hdn->bhtn", norm(attend(p, x, time_decay)), value_encoder))
            y = (p * q).transpose(0, 2, 1, 3).reshape(*tokens.shape, HEADS * LATENTS)
            x = norm(x + norm(y @ decoder))
        return nn.Dense(256, use_bias=False, kernel_init=init)(x)


def loss_fn(params, windows):
    logits = BDH().apply(params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


observed_loss = cbopt.observe(loss_fn, UNITS)
evaluate = jax.jit(observed_loss)


def optimizers(initial_params, key):
    return {
        "AdamW": cbopt.adamw(LEARNING_RATE),
        "burn_dragon's settings": cbopt.continual_backprop(
            cbopt.adamw(LEARNING_RATE, eps=1e-5),
            UNITS,
            key=key,
            utility="centered",
            replace_every=64,
            sample_every=8,
            bias_correction=False,
            moments="zero",
            fresh=initial_params,
        ),
        "cbopt's defaults": cbopt.continual_backprop(cbopt.adamw(LEARNING_RATE), UNITS, key=key),
    }


def train(tx, params, texts, steps, seed):
    """After each text, yields the held-out loss, the number of dead slots, and the state."""

    @jax.jit
    def train_step(params, state, windows):
        grads, stats = jax.grad(observed_loss, has_aux=True)(params, windows)
        return cbopt.step(tx, params, state, grads, activations=stats)

    state, rng = tx.init(params), np.random.default_rng(seed)
    for text in texts:
        windows = np.lib.stride_tricks.sliding_window_view(text[:-HELD_OUT], LENGTH + 1)
        for _ in range(steps):
            batch = windows[rng.integers(len(windows), size=BATCH)]
            params, state = train_step(params, state, batch)
        loss, stats = evaluate(params, text[-HELD_OUT:].reshape(BATCH, -1))
        yield loss, (stats["latents"].active == 0).sum(), state


def read(path):
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    if len(data) < 2 * HELD_OUT:
        raise SystemExit(f"{path} has {len(data)} bytes. Name a file of at least {2 * HELD_OUT}.")
    return np.frombuffer(data, np.uint8).astype(np.int32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=pathlib.Path,
        default=[LIBRARY / name for name in TEXTS],
        help="the texts, in order (default: four files of Python's standard library)",
    )
    parser.add_argument("--steps", type=int, default=250, help="for each text (default: 250)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    texts = [read(path) for path in args.files]

    init_key, reset_key = jax.random.split(jax.random.key(args.seed))
    params = jax.jit(BDH().init)(init_key, jnp.zeros((1, LENGTH), int))
    print(f"Loss is in nats per held-out byte. Of {LATENTS} slots, a dead one never fires there.\n")
    print(f"{'optimizer':24}{'text':20}{'loss':>7}{'dead':>6}{'replacements':>14}")
    for name, tx in optimizers(params, reset_key).items():
        results = train(tx, params, texts, args.steps, args.seed)
        for path, (loss, dead, state) in zip(args.files, results, strict=True):
            replaced = 0 if name == "AdamW" else cbopt.report(state)["latents"].replacements
            print(f"{name:24}{path.name[:19]:20}{loss:7.3f}{dead:6}{replaced:14}", flush=True)


if __name__ == "__main__":
    main()
