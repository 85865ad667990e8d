"""On four devices, the memory and `compare` give what they give on one."""

import chex
import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import cbopt

KEY = jax.random.key(0)
BATCHES = [{"x": np.arange(32.0).reshape(8, 4) + 100 * i, "y": np.arange(8) + i} for i in range(4)]
SPECS = {"x": jax.P("data", "model"), "y": jax.P("data")}


def replay(batches, make=lambda f: f):
    memory = make(lambda batch: cbopt.reservoir(batch, capacity=11, key=KEY))(batches[0])
    step = jax.jit(lambda memory, batch: memory.mix(batch), donate_argnums=0)
    for batch in batches:
        mixed, memory = step(memory, batch)
    return mixed, memory


def compared(batches, place=lambda w: w):
    return cbopt.compare(
        {"held": cbopt.consolidate(optax.adam(0.1)), "replay": optax.adam(0.1)},
        init=lambda key: place(jax.random.normal(key, (4, 2))),
        loss=lambda w, batch: ((batch["x"][..., None] * w).mean((1, 2)) - batch["y"]).var(),
        stream=batches,
        held_out={"first": batches[0]},
        replay={"replay": 11},
        extra=lambda batch: {"task": batch["y"].min() // 2},
        seeds=1,
        every=4,
    ).summary


def main():
    expected, scores = jax.device_get(replay(BATCHES)), compared(BATCHES)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
        batches = [jax.device_put(batch, shardings) for batch in BATCHES]
        with jax.set_mesh(mesh):
            for make in (lambda f: f, jax.jit):
                mixed, memory = replay(batches, make)
                chex.assert_trees_all_equal(jax.device_get((mixed, memory)), expected)
            place = (
                jax.sharding.reshard
                if kind == AxisType.Explicit
                else jax.lax.with_sharding_constraint
            )
            found = compared(batches, lambda w, place=place: place(w, jax.P("model")))
            chex.assert_trees_all_close(found, scores, rtol=1e-4)
            if kind == AxisType.Explicit:
                assert mixed["x"].sharding.spec == SPECS["x"]
                assert memory.examples["x"].sharding.spec == jax.P(None, "model")

    def own_memory(stream):
        memory = cbopt.reservoir(stream[0], capacity=3, key=KEY)
        return jax.lax.scan(lambda memory, batch: memory.mix(batch)[::-1], memory, stream)[1]

    stream, spec = np.arange(32).reshape(4, 8), jax.P(None, "data")
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    mixed = jax.jit(jax.shard_map(own_memory, mesh=mesh, in_specs=spec, out_specs=spec))(stream)
    np.testing.assert_array_equal(mixed, np.hstack([own_memory(x) for x in np.hsplit(stream, 4)]))


if __name__ == "__main__":
    main()
