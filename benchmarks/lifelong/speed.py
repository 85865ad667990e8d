"""What `lifelong` costs: python -m benchmarks.lifelong.speed"""

import functools
import pydoc_data.topics
import time

import jax
import numpy as np
import optax

import cbopt
from benchmarks import harness
from benchmarks.continual_backprop import transformer
from benchmarks.plastic import contender
from cbopt.suite.networks import MLP

KEY, ADAMW = jax.random.key(0), optax.adamw(1e-3)
RATES, ROWS, CONTEXT, PARTS = (1e-3, 3e-3, 1e-2), 4, 32, 20


def mlp(widths, batch):
    def loss(params, x, y):
        logits, _ = network.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    network = MLP(widths)
    data = (
        jax.random.uniform(KEY, (16, batch, widths[0])),
        jax.random.randint(KEY, (16, batch), 0, 10),
    )
    return network.init, loss, data


MODELS = {
    "784-1000-1000-10, batch 1": lambda: mlp((784, 1000, 1000, 10), 1),
    "784-1000-1000-10, batch 128": lambda: mlp((784, 1000, 1000, 10), 128),
    "Transformer, 256 tokens": transformer,
    "20 layers of 128, batch 16": lambda: mlp((128,) * 20 + (10,), 16),
}


def step_rows():
    routes = {
        "AdamW": (ADAMW, cbopt.step),
        "step": (cbopt.lifelong(), cbopt.step),
        "update": (cbopt.lifelong(), harness.by_update),
    }
    for name, model in MODELS.items():
        init, loss, data = model()
        params = jax.jit(init)(KEY)
        built = {label: contender(*x, loss, params, data) for label, x in routes.items()}
        plain, step, update = harness.race(built).values()
        ratios = (f"{x.over(plain):.2f} ±{x.spread:.0%}" for x in (step, update))
        yield [
            name,
            plain.cell(1e-2),
            *ratios,
            f"{step.compile_seconds / plain.compile_seconds:.1f}",
        ]


def to_adamws_loss(steps):
    """A small transformer reads Python's help topics. The aim is AdamW's loss in the last part."""
    init, loss, _ = transformer(2, 64, context=CONTEXT)
    text = np.frombuffer(" ".join(pydoc_data.topics.topics.values()).encode(), np.uint8)
    starts = np.random.default_rng(0).integers(
        len(text) - CONTEXT, size=(PARTS, steps // PARTS, ROWS)
    )
    windows, params = text[starts[..., None] + np.arange(CONTEXT + 1)].astype(np.int32), init(KEY)

    @functools.partial(jax.jit, static_argnums=0)
    def part(make, numbers, run, windows):
        def step(run, rows):
            value, grads = jax.value_and_grad(loss)(run[0], rows[:, :-1], rows[:, 1:])
            return cbopt.step(make(*numbers), *run, grads), value

        return jax.lax.scan(step, run, windows)

    def curve(make, *numbers):
        """The mean loss in each part, and the seconds up to its end."""
        run, found = (params, make(*numbers).init(params)), []
        jax.block_until_ready(part(make, numbers, run, windows[0]))  # It compiles.
        start = time.perf_counter()
        for own in windows:
            run, losses = part(make, numbers, run, own)
            found.append((float(losses.mean()), time.perf_counter() - start))
        return np.array(found)

    def tuned(make, *others):
        return min((curve(make, rate, *others) for rate in RATES), key=lambda x: x[-1, 0])

    curves = {"AdamW": tuned(optax.adamw, 0.9), "AdamW, b1=0": tuned(optax.adamw, 0.0)}
    curves |= {"Muon": tuned(optax.contrib.muon), "`lifelong`": curve(cbopt.lifelong)}
    aim, seconds = min((curves[name][-1] for name in ("AdamW", "AdamW, b1=0")), key=lambda x: x[0])

    def row(name):
        reached = np.flatnonzero(curves[name][:, 0] <= aim)[:1]
        shares = [
            f"{x:.2f}" for i in reached for x in ((i + 1) / PARTS, curves[name][i, 1] / seconds)
        ]
        return [name, f"{curves[name][-1, 0]:.3f}", *(shares or ["not reached", ""])]

    header = ["Optimizer", "Final loss", "Steps, as a share of AdamW's", "Time, likewise"]
    harness.table(f"To the best AdamW's loss after {steps} steps", header, map(row, curves))


if __name__ == "__main__":
    print(harness.machine())
    header = ["Model", "optax.adamw, ms", "Through `step`", "Through `update`", "Compiling"]
    harness.table("A whole training step with lifelong, over AdamW's", header, step_rows())
    to_adamws_loss(2000)
