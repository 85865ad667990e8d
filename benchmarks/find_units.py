"""How long `find_units` takes on a transformer with the shapes of Llama-7B, by depth.

Run as `python -m benchmarks.find_units`. Only shapes are used, so no weight is allocated. Times are
the process's CPU time. Llama-7B has 32 layers.
"""

import argparse
import time

import flax.linen as nn
import jax
import jax.numpy as jnp

import cbopt

WIDTH, HEADS, HIDDEN, VOCABULARY = 4096, 32, 11_008, 32_000


def rotary(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / 1e4 ** (jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Transformer(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, tokens):
        def dense(width, x):
            return nn.Dense(width, use_bias=False)(x)

        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(self.depth):
            h = nn.RMSNorm()(x)
            q, k, v = (dense(WIDTH, h).reshape(*tokens.shape, HEADS, -1) for _ in range(3))
            mixed = jax.nn.dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
            x += dense(WIDTH, mixed.reshape(x.shape))
            h = nn.RMSNorm()(x)
            x += dense(WIDTH, nn.silu(dense(HIDDEN, h)) * dense(HIDDEN, h))
        return dense(VOCABULARY, nn.RMSNorm()(x))


def timed(fn):
    start = time.process_time()
    result = fn()
    return time.process_time() - start, result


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
    parser.add_argument("--depths", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| layers | groups | find_units, s | of which JAX's tracing, s | per layer, ms |")
    print("|---|---|---|---|---|")
    for depth in args.depths:
        tracing, total, groups = measure(depth, args.repeats)
        print(f"| {depth} | {groups} | {total:.2f} | {tracing:.2f} | {1e3 * total / depth:.0f} |")


if __name__ == "__main__":
    main()
