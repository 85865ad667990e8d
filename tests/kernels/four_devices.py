"""Kernels on the parts of a split leaf. test_devices.py runs these in a process of their own."""

import contextlib
import re

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cbopt
from tests.contract import stepper, through_update
from tests.kernels.test_kernels import CODED, HALF, assert_rounding_apart, calls_in, leaves, values

# Runs in pairs and in tiles, two axes that are split, and copies.
SPECS = {
    (128, 512): P("x", "y"),
    (256, 384): P(None, "y"),
    (4, 64, 128): P("y", "x"),
    (130, 256): P(),
}
FORMATS = {
    "int8": (cbopt.adamw(0.1, **CODED), jnp.float32),
    "bfloat16": (cbopt.adamw(0.1, **HALF), jnp.bfloat16),
}
each_format = pytest.mark.parametrize(("tx", "dtype"), FORMATS.values(), ids=FORMATS)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind))


def inputs(tx, dtype, specs, mesh=None):
    places = [NamedSharding(mesh, spec) for spec in specs.values()] if mesh else None
    params, grads = (jax.device_put(leaves(specs, dtype, seed), places) for seed in range(2))
    return params, tx.init(params), grads


def twice(step, params, state, grads):
    return jax.device_get(step(*step(params, state, grads), grads))


@each_format
@pytest.mark.parametrize(
    ("kind", "is_set", "way"),
    [
        (AxisType.Auto, False, through_update),
        (AxisType.Auto, True, cbopt.step),
        (AxisType.Explicit, True, through_update),
    ],
)
def test_parts_stay_where_they_are_and_get_one_devices_bits(tx, dtype, kind, is_set, way):
    expected, mesh = twice(stepper(tx, {}, way), *inputs(tx, dtype, SPECS)), make_mesh(kind)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        step, split = stepper(tx, {}, way), inputs(tx, dtype, SPECS, mesh)
        donating = stepper(tx, {}, way, donate_argnums=(0, 1))
        compiled = donating.lower(*step(*split), split[2]).compile()
        chex.assert_trees_all_equal(twice(step, *split), expected)
    assert calls_in(compiled) == len(SPECS)
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    if way is cbopt.step:
        assert compiled.memory_analysis().temp_size_in_bytes < 10_000


@each_format
def test_splits_that_cut_blocks_or_differ_between_operands(tx, dtype):
    specs, mesh = (
        {(512, 64): P(None, "x"), (192, 192): P("y", "x"), (640, 70): P(None, "y")},
        make_mesh(),
    )
    step, (params, state, grads) = stepper(tx, {}), inputs(tx, dtype, specs, mesh)
    grads = jax.device_put(grads, NamedSharding(mesh, P("x")))
    assert calls_in(step.lower(params, state, grads).compile()) == len(specs)
    expected = twice(step, *inputs(tx, dtype, specs))
    chex.assert_trees_all_equal(twice(step, params, state, grads), expected)


def test_int8_state_begins_split_and_with_no_exchange():
    tx = cbopt.adagrad(0.1, initial_accumulator_value=0.5, **CODED)
    params, state, _ = inputs(tx, jnp.float32, {(128, 512): P("x", "y")}, make_mesh())
    assert [x.sharding.spec for x in jax.tree.leaves(state) if x.ndim] == [P("x", "y")] * 2
    program = jax.make_jaxpr(tx.init)(params).eqns
    assert all(x.invars[0].aval.size <= 64 for x in program if "reduce" in x.primitive.name)
    assert (values([], state)[0] == 0.5).all()


def test_in_a_scan_a_chain_and_a_conditional():
    specs = {(128, 512): P("x", "y")}
    tx = optax.apply_if_finite(optax.chain(optax.clip(0.5), FORMATS["int8"][0]), 1)

    @jax.jit
    def train(params, state, grads):
        def body(carry, _):
            return through_update(tx, *carry, grads), None

        return jax.lax.scan(body, (params, state), length=2)[0]

    split = inputs(tx, jnp.float32, specs, make_mesh())
    assert calls_in(train.lower(*split).compile()) == 1
    expected = train(*inputs(tx, jnp.float32, specs))
    chex.assert_trees_all_equal(*jax.device_get((train(*split), expected)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_export_a_vmap_and_a_derivative_use_the_rule(kind):
    mesh, (x,) = make_mesh(kind), leaves([(128, 512)])

    def new(x, rate=0.1):
        tx = cbopt.lion(rate, weight_decay=0.1, **HALF)
        return cbopt.step(tx, x, tx.init(x), x)[0]

    expected, slope = 0.99 * x - 0.1 * jnp.sign(x), -0.1 * x - jnp.sign(x)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, P("x", "y"))
        exported = jax.export.export(jax.jit(new))(x)
        assert "cbopt_" not in exported.mlir_module().replace("cbopt_either", "")
        found = [exported.call(x), jax.jit(jax.vmap(new))(x[None])[0]]
        found.append(jax.jit(jax.jacfwd(new, 1))(x, 0.1))
    assert_rounding_apart(jax.device_get(found), [expected, expected, slope])
