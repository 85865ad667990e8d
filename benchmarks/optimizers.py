"""cbopt's optimizers against optax's and torch's.

    python -m benchmarks.optimizers [--tables step training] [--only adamw lion]

Every JAX contender is jitted, takes and returns `(params, state)` in that order, and has both
donated. torch's column is filled if torch is installed.
"""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt
from benchmarks import harness
from benchmarks.harness import Contender, jitted, machine, megabytes, race, table

RATE = 1e-4


class Case(NamedTuple):
    ours: optax.GradientTransformation
    theirs: optax.GradientTransformation
    # How often the rule must read or write an array of the parameters' size. None: no limit.
    streams: int | None = None
    torch: tuple[str, dict[str, Any]] | None = None


CASES = {
    "adam": Case(cbopt.adam(RATE), optax.adam(RATE), 7, ("Adam", {"fused": True})),
    "adamw": Case(cbopt.adamw(RATE), optax.adamw(RATE), 7, ("AdamW", {"fused": True})),
    "momentum": Case(
        cbopt.sgd(RATE, 0.9), optax.sgd(RATE, 0.9), 5, ("SGD", {"momentum": 0.9, "fused": True})
    ),
    "sgd": Case(cbopt.sgd(RATE), optax.sgd(RATE), 3, ("SGD", {"fused": True})),
    "adagrad": Case(cbopt.adagrad(RATE), optax.adagrad(RATE), 5, ("Adagrad", {"fused": True})),
    "lion": Case(cbopt.lion(RATE, weight_decay=1e-3), optax.lion(RATE), 5),
    "lamb": Case(cbopt.lamb(RATE), optax.lamb(RATE), 7),
    "adafactor": Case(cbopt.adafactor(RATE), optax.adafactor(RATE), 3, ("Adafactor", {})),
    "adan": Case(cbopt.adan(RATE), optax.adan(RATE), 11),
    "rmsprop": Case(cbopt.rmsprop(RATE), optax.rmsprop(RATE), 5),
    "muon": Case(cbopt.muon(RATE), optax.contrib.muon(RATE)),
    "lbfgs": Case(
        cbopt.lbfgs(0.01, memory_size=3, linesearch=False),
        optax.lbfgs(0.01, memory_size=3, linesearch=None),
    ),
}
# Muon's matrix products and L-BFGS's history would take minutes at full size.
NARROW = ("muon", "lbfgs")


def transformer(width: int, seed: int, layers: int = 8) -> dict[str, jax.Array]:
    """Random arrays in a GPT's shapes: 29.4 million entries at width 512."""
    shapes = {"tokens": (16 * width, width)}
    for layer in range(layers):
        for name, rows, columns in [("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1)]:
            shapes[f"{layer}_{name}_kernel"] = (rows * width, columns * width)
            shapes[f"{layer}_{name}_bias"] = (columns * width,)
        shapes[f"{layer}_attention_norm"] = shapes[f"{layer}_mlp_norm"] = (width,)
    rng = np.random.default_rng(seed)
    return {k: jnp.asarray(0.02 * rng.standard_normal(s, np.float32)) for k, s in shapes.items()}


def by_step(tx: Any) -> Callable[..., Any]:
    return functools.partial(cbopt.step, tx)


def by_update(tx: Any) -> Callable[..., Any]:
    return functools.partial(harness.by_update, tx)


def on_a_bowl(step: Callable[..., Any]) -> Callable[..., Any]:
    """With a gradient that changes, since L-BFGS stores no pair without curvature."""
    return lambda params, state, x: step(params, state, optax.tree.add(params, x))


def torch_step(
    name: str,
    options: dict[str, Any],
    params: Any,
    grads: Any,
    clip: float | None = None,
    half: bool = False,
) -> Contender | None:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        return None
    place = {"device": device, "dtype": torch.bfloat16 if half else torch.float32}
    tensors = [torch.tensor(np.asarray(x), **place) for x in params.values()]
    for tensor, grad in zip(tensors, grads.values(), strict=True):
        tensor.grad = torch.tensor(np.asarray(grad), **place)
    optimizer = getattr(torch.optim, name)(tensors, lr=RATE, **options)

    def run() -> None:
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(tensors, clip)
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return Contender(run)


def step_rows(names: list[str], width: int, rounds: int) -> Iterator[list[object]]:
    model = functools.cache(lambda width: (transformer(width, seed=0), transformer(width, seed=1)))
    size = sum(x.nbytes for x in model(width)[0].values())
    # The limit is the faster of two loops that do next to nothing in place, by number of streams.
    flat = jnp.ones(size // 2, jnp.float32)
    limits = {2: jitted(lambda x: (x + 1,), [flat]), 3: jitted(lambda x, y: (x + y,), [flat], flat)}
    for name in names:
        ours, theirs, streams, peer = CASES[name]
        params, grads = model(width // 4 if name in NARROW else width)
        routes = {"step": (by_step, ours), "update": (by_update, ours)}
        routes["optax"] = (by_update, theirs)
        prepare = on_a_bowl if name == "lbfgs" else lambda step: step
        contenders = {
            label: jitted(prepare(route(tx)), (params, tx.init(params)), grads)
            for label, (route, tx) in routes.items()
        }
        if streams:
            contenders |= {f"limit{n}": limit for n, limit in limits.items()}
        if peer and (contender := torch_step(*peer, params, grads)):
            contenders["torch"] = contender
        t = race(contenders, rounds)
        shares = [
            streams * size / (n * flat.nbytes) * t[f"limit{n}"].over(t["step"])
            for n in limits
            if streams
        ]
        yield [
            *(name, t["optax"].cell()),
            *(f"{t[route].over(t['optax']):.2f}" for route in ("step", "update")),
            f"{t['step'].over(t['torch']):.2f}" if "torch" in t else "",
            f"{min(shares):.0%}" if shares else "",
            " / ".join(megabytes(t[label].temp_bytes) for label in routes),
            " / ".join(f"{t[label].compile_seconds:.1f}" for label in routes),
        ]


class Workload(NamedTuple):
    widths: tuple[int, ...]
    batch: int
    steps: int
    seeds: int | None = None


WORKLOADS = {
    "784-100-100-100-10, batch 1": Workload((784, 100, 100, 100, 10), 1, 500),
    "300 tiny leaves, batch 16": Workload((16,) * 151, 16, 50),
    "784-100-100-100-10, batch 16, 32 seeds": Workload((784, 100, 100, 100, 10), 16, 5, seeds=32),
    "784-1000-1000-1000-10, batch 1": Workload((784, 1000, 1000, 1000, 10), 1, 20),
    "784-1000-1000-1000-10, batch 128": Workload((784, 1000, 1000, 1000, 10), 128, 5),
}


def training(tx: Any, route: Callable[..., Any], workload: Workload) -> Contender:
    """Whole training steps of an MLP, gradient included, in a scan."""
    widths, batch, steps, seeds = workload
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(((seeds,) if seeds else ()) + shape, np.float32))

    params = [(draw(m, n) / m**0.5, 0.1 * draw(n)) for m, n in itertools.pairwise(widths)]
    data = draw(steps, batch, widths[0]), draw(steps, batch, widths[-1])

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        for kernel, bias in params:
            x = jnp.tanh(x @ kernel + bias)
        return jnp.mean(jnp.square(x - y))

    def train(params: Any, state: Any, data: Any) -> Any:
        def body(carry: Any, example: Any) -> Any:
            return route(tx)(*carry, jax.grad(loss)(carry[0], *example)), None

        return jax.lax.scan(body, (params, state), data)[0]

    over_seeds = jax.vmap if seeds else lambda fn: fn
    return jitted(over_seeds(train), (params, over_seeds(tx.init)(params)), data)


def training_rows(names: list[str], models: str, rounds: int) -> Iterator[list[object]]:
    for label, workload in WORKLOADS.items():
        if models not in label:
            continue
        for name in names:
            ours, theirs, *_ = CASES[name]
            routes = {"step": (ours, by_step), "update": (ours, by_update)}
            routes["optax"] = (theirs, by_update)
            t = race({key: training(*route, workload) for key, route in routes.items()}, rounds)
            yield [
                *(label, name, *(x.cell(1e-6 * workload.steps) for x in t.values())),
                f"{t['step'].over(t['update']):.2f}",
                " / ".join(f"{x.compile_seconds:.2f}" for x in t.values()),
            ]


def main(argv: list[str] | None = None) -> None:
    tables = ["step", "training"]
    parser = argparse.ArgumentParser(description="cbopt's optimizers against optax's and torch's.")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--only", nargs="+", choices=list(CASES), help="these optimizers alone")
    parser.add_argument("--models", default="", help="part of the names of the MLPs to train")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--width", type=int, default=512, help="of the transformer")
    args = parser.parse_args(argv)
    names = args.only or list(CASES)
    entries = sum(x.size for x in transformer(args.width, seed=0).values())
    size = f"{entries / 1e6:.1f}M float32 parameters"

    print(f"{machine()}, optax {optax.__version__}, CPU kernels: {cbopt.cpu_kernels()}")
    print("Times are medians, ± half the interquartile range.")
    if "step" in args.tables:
        header = ["", "optax ms", "`step`", "`update`", "`step` over torch's"]
        header += ["`step`, of the streaming limit", "Temporary MB", "Compile s"]
        table(f"Time over optax's, {size}", header, step_rows(names, args.width, args.rounds))
    if "training" in args.tables:
        header = ["model", "optimizer", "`step` µs", "`update` µs", "optax µs"]
        header += ["`step` / `update`", "compile s, in that order"]
        rows = training_rows(args.only or ["sgd", "momentum", "adamw"], args.models, args.rounds)
        table("Whole training steps", header, rows)


if __name__ == "__main__":
    main()
