"""Checks that need two CPU devices, which JAX fixes at start-up. test_sharding.py runs them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import cbopt
from tests.contract import assert_close, random_like, stepper, train
from tests.optimizers.cases import ALL, each_optimizer, each_route, layer
from tests.plasticity.networks import KEY, eager, mlp

SPECS = {"kernel": jax.P(None, "x"), "bias": jax.P("x")}
each_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def mesh(kind=AxisType.Auto):
    return jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,)))


@pytest.mark.skipif(not cbopt.cpu_kernels(), reason="the CPU kernels are not in use")
@pytest.mark.parametrize("place", ["one device", "pmap", "shard_map"])
@each_route
def test_kernels_where_each_device_has_its_own(place, route):
    tx, x = cbopt.lion(0.5), random_like(np.zeros((2, 1 << 15), np.float32))

    def first(x):
        return route(tx, x, tx.init(x), x)[0]

    devices = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    step = {
        "one device": jax.jit(first),
        "pmap": jax.pmap(first),
        "shard_map": jax.jit(
            jax.shard_map(first, mesh=devices, in_specs=jax.P("x"), out_specs=jax.P("x"))
        ),
    }[place]
    assert "@cbopt_step" in step.lower(x).as_text()
    assert_close(np.asarray(step(x)), x - 0.5 * np.sign(x))


@pytest.mark.parametrize(
    ("kind", "calls_kernels"), [(AxisType.Auto, False), (AxisType.Explicit, cbopt.cpu_kernels())]
)
@each_route
def test_large_leaves_are_never_gathered_for_a_kernel(kind, calls_kernels, route):
    tx = cbopt.lion(0.5, clip=cbopt.clip_by_tensor_norm(1.0))
    params = random_like([np.zeros((2, 1 << 14), np.float32)] * 3)
    expected = [x - 0.5 * np.sign(x) for x in params]
    with mesh(kind):
        params = jax.device_put(params, [jax.P(), jax.P("x"), jax.P()])
        inputs = params, tx.init(params), params
        step = stepper(tx, {}, route).lower(*inputs).compile()
        new, _ = step(*inputs)
    assert "all-gather" not in step.as_text()
    assert ('"cbopt_step"' in step.as_text()) == calls_kernels
    assert [x.is_fully_replicated for x in new] == [True, False, True]
    assert_close(jax.device_get(new), expected)


@each_optimizer
@each_mesh
def test_state_is_sharded_like_its_parameter(make, kind):
    tx, params = make(0.01), layer()
    expected, _ = stepper(tx, {})(params, tx.init(params), params)
    with mesh(kind):
        params = jax.device_put(params, SPECS)
        state = tx.init(params)
        new, new_state = stepper(tx, {})(params, state, params)
    assert_close(new, expected)
    for path, x in jax.tree.leaves_with_path((state, new, new_state)):
        # Every device has all of `lifelong`'s few directions.
        if x.shape[-1:] == (6,) and "learnt" not in str(path):
            assert x.sharding.shard_shape(x.shape)[-1] == 3


@each_mesh
def test_lifelong_with_inputs_and_copies_on_several_devices(kind):
    params = random_like({"kernel": np.zeros((8, 12), "f"), "stack": np.zeros((2, 10, 6), "f")})
    matrices = {"kernel": cbopt.Matrix(0, 1), "stack": cbopt.Matrix(2, 1, stack=0)}
    tx, specs = cbopt.lifelong(matrices=matrices), dict.fromkeys(params, jax.P("x"))
    expected, _ = train(stepper(tx, {}), params, tx.init(params))
    with mesh(kind):
        params = jax.device_put(params, specs)
        new, state = train(stepper(tx, {}), params, tx.init(params))
    assert_close(jax.device_get(new), expected)
    assert not any(x.is_fully_replicated for x in jax.tree.leaves((new, state.trail)))


@each_optimizer
def test_gradients_summed_over_devices(make):
    tx, params = make(0.01), layer()
    per_device = random_like(jax.tree.map(lambda x: jnp.stack([x, x]), params))
    total = jax.tree.map(lambda x: x.sum(0), per_device)
    expected, _ = stepper(tx, {})(params, tx.init(params), total)

    def on_device(params, grads):
        grads = jax.lax.psum(jax.tree.map(lambda x: x[0], grads), "x")
        return cbopt.step(tx, params, tx.init(params), grads)[0]

    with mesh():
        mapped = jax.shard_map(on_device, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
        assert_close(jax.jit(mapped)(params, per_device), expected)


MEASURING = {name: ALL[name] for name in ("lamb", "adafactor", "muon", "lbfgs", "lifelong")}
MEASURING["adamw, clipped"] = lambda rate: cbopt.adamw(rate, clip=optax.clip_by_global_norm(1.0))
MEASURING["lamb in a method"] = lambda rate: cbopt.l2_init(cbopt.lamb(rate), strength=0.1)


def two_steps(tx, params, state):
    first = cbopt.step(tx, params, state, params)
    return jax.lax.scan(lambda run, _: (cbopt.step(tx, *run, params), None), first, length=1)[0][0]


@pytest.mark.parametrize("name", sorted(ALL.keys() - MEASURING.keys()))
def test_entrywise_rules_take_blocks_inside_shard_map(name):
    tx, params = ALL[name](0.01), layer()
    run = lambda params: two_steps(tx, params, tx.init(params))  # noqa: E731
    with mesh():
        actual = jax.jit(jax.shard_map(run, in_specs=(SPECS,), out_specs=SPECS))(params)
    assert_close(jax.device_get(actual), jax.jit(run)(params))


@pytest.mark.parametrize("make", MEASURING.values(), ids=MEASURING)
def test_rules_with_norms_refuse_blocks_and_take_a_model_on_each_device(make):
    tx, params = make(0.01), layer()
    run = lambda params: two_steps(tx, params, tx.init(params))  # noqa: E731
    with mesh(), pytest.raises(ValueError, match=r"shard_map has split .* along \['x'\]"):
        jax.eval_shape(jax.shard_map(run, in_specs=(SPECS,), out_specs=SPECS), params)

    models = random_like(jax.tree.map(lambda x: jnp.stack([x, x]), params))
    each, states = jax.vmap(functools.partial(two_steps, tx)), jax.vmap(tx.init)(models)
    with mesh():
        mapped = jax.shard_map(each, in_specs=jax.P("x"), out_specs=jax.P("x"))
        actual = jax.jit(mapped)(models, states)
    assert_close(jax.device_get(actual), jax.jit(each)(models, states))


def test_muon_leaves_equal_matrices_each_its_own_sharding():
    tx, specs = cbopt.muon(0.1), [jax.P("x"), jax.P()]
    first = lambda params: cbopt.step(tx, params, tx.init(params), params)[0]  # noqa: E731
    with mesh():
        new = jax.jit(first)(jax.device_put([jnp.ones((8, 8))] * 2, specs))
    assert [x.is_fully_replicated for x in new] == [False, True]


def test_resets_leave_equal_layers_each_its_own_sharding():
    params, units = mlp((8,) * 7)
    tx = cbopt.plastic(eager(optax.adam(0.1), units, utility="gradient"), key=KEY)
    with mesh():
        params = jax.device_put(params, dict.fromkeys(params, jax.P()) | {"w1": jax.P("x")})
        new, _ = stepper(tx, {})(params, tx.init(params), params)
    assert all(new[name].is_fully_replicated for name in ("w3", "w4", "w5"))


@pytest.mark.parametrize(
    "tx", [cbopt.adafactor(), cbopt.muon(0.01), cbopt.lbfgs(0.01, linesearch=False)]
)
@each_mesh
def test_nnx_with_sharding_annotations(tx, kind):
    with mesh(kind):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
        model = nnx.Linear(4, 6, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, nnx.state(m, nnx.Param)))(model, optimizer)
    assert np.all(np.asarray(model.kernel[...]) < 1)


@each_mesh
@pytest.mark.parametrize(
    ("shape", "spec"),
    [((32, 128), (None, "x")), ((64, 64), (None, "x")), ((128, 33), ("x",)), ((66, 67), ("x",))],
)
def test_int8_state_is_sharded_and_rounds_as_on_one_device(kind, shape, spec):
    tx, x = cbopt.lion(0.01, state_dtype=jnp.int8), random_like(np.zeros(shape, jnp.bfloat16))
    expected = stepper(tx, {})(x, tx.init(x), x)
    with mesh(kind):
        x = jax.device_put(x, jax.P(*spec))
        state = tx.init(x)
        stepped = stepper(tx, {})(x, state, x)
    assert_close(jax.device_get(stepped), expected)
    for each in (state, stepped[1]):
        assert each.codes.mu.sharding.is_equivalent_to(x.sharding, 2)
        if shape in ((32, 128), (128, 33)):  # Each device holds whole blocks.
            assert not each.scales["mu"][""].is_fully_replicated
