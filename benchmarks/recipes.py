"""AdamW as people train with it, through both routes: python -m benchmarks.recipes"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cbopt
from benchmarks.harness import Contender, jitted, machine, megabytes, race, table
from benchmarks.optimizers import RATE, by_step, by_update, torch_step, transformer
from cbopt.kernels import route

CLIP = optax.clip_by_global_norm(1.0)
HALF = {"state_dtype": jnp.bfloat16, "rounding": "stochastic"}
ADAMW, FULL = cbopt.adamw(RATE), jnp.float32
# The transformation, the parameters' dtype, and torch's nearest options.
RECIPES = {
    "Plain float32": (ADAMW, FULL, {}),
    "`clip=` by global norm": (cbopt.adamw(RATE, clip=CLIP), FULL, {"clip": 1.0}),
    "The same by `cbopt.chain`": (cbopt.chain(CLIP, ADAMW), FULL, {"clip": 1.0}),
    "`l2_init`": (cbopt.l2_init(ADAMW, strength=1e-3), FULL, {}),
    "bfloat16 state": (cbopt.adamw(RATE, **HALF), FULL, {}),
    "All in bfloat16": (cbopt.adamw(RATE, **HALF), jnp.bfloat16, {"half": True}),
    "int8 state": (cbopt.adamw(RATE, state_dtype=jnp.int8), FULL, {}),
}


def contender(way: Any, tx: Any, params: Any, grads: Any) -> Contender:
    return jitted(way(tx), (params, tx.init(params)), grads)


def rows(parts: list[str], width: int, rounds: int) -> Iterator[list[object]]:
    params, grads = transformer(width, seed=0), transformer(width, seed=1)
    plain = contender(by_update, optax.adamw(RATE), params, grads)
    for name, (tx, dtype, options) in RECIPES.items():
        if not any(part in name for part in parts):
            continue
        own = optax.tree.cast((params, grads), dtype)
        routes = {"step": contender(by_step, tx, *own), "update": contender(by_update, tx, *own)}
        peers = {"optax": plain}
        if fused := torch_step("AdamW", {"fused": True}, params, grads, **options):
            peers["torch"] = fused
        t = race(routes | peers, rounds)
        state = jax.eval_shape(tx.init, own[0])
        state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        yield [
            *(name, *(f"{t[way].over(t['optax']):.2f}" for way in routes)),
            f"{t['step'].over(t['torch']):.2f}" if "torch" in t else "",
            f"{state_bytes / optax.tree.size(params):.2f}",
            " / ".join(megabytes(t[way].temp_bytes) for way in routes),
        ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="parts of the names of the recipes to run")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--width", type=int, default=512, help="of the transformer")
    parser.add_argument("--bits", type=int, default=512, help="256 holds the kernels to AVX2")
    args = parser.parse_args(argv)
    route.VECTOR_BITS = args.bits
    print(f"{machine()}, CPU kernels: {cbopt.cpu_kernels()}")
    header = ["", "`step`", "`update`", "`step` over torch's", "State, bytes a parameter"]
    found = rows(args.recipes or [""], args.width, args.rounds)
    table("Time over plain `optax.adamw`'s", [*header, "Temporary MB"], found)


if __name__ == "__main__":
    main()
