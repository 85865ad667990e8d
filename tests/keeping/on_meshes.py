"""On four devices, the memory gives what it gives on one."""

import chex
import jax
import numpy as np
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


expected = jax.device_get(replay(BATCHES))
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    batches = [jax.device_put(batch, shardings) for batch in BATCHES]
    with jax.set_mesh(mesh):
        for make in (lambda f: f, jax.jit):
            mixed, memory = replay(batches, make)
            chex.assert_trees_all_equal(jax.device_get((mixed, memory)), expected)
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
