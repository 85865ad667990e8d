"""What `plastic` adds to a training step: python -m benchmarks.plastic"""

import argparse

import jax
import optax

import cbopt
from benchmarks import harness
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
        for label, inner, route in (
            ("cbopt.adamw, step", cbopt.adamw(1e-3), cbopt.step),
            ("optax.adamw, update", optax.adamw(1e-3), harness.by_update),
        ):
            variants = {
                "plain": inner,
                "without units": cbopt.plastic(inner, key=KEY),
                "with units": cbopt.plastic(inner, units, key=KEY),
            }
            built = {k: contender(tx, route, loss, params, data) for k, tx in variants.items()}
            plain, *others = harness.race(built, ROUNDS).values()
            ratios = [f"{timing.over(plain):.2f} ±{timing.spread:.0%}" for timing in others]
            size = f"{optax.tree.size(params) / 1e6:.1f}M"
            yield [f"{name} ({size})", label, plain.cell(1e-3 * STEPS), *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of the names of the cases to run")
    parts = parser.parse_args().cases or [""]
    print(harness.machine())
    header = ["model", "optimizer", "plain step, ms", "without units", "with units"]
    names = [name for name in MODELS if any(part in name for part in parts)]
    harness.table("Whole training step with plastic, over the step without", header, rows(names))


if __name__ == "__main__":
    main()
