"""Does it help to reset a residual stream's features too? `find_units` leaves them out.

Run as `python -m benchmarks.residual_streams`. A residual network learns Fashion-MNIST at 14 × 14
online, through 20 tasks of 1,000 batches. It prints the accuracy in the last 10 tasks.
Over 3 seeds, resetting the stream as well gave no gain beyond the noise.
"""

import argparse
import gzip
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt
from cbopt import Axis, Units

WIDTH, BLOCKS, TASKS, STEPS, BATCH = 64, ("first", "second"), 20, 1000, 16
STREAM = Units(
    incoming=[Axis("stem/w", 1), *(Axis(f"{block}_down/w", 1) for block in BLOCKS)],
    outgoing=[Axis("head/w", 0), *(Axis(f"{block}_up/w", 0) for block in BLOCKS)],
    attached=[Axis("stem/b", 0), *(Axis(f"{block}_down/b", 0) for block in BLOCKS)],
)


def fashion():
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(name, offset):
        data = gzip.decompress((folder / f"t10k-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=offset)

    images = read("images-idx3", 16).reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255
    return jnp.asarray(images.reshape(-1, 196)), jnp.asarray(read("labels-idx1", 8), int)


def initial(key):
    shapes = {f"{block}_{part}": (WIDTH, WIDTH) for block in BLOCKS for part in ("up", "down")}
    shapes |= {"stem": (196, WIDTH), "head": (WIDTH, 10)}
    draw, keys = jax.nn.initializers.lecun_uniform(), jax.random.split(key, len(shapes))
    pairs = zip(shapes.items(), keys, strict=True)
    return {name: {"w": draw(k, shape), "b": jnp.zeros(shape[1])} for (name, shape), k in pairs}


def loss(params, x, y):
    def layer(name, x):
        return x @ params[name]["w"] + params[name]["b"]

    h = layer("stem", x)
    for block in BLOCKS:
        h += layer(f"{block}_down", jax.nn.relu(layer(f"{block}_up", h)))
    logits = layer("head", h)
    error = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return error, jnp.mean(logits.argmax(1) == y)


def accuracy(units, images, labels, rate, permuted, seed):
    """Each task permutes the pixels, or else gives 500 images new random labels."""
    start, resets, data = jax.random.split(jax.random.key(seed), 3)
    tx = cbopt.continual_backprop(optax.adam(3e-3), units, key=resets, replacement_rate=rate)
    gradient = jax.grad(cbopt.observe(loss, units, has_aux=True), has_aux=True)

    def task(carry, key):
        pixels, names, order = jax.random.split(key, 3)
        columns = jnp.where(permuted, jax.random.permutation(pixels, 196), jnp.arange(196))
        y = jnp.where(permuted, labels, jax.random.randint(names, labels.shape, 0, 10))
        batches = jax.random.randint(order, (STEPS, BATCH), 0, jnp.where(permuted, len(y), 500))

        def step(carry, rows):
            grads, (correct, stats) = gradient(carry[0], images[rows][:, columns], y[rows])
            return cbopt.step(tx, *carry, grads, activations=stats), correct

        return jax.lax.scan(step, carry, batches)

    params = initial(start)
    correct = jax.lax.scan(task, (params, tx.init(params)), jax.random.split(data, TASKS))[1]
    return 100 * correct[TASKS // 2 :].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    images, labels = fashion()
    found = cbopt.find_units(loss, initial(jax.random.key(0)), images[:2], labels[:2])
    print("| Resets | Rate | Permuted pixels | Random labels |\n|---|---|---|---|")
    for name, units, rates in [
        ("Hidden units", found, (0.0, 1e-4, 1e-3)),
        ("And the stream", found | {"stream": STREAM}, (1e-4, 1e-3)),
    ]:
        run = jax.jit(lambda *args, units=units: accuracy(units, *args))
        for rate in rates:
            runs = [[run(images, labels, rate, p, seed) for seed in seeds] for p in (True, False)]
            errors = np.std(runs, 1, ddof=1) / len(seeds) ** 0.5
            cells = (f"{m:.1f} ± {e:.1f}" for m, e in zip(np.mean(runs, 1), errors, strict=True))
            print(f"| {name if rate else 'None'} | {rate:g} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
