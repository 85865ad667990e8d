"""How long `find_units` takes on a transformer of GPT-2 medium's width, by depth.

Run as `python -m benchmarks.find_units`. Only shapes are used, so no weight is allocated.
"""

import argparse
import time

import flax.linen as nn
import jax

import cbopt

WIDTH, HEADS, VOCABULARY = 1024, 16, 50_257


class Transformer(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, tokens):
        embed, mask = nn.Embed(VOCABULARY, WIDTH), nn.make_causal_mask(tokens)
        x = embed(tokens)
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))


def timed(fn):
    start = time.perf_counter()
    result = fn()
    return time.perf_counter() - start, result


def measure(depth, repeats):
    """The least seconds for JAX's tracing alone and for `find_units`, and the groups found."""
    model, tokens = Transformer(depth), jax.ShapeDtypeStruct((8, 1024), "int32")
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    tracing, finding = [], []
    for _ in range(repeats):
        # A new function each time, or JAX would reuse its trace.
        tracing.append(timed(lambda: jax.make_jaxpr(lambda *a: model.apply(*a))(params, tokens))[0])
        seconds, units = timed(lambda: cbopt.find_units(model.apply, params, tokens))
        finding.append(seconds)
    return min(tracing), min(finding), len(units)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[24, 240])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| layers | groups | find_units, s | of which JAX's tracing, s | per layer, ms |")
    print("|---|---|---|---|---|")
    for depth in args.depths:
        tracing, total, groups = measure(depth, args.repeats)
        print(f"| {depth} | {groups} | {total:.2f} | {tracing:.2f} | {1e3 * total / depth:.0f} |")


if __name__ == "__main__":
    main()
