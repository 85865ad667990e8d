"""What resets add to a deep, narrow transformer: python -m benchmarks.depth

Every step is a jitted call of its own, so the cost of each array and each conditional shows.
"""

import argparse

import jax
import optax

import cbopt
from benchmarks import harness
from benchmarks.continual_backprop import transformer

KEY, INNER = jax.random.key(0), optax.adam(1e-3)
STEPS = 20  # in one timing


def training_steps(loss, units):
    """By name, a transformation and its step."""

    def plain(tx):
        return tx, lambda p, s, *batch: harness.by_update(tx, p, s, jax.grad(loss)(p, *batch))

    def observed(tx):
        def step(params, state, *batch):
            grads, stats = jax.grad(cbopt.observe(loss, units), has_aux=True)(params, *batch)
            return harness.by_update(tx, params, state, grads, activations=stats)

        return tx, step

    return {
        "optax.adam": plain(INNER),
        "continual_backprop": observed(cbopt.continual_backprop(INNER, units, key=KEY)),
        "plastic": plain(cbopt.plastic(INNER, units, key=KEY)),
    }


def rows(layers, width, names, rounds):
    init, loss, data = transformer(layers, width, heads=2, context=16, vocabulary=32)
    params, batch = init(KEY), [part[0] for part in data]
    units, contenders = cbopt.find_units(loss, params, *batch), {}
    for name, (tx, step) in training_steps(loss, units).items():
        if name != "optax.adam" and not any(part in name for part in names):
            continue
        state = tx.init(params)
        one = harness.jitted(step, (params, state), *batch)
        many = harness.Contender(
            lambda one=one: [one.run() for _ in range(STEPS)], one.compile_seconds
        )
        contenders[name] = many, len(jax.tree.leaves((params, state)))
    # The warm-up lets the units mature.
    timings = harness.race({name: x[0] for name, x in contenders.items()}, rounds, warmup=6)
    plain = timings["optax.adam"]
    for name, timing in timings.items():
        ratio = timing.compile_seconds / plain.compile_seconds
        yield [
            *(name, f"{timing.compile_seconds:.1f}", f"{ratio:.2f}"),
            *(timing.cell(1e-3 * STEPS), f"{timing.over(plain):.2f}", contenders[name][1]),
        ]


def main():
    parser = argparse.ArgumentParser(description="What resets add to a deep, narrow transformer.")
    parser.add_argument("methods", nargs="*", help="parts of the names of the methods to run")
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    print(harness.machine())
    header = ["", "trace and compile, s", "ratio", "step, ms", "ratio", "arrays"]
    title = f"A transformer of {args.layers} layers and width {args.width}"
    harness.table(title, header, rows(args.layers, args.width, args.methods or [""], args.rounds))


if __name__ == "__main__":
    main()
