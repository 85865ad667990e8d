"""Trains a pretrained language model on new text, with and without `cbopt.plastic`.

It reports what is learnt (held-out new text), what is forgotten (other text), and the most that one
step with resets cost. By default the new text is Python's manual, and the other is its licence.

pip install "transformers==4.57.*"
"""

import argparse
import functools
import pydoc_data.topics
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from transformers.models.llama import modeling_flax_llama

import cbopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--new", type=Path, help="a UTF-8 text to learn from")
parser.add_argument("--old", type=Path, default=Path(sysconfig.get_path("stdlib"), "LICENSE.txt"))
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--tokens", type=int, default=64, help="in a step")
parser.add_argument("--runs", nargs="+", choices=["adamw", "plastic"], default=["adamw", "plastic"])
options = parser.parse_args()


def rotary_table(positions, width):
    """transformers' Flax Llama fixes the base at 10,000, which SmolLM2 was not trained with."""
    angles = np.outer(np.arange(positions), config.rope_theta ** -(np.arange(0, width, 2) / width))
    return jnp.float32(np.hstack([np.sin(angles)] * 2 + [np.cos(angles)] * 2)[:, None])


config = transformers.AutoConfig.from_pretrained(options.model)
modeling_flax_llama.create_sinusoidal_positions = rotary_table
model = transformers.FlaxAutoModelForCausalLM.from_pretrained(options.model)
pretrained = optax.tree.cast(model.params, jnp.float32)
is_tied = config.model_type == "llama" and config.tie_word_embeddings  # Flax's leaves it out.
pretrained = {name: x for name, x in pretrained.items() if not (is_tied and name == "lm_head")}
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)


def rows(text):
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 16 * options.tokens:
        parser.error(f"each text needs {16 * options.tokens} tokens; one has {len(tokens)}")
    tokens = tokens[: len(tokens) - len(tokens) % options.tokens].reshape(-1, 1, options.tokens)
    return np.random.default_rng(0).permutation(tokens)


def loss_fn(params, tokens):
    if is_tied:
        params = params | {"lm_head": {"kernel": params["model"]["embed_tokens"]["embedding"].T}}
    logits = model(tokens, params=params).logits[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


manual = "\n".join(pydoc_data.topics.topics.values())
new = rows(options.new.read_text("utf-8-sig") if options.new else manual)
held_out, new = np.split(new, [8])
old, evaluate = rows(options.old.read_text("utf-8-sig"))[:8], jax.jit(loss_fn)
gradient = jax.jit(jax.grad(loss_fn))


def losses(params):
    return np.array([evaluate(params, text[:, 0]) for text in (held_out, old)])


def replaced(state):
    return sum(int(group.replacements) for group in cbopt.report(state).values())


units = cbopt.find_units(loss_fn, pretrained, new[0])
adamw = cbopt.chain(optax.clip_by_global_norm(1.0), cbopt.adamw(5e-5))
initial = jax.nn.initializers.normal(config.initializer_range)
plastic = cbopt.plastic(adamw, units, key=jax.random.key(0), initial=initial)
print("pretrained: new text {:.3f}, other text {:.3f}".format(*losses(pretrained)))

for name in options.runs:
    tx = plastic if name == "plastic" else adamw
    params = jax.tree.map(jnp.copy, pretrained)
    state, worst = jax.jit(tx.init)(params), 0.0
    if tx is plastic:  # Resets come every 100 steps. Bring them forward, to end on a round.
        state = state._replace(replace_phase=jnp.int32(-options.steps % 100))
    step = jax.jit(functools.partial(cbopt.step, tx), donate_argnums=(0, 1))
    for index in range(1, options.steps + 1):
        is_round = tx is plastic and (options.steps - index) % 100 == 0
        before = losses(params) if is_round else None
        params, state = step(params, state, gradient(params, new[index % len(new)]))
        if is_round:
            worst = max(worst, *(losses(params) - before))
    line = "{}: new text {:.3f}, other text {:.3f}".format(name, *losses(params))
    resets = f"; {replaced(state)} resets, worst rise {worst:.4f}" if tx is plastic else ""
    print(line + resets, flush=True)
