"""On four devices, all that keeps gives what it gives on one. `test_meshes.py` runs this."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import cbopt
from tests import contract

KEY = jax.random.key(0)
BATCHES = [{"x": np.arange(32.0).reshape(8, 4) + 100 * i, "y": np.arange(8) + i} for i in range(4)]
SPECS = {"x": jax.P("data", "model"), "y": jax.P("data")}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2)


def sharded(mesh):
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    return [jax.device_put(batch, shardings) for batch in BATCHES]


@functools.cache
def alone(run):
    return jax.device_get(run(BATCHES))


def replay(batches, make=lambda f: f):
    memory = make(lambda batch: cbopt.reservoir(batch, capacity=11, key=KEY))(batches[0])
    step = jax.jit(lambda memory, batch: memory.mix(batch, 8), donate_argnums=0)
    for batch in [*batches, jax.tree.map(lambda x: x[:0], BATCHES[0])]:
        _, memory = step(memory, batch)
    return step(memory, batches[0])


def test_reservoir(mesh):
    expected = alone(replay)
    with jax.set_mesh(mesh):
        for make in (lambda f: f, jax.jit):
            mixed, memory = replay(sharded(mesh), make)
            chex.assert_trees_all_equal(jax.device_get((mixed, memory)), expected)
    if mesh.explicit_axes:
        assert mixed["x"].sharding.spec == SPECS["x"]
        assert memory.examples["x"].sharding.spec == jax.P(None, "model")


def standardized(batches):
    @jax.jit
    def run(scaler, batches):
        stream = jax.tree.map(lambda *x: jnp.stack(x), *batches)
        scaler, scaled = jax.lax.scan(lambda scaler, x: scaler.update(x)[::-1], scaler, stream)
        return scaled, scaler.invert(batches[0])

    return run(cbopt.standardizer(batches[0]), batches)


def test_standardizer(mesh):
    expected = alone(standardized)
    with jax.set_mesh(mesh):
        contract.assert_close(standardized(sharded(mesh)), expected)


def test_under_shard_map_each_device_has_its_own_memory_and_statistics():
    def own(stream):
        def step(both, batch):
            mixed, memory = both[0].mix(batch)
            scaled, scaler = both[1].update(mixed)
            return (memory, scaler), (mixed, scaled)

        start = cbopt.reservoir(stream[0], capacity=3, key=KEY), cbopt.standardizer(stream[0])
        return jax.lax.scan(step, start, stream)[1]

    stream, spec = np.arange(32).reshape(4, 8), jax.P(None, "data")
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    found = jax.jit(jax.shard_map(own, mesh=mesh, in_specs=spec, out_specs=spec))(stream)
    parts = zip(*map(jax.jit(own), np.hsplit(stream, 4)), strict=True)
    contract.assert_close(found, [np.hstack(x) for x in parts])


def compared(batches, place=lambda w: w, **options):
    # A narrow state is stepped in parts, which puts an address into the program's text.
    narrow = cbopt.adam(0.1, state_dtype=jnp.bfloat16)
    return cbopt.compare(
        {"all": cbopt.average(cbopt.consolidate(narrow)), "replay": optax.adam(0.1)},
        init=lambda key: place(jax.random.normal(key, (4, 2**14))),
        loss=lambda w, batch: ((batch["x"][..., None] * w).mean((1, 2)) - batch["y"]).var(),
        stream=batches,
        delay=1,
        held_out={"first": batches[0]},
        replay={"replay": 11},
        extra=lambda batch: {"task": batch["y"].min() // 2},
        seeds=1,
        every=4,
        **options,
    ).summary


def test_compare_trains_an_average_and_resumes(mesh, tmp_path):
    expected = alone(compared)
    place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    with jax.set_mesh(mesh):
        for steps in (3, 4):
            options = {"steps": steps, "checkpoint": tmp_path}
            found = compared(sharded(mesh), lambda w: place(w, jax.P("model")), **options)
    chex.assert_trees_all_close(found, expected, rtol=1e-4)
