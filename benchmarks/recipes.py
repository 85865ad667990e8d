"""AdamW as people train with it, through `cbopt.step`: python -m benchmarks.recipes"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cbopt
from benchmarks.harness import Contender, jitted, machine, megabytes, race, table
from benchmarks.optimizers import RATE, by_step, by_update, torch_step, transformer

KEY, CLIP = jax.random.key(0), optax.clip_by_global_norm(1.0)
HALF = {"state_dtype": jnp.bfloat16, "rounding": "stochastic"}
STEPS = 8  # in one timing, to span `plastic`'s readings


def recipes(params: dict[str, jax.Array]) -> dict[str, tuple[Any, Any, str]]:
    """By name: the transformation, the parameters' dtype, and the peer to compare with."""
    units = {
        path: cbopt.Units(
            [cbopt.Axis(path, 1)],
            [cbopt.Axis(path.replace("up", "down"), 0)],
            attached=[cbopt.Axis(path.replace("kernel", "bias"), 0)],
        )
        for path in params
        if path.endswith("up_kernel")
    }
    adamw, full = cbopt.adamw(RATE), jnp.float32
    return {
        "AdamW": (adamw, full, "torch"),
        "`clip=` by global norm": (cbopt.adamw(RATE, clip=CLIP), full, "torch, clipped"),
        "The same by `cbopt.chain`": (cbopt.chain(CLIP, adamw), full, "torch, clipped"),
        "`l2_init`": (cbopt.l2_init(adamw, strength=1e-3), full, "torch"),
        "`plastic`": (cbopt.plastic(adamw, key=KEY), full, "torch"),
        "`plastic` with units": (cbopt.plastic(adamw, units, key=KEY), full, "torch"),
        "bfloat16 state": (cbopt.adamw(RATE, **HALF), full, "torch"),
        "All in bfloat16": (cbopt.adamw(RATE, **HALF), jnp.bfloat16, "torch, bfloat16"),
        "int8 state": (cbopt.adamw(RATE, state_dtype=jnp.int8), full, "torch"),
    }


def contender(route: Any, tx: Any, params: Any, grads: Any) -> Contender:
    """The gradient's sign alternates, so that the data look steady."""
    one = jitted(route(tx), (params, tx.init(params)), grads[0])
    return Contender(
        lambda: [one.run(grads[index % 2]) for index in range(STEPS)], None, one.temp_bytes
    )


def rows(parts: list[str], width: int, rounds: int) -> Iterator[list[object]]:
    params, grad = transformer(width, seed=0), transformer(width, seed=1)
    chosen = {
        name: recipe
        for name, recipe in recipes(params).items()
        if name == "AdamW" or any(part in name for part in parts)
    }
    grads = {
        dtype: optax.tree.cast([grad, optax.tree.scale(-1, grad)], dtype)
        for _, dtype, _ in chosen.values()
    }
    contenders = {
        name: contender(by_step, tx, optax.tree.cast(params, dtype), grads[dtype])
        for name, (tx, dtype, _) in chosen.items()
    }
    contenders["optax"] = contender(by_update, optax.adamw(RATE), params, grads[jnp.float32])
    for peer in {peer for *_, peer in chosen.values()}:
        options = {"clip": 1.0 if "clipped" in peer else None, "half": "bfloat16" in peer}
        if one := torch_step("AdamW", {"fused": True}, params, grad, **options):
            contenders[peer] = Contender(lambda one=one: [one.run() for _ in range(STEPS)])
    t = race(contenders, rounds, warmup=3)
    for name, (tx, dtype, peer) in chosen.items():
        state = jax.eval_shape(tx.init, optax.tree.cast(params, dtype))
        state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        yield [
            *(name, t[name].cell(1e-3 * STEPS)),
            *(
                f"{t[name].over(t[x]):.2f}" if x in t else "-"
                for x in ("AdamW", "optax", "torch", peer)
            ),
            f"{state_bytes / optax.tree.size(params):.2f}",
            megabytes(t[name].temp_bytes),
        ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="parts of the names of the recipes to run")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--width", type=int, default=512, help="of the transformer")
    args = parser.parse_args(argv)
    print(f"{machine()}, CPU kernels: {cbopt.cpu_kernels()}")
    header = ["", "ms", "over plain AdamW", "over optax's", "over torch's"]
    header += [
        "over torch's with the same clip or dtype",
        "state bytes a parameter",
        "temporary MB",
    ]
    table("Recipes around AdamW", header, rows(args.recipes or [""], args.width, args.rounds))


if __name__ == "__main__":
    main()
