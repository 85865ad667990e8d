"""What continual backprop adds to a training step: python -m benchmarks.continual_backprop"""

import argparse
import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import optax

import cbopt
from benchmarks import harness
from cbopt.suite.networks import MLP


@dataclasses.dataclass(frozen=True)
class Case:
    """`model()` gives `init(key)`, `loss(params, x, y)` and batches. A timing is `steps` steps."""

    model: Callable
    inner: optax.GradientTransformation
    steps: int
    seeds: int | None = None


def mlp(width, batch):
    def loss(params, x, y):
        logits, _ = network.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    key, network = jax.random.key(0), MLP((784, width, width, width, 10))
    data = jax.random.uniform(key, (64, batch, 784)), jax.random.randint(key, (64, batch), 0, 10)
    return network.init, loss, data


class Transformer(nn.Module):
    layers: int
    width: int
    heads: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(self.heads)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def transformer(layers=4, width=128, heads=4, context=64, vocabulary=256):
    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    def init(key):
        return model.init(key, tokens[0])

    model = Transformer(layers, width, heads, vocabulary)
    tokens = jax.random.randint(jax.random.key(0), (64, 4, context + 1), 0, vocabulary)
    return init, loss, (tokens[..., :-1], tokens[..., 1:])


# Each timing spans a whole number of periods between replacements at the default rate.
CASES = {
    "MLP 100, batch 1, SGD": Case(lambda: mlp(100, 1), cbopt.sgd(0.003), 2000),
    "MLP 1000, batch 128, AdamW": Case(lambda: mlp(1000, 128), cbopt.adamw(1e-3), 10),
    "MLP 3550, batch 128, AdamW": Case(lambda: mlp(3550, 128), cbopt.adamw(1e-3), 3),
    "transformer, AdamW": Case(transformer, cbopt.adamw(1e-3), 20),
    "MLP 100, batch 16, Adam, 8 seeds": Case(lambda: mlp(100, 16), cbopt.adam(1e-3), 100, 8),
}


def contender(case, route, **options):
    """Continual backprop with these options, or with none the inner optimizer alone."""
    init, loss, data = case.model()
    key = jax.random.key(1)
    units = cbopt.find_units(loss, jax.eval_shape(init, key), *(part[0] for part in data))

    def build(key):
        return (
            cbopt.continual_backprop(case.inner, units, key=key, **options)
            if options
            else case.inner
        )

    def start(key):
        params = init(key)
        state = build(key).init(params)
        if options:  # every unit is mature, as in a long run
            stacks = {key: x._replace(age=x.age + 100) for key, x in state.stacks.items()}
            state = state._replace(stacks=stacks)
        return params, state

    def train(params, state, data):
        def body(index, carry):
            batch = [part[index % len(part)] for part in data]
            if not options:
                return route(case.inner, *carry, jax.grad(loss)(carry[0], *batch))
            grads, stats = jax.grad(cbopt.observe(loss, units), has_aux=True)(carry[0], *batch)
            return route(build(key), *carry, grads, activations=stats)

        return jax.lax.fori_loop(0, case.steps, body, (params, state))

    if case.seeds:
        carry = jax.jit(jax.vmap(start))(jax.random.split(key, case.seeds))
        return harness.jitted(jax.vmap(train, (0, 0, None)), carry, data), carry
    carry = jax.jit(start)(key)
    return harness.jitted(train, carry, data), carry


def rows(names, rounds, tracked):
    variants = {"plain": {}, "default": {"track_weights": False}}
    variants |= {"tracked": {"track_weights": True}} if tracked else {}
    for name in names:
        for label, route in (("step", cbopt.step), ("update", harness.by_update)):
            built = {v: contender(CASES[name], route, **options) for v, options in variants.items()}
            params, state = built["default"][1]
            own_state = sum(x.nbytes for x in jax.tree.leaves(state._replace(inner_state=None)))
            timings = harness.race({variant: pair[0] for variant, pair in built.items()}, rounds)
            plain, default = timings["plain"], timings["default"]
            yield [
                f"{name} ({optax.tree.size(params) / 1e6:.1f}M)",
                label,
                plain.cell(1e-6 * CASES[name].steps),
                f"{default.over(plain):.2f} ±{default.spread:.0%}",
                f"{timings['tracked'].over(plain):.2f}" if tracked else "-",
                f"{plain.compile_seconds:.1f} / {default.compile_seconds:.1f}",
                f"{harness.megabytes(plain.temp_bytes)} / {harness.megabytes(default.temp_bytes)}",
                f"{own_state / 1e3:.0f}",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-tracked", action="store_true", help="leave out track_weights=True")
    args = parser.parse_args()
    names = [name for name in CASES if not args.cases or any(part in name for part in args.cases)]
    if not names:
        parser.error(f"no case matches; they are {list(CASES)}")
    print(harness.machine())
    header = ["model", "route", "plain step, µs", "time ratio", "with track_weights"]
    header += ["compile s, without / with", "temporaries MB, without / with", "own state kB"]
    title = "Whole training step with continual backprop, over the same step without it"
    harness.table(title, header, rows(names, args.rounds, not args.no_tracked))


if __name__ == "__main__":
    main()
