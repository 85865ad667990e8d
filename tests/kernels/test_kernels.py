"""The C++ kernels against the jax.numpy rules, on awkward input."""

import concurrent.futures
import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbopt
from cbopt.kernels import route
from tests.contract import check_export, random_like, stepper, through_update, train

pytestmark = pytest.mark.skipif(not cbopt.cpu_kernels(), reason="the CPU kernels are not in use")

KERNELS = {
    "momentum": cbopt.sgd(0.1, 0.9, dampening=0.3),
    "nesterov": cbopt.sgd(0.1, 0.9, True, weight_decay=0.1),
    "adagrad": cbopt.adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.1, weight_decay=0.1),
    "adam": cbopt.adam(0.1, eps=0.01, weight_decay=0.1),
    "amsgrad": cbopt.adamw(0.1, 0.5, 0.5, weight_decay=0.1, amsgrad=True, cautious=True),
    "lion": cbopt.lion(0.1, weight_decay=0.1),
    "lamb": cbopt.lamb(0.1, weight_decay=0.1),
    "adafactor": cbopt.adafactor(0.1, clip_threshold=0.5, weight_decay=0.1),
}
each_kernel = pytest.mark.parametrize("tx", KERNELS.values(), ids=KERNELS)
# Sizes on both sides of a vector, of a band of rows and of a task.
SHAPES = [(), (0,), (65_537,), (2, 131, 257)]
MORE_SHAPES = [(1,), (3, 0), (31,), (33, 1), (1, 40_001), (32_768,), (700, 9, 3, 3), (257, 129)]


@pytest.fixture(autouse=True)
def kernels_for_all_sizes(monkeypatch):
    monkeypatch.setattr(route, "MIN_KERNEL_SIZE", 0)


def leaves(shapes, dtype=np.float32, seed=7):
    return random_like([np.zeros(shape, dtype) for shape in shapes], seed)


def kernel_calls(fn, *args):
    return jax.jit(fn).lower(*args).compile().as_text().count('custom_call_target="cbopt_step"')


def assert_rounding_apart(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        rtol, atol = {"float64": (1e-12, 1e-12), "bfloat16": (2**-7, 1e-5)}.get(
            a.dtype.name, (1e-5, 1e-5)
        )
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol, atol)


def assert_matches_rule(tx, params, gradients, monkeypatch):
    state = jax.jit(tx.init)(params)
    kernel = stepper(tx, {}).lower(params, state, gradients[0]).compile()
    assert kernel.as_text().count('target="cbopt_step"') == sum(x.size > 0 for x in params)
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    rule = stepper(tx, {})
    for grads in gradients:
        expected = rule(params, state, grads)
        params, state = kernel(params, state, grads)
        assert_rounding_apart((params, state), expected)


@each_kernel
@pytest.mark.parametrize("shapes", [SHAPES, pytest.param(MORE_SHAPES, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("param", "grad"),
    [
        ("float32", "float32"),
        ("float64", "float64"),
        ("bfloat16", "bfloat16"),
        pytest.param("bfloat16", "float32", marks=pytest.mark.slow),
        pytest.param("float32", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_matches_the_rule(tx, shapes, param, grad, monkeypatch):
    with jax.enable_x64(param == "float64"):
        gradients = [leaves(shapes, jnp.dtype(grad), seed) for seed in range(3)]
        assert_matches_rule(tx, leaves(shapes, jnp.dtype(param)), gradients, monkeypatch)


@each_kernel
@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_non_finite_values_spread_as_in_the_rule(tx, dtype, monkeypatch):
    def spoiled(value, seed):
        arrays = [np.array(x) for x in leaves([(70,), (5, 40)], dtype, seed)]
        for x in arrays:
            x.flat[[3, -1]] = value
        return arrays

    state = tx.init(spoiled(1, 0))
    # The square of 1e25 overflows.
    cases = [(1, bad) for bad in (np.nan, np.inf, -np.inf, 1e25)]
    cases += [(np.nan, 1), (np.inf, 1), (1e25, 1), (0, 0)]
    inputs = [(spoiled(param, 0), state, spoiled(grad, 1)) for param, grad in cases]
    actual = list(itertools.starmap(stepper(tx, {}), inputs))
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert_rounding_apart(actual, list(itertools.starmap(stepper(tx, {}), inputs)))


@each_kernel
def test_inputs_that_were_not_donated_stay_intact(tx):
    params = leaves([(40_000,)])
    inputs = params, tx.init(params), random_like(params)
    before = jax.tree.map(np.array, inputs)
    jax.block_until_ready((cbopt.step(tx, *inputs), stepper(tx, {})(*inputs)))
    chex.assert_trees_all_equal(inputs, before)


@each_kernel
@pytest.mark.parametrize("donate", [(), (0,)])
def test_one_array_as_parameter_gradient_and_state(tx, donate):
    def step(route, x):
        state = jax.tree.map(lambda slot: x if slot.ndim else slot, tx.init(x))
        return route(tx, x, state, x)

    x = np.random.default_rng(0).uniform(1, 2, 40_000).astype(np.float32)
    actual = jax.jit(functools.partial(step, cbopt.step), donate_argnums=donate)(jnp.array(x))
    assert_rounding_apart(actual, jax.jit(functools.partial(step, through_update))(x))


@each_kernel
def test_donation_needs_no_temporary_like_the_parameters(tx):
    params = [jax.ShapeDtypeStruct((1000, 1000), jnp.float32)] * 2
    step = stepper(tx, {}, donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40_000
    assert "f32[1000,1000]{1,0} copy(" not in compiled.as_text()


@pytest.mark.parametrize("name", ["adam", "lamb", "adafactor"])
def test_concurrent_calls_give_the_same_bits(name):
    tx, params = KERNELS[name], leaves([(300, 500), (100_000,)])
    run = functools.partial(train, stepper(tx, {}), params, tx.init(params))
    expected = run()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        chex.assert_trees_all_equal(expected, *pool.map(lambda _: run(), range(12)))


@pytest.mark.parametrize("name", ["adam", pytest.param("adafactor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("transform", ["vmap", "grad", "vmap of grad", "grad of vmap", "jvp"])
def test_transformations_use_the_rule(name, transform):
    params, grads = leaves([(5, 7), (5, 7)])
    make = getattr(cbopt, name)

    def transformed(route):
        def loss(rate):
            def body(carry, _):
                return route(make(rate), *carry, grads * carry[0]), None

            (new, _), _ = jax.lax.scan(body, (params, make(rate).init(params)), length=2)
            return jnp.sum(jnp.square(new))

        return {
            "vmap": jax.vmap(loss),
            "grad": lambda rates: jax.grad(loss)(rates[0]),
            "vmap of grad": jax.vmap(jax.grad(loss)),
            "grad of vmap": jax.grad(lambda rates: jax.vmap(loss)(rates).sum()),
            "jvp": lambda rates: jax.jvp(loss, (rates[0],), (rates[1],)),
        }[transform]

    rates = jnp.array([0.01, 0.1])
    actual, expected = (jax.jit(transformed(r))(rates) for r in (cbopt.step, through_update))
    assert_rounding_apart(actual, expected)


@each_kernel
def test_other_platforms_use_the_rule(tx):
    check_export(tx, leaves([(5, 7)]))


def test_only_large_leaves_with_wide_state_take_the_kernel(monkeypatch):
    monkeypatch.setattr(route, "MIN_KERNEL_SIZE", 100)

    def calls(tx, params):
        return kernel_calls(functools.partial(cbopt.step, tx), params, tx.init(params), params)

    params = leaves([(99,), (100,)])
    assert calls(cbopt.adam(0.1), params) == 1
    assert calls(cbopt.adam(0.1, clip=cbopt.clip_by_tensor_norm(1.0)), params) == 1
    assert calls(cbopt.by_path({"*": cbopt.adam(0.1), "1": cbopt.lion(0.1)}), params) == 1
    assert calls(cbopt.adam(0.1, state_dtype=jnp.bfloat16), params) == 0
    assert calls(cbopt.adam(0.1), leaves([(100,)], np.float16)) == 0
    assert calls(cbopt.sgd(0.1, 0.9), params) == 0
    assert calls(cbopt.sgd(0.1, 0.9), leaves([(99,), (100,), (25_401,)])) == 2


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_of_one_device(kind):
    tx, (x,) = KERNELS["adam"], leaves([(4, 6)])
    expected = through_update(tx, x, tx.init(x), x)[0]
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (kind,))):
        x = jax.device_put(x, jax.P("x"))
        step = lambda x: cbopt.step(tx, x, tx.init(x), x)[0]  # noqa: E731
        mapped = jax.shard_map(step, in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert_rounding_apart([jax.jit(step)(x), jax.jit(mapped)(x)], [expected] * 2)


@pytest.mark.parametrize(
    ("kernel", "coefficients", "grad", "slots", "complaint"),
    [
        ("newton", 6, 8, [8], "none named newton"),
        ("lion", 5, 8, [8], "number of coefficients"),
        ("lion", 6, 7, [8], "gradient size"),
        ("lion", 6, 8, [], "number of slots"),
        ("lion", 6, 8, [7], "slot has the wrong size"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(kernel, coefficients, grad, slots, complaint):
    state = {str(i): jnp.ones(size) for i, size in enumerate(slots)}
    arguments = [jnp.ones(())] * coefficients, jnp.ones(8), jnp.ones(grad), state
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=complaint):
        jax.block_until_ready(route._call(kernel, *arguments))
