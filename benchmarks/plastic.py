"""What `plastic` adds to a training step: python -m benchmarks.plastic"""

import argparse
import dataclasses
import functools

import jax
import optax

import cbopt
from benchmarks import harness, optimizers
from benchmarks.continual_backprop import mlp, transformer

KEY = jax.random.key(0)
MODELS = {
    "transformer, 256 tokens": transformer,
    "MLP, batch 512": lambda: mlp(560, 512),
    "MLP, batch 128": lambda: mlp(560, 128),
    "MLP, batch 16": lambda: mlp(560, 16),
}
# The rounds together span a period between replacements.
STEPS, ROUNDS = 10, 11
ALONE, QUIET_STEPS = "optimizer alone", 8  # which span two readings of the units
ROUTES = {
    "cbopt.adamw, step": (cbopt.adamw(1e-3), cbopt.step),
    "optax.adamw, step": (optax.adamw(1e-3), cbopt.step),
    "optax.adamw, update": (optax.adamw(1e-3), harness.by_update),
}


def variants(inner, units):
    return {
        "plain": inner,
        "without units": cbopt.plastic(inner, key=KEY),
        "with units": cbopt.plastic(inner, units, key=KEY),
    }


def quiet_steps(tx, route, params, grads):
    """One jitted call for each. The gradient's sign alternates, so that the data look steady."""
    one = harness.jitted(functools.partial(route, tx), (params, jax.jit(tx.init)(params)), grads[0])
    return dataclasses.replace(one, run=lambda: [one.run(grads[i % 2]) for i in range(QUIET_STEPS)])


def quiet_rows(width):
    params, grad = (optimizers.transformer(width, seed) for seed in (0, 1))
    grads = grad, optax.tree.scale(-1, grad)
    units = {
        path: cbopt.Units(
            [cbopt.Axis(path, 1)],
            [cbopt.Axis(path.replace("up", "down"), 0)],
            attached=[cbopt.Axis(path.replace("kernel", "bias"), 0)],
        )
        for path in params
        if path.endswith("up_kernel")
    }
    for label, (inner, route) in ROUTES.items():
        built = {
            k: quiet_steps(tx, route, params, grads) for k, tx in variants(inner, units).items()
        }
        timings = plain, *others = [*harness.race(built, ROUNDS, warmup=1).values()]
        yield [
            *(label, plain.cell(1e-3 * QUIET_STEPS)),
            *(f"{timing.over(plain):.2f} ±{timing.spread:.0%}" for timing in others),
            " / ".join(harness.megabytes(timing.temp_bytes) for timing in timings),
            " / ".join(f"{timing.compile_seconds:.1f}" for timing in timings),
        ]


def contender(tx, route, loss, params, data):
    def train(params, state, first, data):
        def body(index, carry):
            batch = [part[index % len(part)] for part in data]
            return route(tx, *carry, jax.grad(loss)(carry[0], *batch))

        return *jax.lax.fori_loop(first, first + STEPS, body, (params, state)), first + STEPS

    return harness.jitted(train, (params, jax.jit(tx.init)(params), 0), data)


def rows(names):
    for name in names:
        init, loss, data = MODELS[name]()
        params = jax.jit(init)(KEY)
        units = cbopt.find_units(loss, params, *(part[0] for part in data))
        for label, (inner, route) in ROUTES.items():
            built = {
                k: contender(tx, route, loss, params, data)
                for k, tx in variants(inner, units).items()
            }
            plain, *others = harness.race(built, ROUNDS).values()
            ratios = [f"{timing.over(plain):.2f} ±{timing.spread:.0%}" for timing in others]
            size = f"{optax.tree.size(params) / 1e6:.1f}M"
            yield [f"{name} ({size})", label, plain.cell(1e-3 * STEPS), *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--width", type=int, default=512, help=f"of the model for {ALONE!r}")
    args = parser.parse_args()
    names = [x for x in (ALONE, *MODELS) if any(part in x for part in args.cases or [""])]
    print(harness.machine())
    header = ["optimizer", "plain step, ms", "without units", "with units"]
    if ALONE in names:
        title = "A quiet step of plastic, over the step of the optimizer alone"
        harness.table(title, [*header, "temporary MB", "compile, s"], quiet_rows(args.width))
    if models := [name for name in names if name in MODELS]:
        title = "Whole training step with plastic, over the step without"
        harness.table(title, ["model", *header], rows(models))


if __name__ == "__main__":
    main()
