"""Optimizers in optax's wrappers, Flax's trainers, vmap and meshes, against optax's in each place.

    python -m benchmarks.surroundings [chain devices ...]

CBOPT_CPU_KERNELS=0 shows what the kernels save.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding

import cbopt
from benchmarks.harness import Contender, jitted, machine, race, table
from benchmarks.optimizers import RATE, by_step, by_update, transformer

ADAMW = optax.adamw(RATE)
# cbopt's optimizer, the dtype of its parameters, and optax's, which gets float32 ones.
OPTIMIZERS = {
    "AdamW": (cbopt.adamw(RATE), jnp.float32, ADAMW),
    "int8 state": (cbopt.adamw(RATE, state_dtype=jnp.int8), jnp.float32, ADAMW),
    "All in bfloat16": (cbopt.adamw(RATE, state_dtype=jnp.bfloat16), jnp.bfloat16, ADAMW),
    "Lion": (cbopt.lion(RATE, weight_decay=1e-3), jnp.float32, optax.lion(RATE)),
}
Route = Callable[[Any], Callable[..., Any]]


def wrapped(
    wrap: Callable[[Any], Any], route: Route, tx: Any, params: Any, grads: Any
) -> Contender:
    return jitted(route(wrap(tx)), (params, wrap(tx).init(params)), grads)


def in_train_state(_: Route, tx: Any, params: Any, grads: Any) -> Contender:
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return jitted(lambda state, grads: (state.apply_gradients(grads=grads),), [state], grads)


def in_nnx(_: Route, tx: Any, params: Any, grads: Any) -> Contender:
    model, slopes = (nnx.Dict(jax.tree.map(nnx.Param, tree)) for tree in (params, grads))
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(state: Any, grads: Any) -> Any:
        model, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(model, grads)
        return (nnx.state((model, optimizer)),)

    return jitted(step, [state], nnx.state(slopes))


def halves(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), tree)


def in_vmap(route: Route, tx: Any, params: Any, grads: Any) -> Contender:
    state = jax.vmap(tx.init)(halves(params))
    return jitted(jax.vmap(route(tx)), (halves(params), state), halves(grads))


def on_mesh(
    kind: AxisType, spec: jax.P, route: Route, tx: Any, params: Any, grads: Any
) -> Contender:
    """A Manual mesh stands for `shard_map`."""
    is_mapped = kind == AxisType.Manual
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto if is_mapped else kind,))
    params, grads = jax.device_put((params, grads), NamedSharding(mesh, spec))
    step, state = route(tx), tx.init(params)
    if is_mapped:
        specs = jax.tree.map(lambda x: spec if x.ndim else jax.P(), (params, state))
        step = jax.shard_map(step, mesh=mesh, in_specs=(*specs, spec), out_specs=specs)
    with jax.set_mesh(mesh):
        return jitted(step, (params, state), grads)


BOTH, CLIP = (by_step, by_update), optax.clip_by_global_norm(1.0)
PLACES = {
    "`optax.chain`, after a global-norm clip": (
        functools.partial(wrapped, functools.partial(optax.chain, CLIP)),
        [by_update],
    ),
    "`optax.MultiSteps`": (
        functools.partial(wrapped, lambda tx: optax.MultiSteps(tx, 2)),
        [by_update],
    ),
    "Flax's `TrainState`": (in_train_state, [by_update]),
    "Flax's `nnx.Optimizer`": (in_nnx, [by_update]),
    "`vmap` over two halves": (in_vmap, BOTH),
    "Two devices, `shard_map`": (functools.partial(on_mesh, AxisType.Manual, jax.P("x")), BOTH),
    "Two devices, an Auto mesh": (functools.partial(on_mesh, AxisType.Auto, jax.P("x")), BOTH),
    "Two devices, an Explicit mesh": (
        functools.partial(on_mesh, AxisType.Explicit, jax.P("x")),
        BOTH,
    ),
}


def rows(parts: list[str], width: int, rounds: int) -> Iterator[list[object]]:
    params, grads = (transformer(width, seed, layers=6) for seed in range(2))
    for place, (build, routes) in PLACES.items():
        if not any(part in place for part in parts):
            continue
        cells, peer, rival = [], None, None
        for ours, dtype, theirs in OPTIMIZERS.values():
            if theirs is not peer:
                peer, rival = theirs, build(by_update, theirs, params, grads)
            own = optax.tree.cast((params, grads), dtype)
            contenders = {route.__name__: build(route, ours, *own) for route in routes}
            *timings, base = race(contenders | {"optax": rival}, rounds, warmup=1).values()
            cells.append(" / ".join(f"{timing.over(base):.2f}" for timing in timings))
        yield [place, *cells]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("places", nargs="*", help="parts of the names of the places to run")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--width", type=int, default=512, help="of the transformer")
    args = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    print(f"{machine()}, CPU kernels: {cbopt.cpu_kernels()}")
    found = rows(args.places or [""], args.width, args.rounds)
    table(
        "Time over optax's in the same place: `update`, or `step` / `update`",
        ["", *OPTIMIZERS],
        found,
    )


if __name__ == "__main__":
    main()
