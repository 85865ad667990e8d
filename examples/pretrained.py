"""Trains distilgpt2 on some texts in turn: with AdamW, `lifelong`, `plastic` and replay.

It reports the loss on the text at hand, and how much is forgotten of each one before.

pip install "transformers==4.57.*"
"""

import argparse
from pathlib import Path

import numpy as np
import optax
import transformers

import cbopt

BATCH, HELD_OUT = 4, 32  # rows of each text
RUNS = ["plain", "lifelong", "plastic", "replay", "replay+plastic"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", nargs="+", type=Path, help="a UTF-8 file for each domain")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--steps", type=int, default=60, help="on each text")
parser.add_argument("--tokens", type=int, default=32, help="in a row")
# With as many old rows as new ones, the model learns them by heart and does worse on the rest.
parser.add_argument("--replayed", type=int, default=1, help=f"old rows for each {BATCH} new ones")
parser.add_argument("--rate", type=float, default=1e-4, help="AdamW's")
parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each needs 7 GB")
parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
options = parser.parse_args()

model = transformers.FlaxAutoModelForCausalLM.from_pretrained(options.model)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)


def rows(file):
    text, length = file.read_text("utf-8-sig"), options.tokens
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int32)
    if len(tokens) < (needed := (HELD_OUT + BATCH * options.steps) * length):
        parser.error(f"{file} has {len(tokens)} tokens, and {needed} are needed")
    whole = tokens[: len(tokens) // length * length].reshape(-1, length)
    return np.random.default_rng(0).permutation(whole)


def loss(params, tokens):
    logits = model(tokens, params=params).logits[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


texts = {f"{place}. {file.stem}": rows(file) for place, file in enumerate(options.texts, 1)}


def stream(seed):
    rng = np.random.default_rng(seed)
    for text in texts.values():
        shuffled = rng.permutation(text[HELD_OUT:])
        yield from np.split(shuffled[: BATCH * options.steps], options.steps)


units = cbopt.find_units(loss, model.params, next(stream(0)))
adamw = cbopt.chain(optax.clip_by_global_norm(1.0), cbopt.adamw(options.rate))
plastic = lambda key: cbopt.plastic(adamw, units, key=key)  # noqa: E731
others = {"lifelong": cbopt.lifelong(), "plastic": plastic, "replay+plastic": plastic}
replaying = [name for name in options.runs if "replay" in name]
result = cbopt.compare(
    {name: others.get(name, adamw) for name in options.runs},
    replay=dict.fromkeys(replaying, 256),
    replayed=dict.fromkeys(replaying, options.replayed),
    init=lambda key: model.params,
    loss=loss,
    stream=stream,
    held_out={name: text[:HELD_OUT] for name, text in texts.items()},
    ends={name: place * options.steps for place, name in enumerate(texts, 1)},
    seeds=options.seeds,
    every=options.steps,
)
print(result)
for name, curves in result.held_out.items():
    for text, curve in curves.items():
        print(f"{name}, held-out loss on {text}:", curve.mean(0).round(3))
