"""The C++ kernels against the jax.numpy rules, on awkward input."""

import concurrent.futures
import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt._core import blocks
from cbopt._core.leaves import Adjustment, Leaf
from cbopt._core.rounding import Dither
from cbopt.kernels import route
from cbopt.kernels.route import FUSED_BY_XLA
from cbopt.optimizers import formats, states
from tests.contract import ROUTES, check_export, random_like, stepper, through_update, train
from tests.marks import chosen, chosen_values, few

pytestmark = pytest.mark.skipif(not cbopt.cpu_kernels(), reason="the CPU kernels are not in use")

KERNELS = {
    "momentum": cbopt.sgd(0.1, 0.9, dampening=0.3),
    "nesterov": cbopt.sgd(0.1, 0.9, True, weight_decay=0.1),
    "adagrad": cbopt.adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.1, weight_decay=0.1),
    "adam": cbopt.adam(0.1, eps=0.01, weight_decay=0.1),
    "amsgrad": cbopt.adamw(0.1, 0.5, 0.5, weight_decay=0.1, amsgrad=True, cautious=True),
    "adan": cbopt.adan(0.1, weight_decay=0.1),
    "rmsprop": cbopt.rmsprop(0.01, weight_decay=0.1),
    "centered": cbopt.rmsprop(0.01, 0.5, momentum=0.9, centered=True),
    "lion": cbopt.lion(0.1, weight_decay=0.1),
    "lamb": cbopt.lamb(0.1, weight_decay=0.1),
    "adafactor": cbopt.adafactor(0.1, clip_threshold=0.5, weight_decay=0.1),
}
HALF = {"state_dtype": jnp.bfloat16, "rounding": "stochastic"}
CODED = {"state_dtype": jnp.int8}
NARROW = {
    "adamw, bfloat16": cbopt.adamw(0.1, **HALF),
    "adamw, int8": cbopt.adamw(0.1, **CODED),
    # With decimal decays, many sums of bfloat16 numbers are exact ties, which fusing decides.
    "amsgrad, nearest": cbopt.adam(
        0.1, 0.8**0.5, 0.998**0.5, amsgrad=True, state_dtype="bfloat16", rounding="nearest"
    ),
    "adan, int8": cbopt.adan(0.1, **CODED),
    "lamb, int8": cbopt.lamb(0.1, **CODED),
    "rmsprop, int8": cbopt.rmsprop(0.01, momentum=0.9, **CODED),
    "centered, bfloat16": cbopt.rmsprop(0.01, 0.5, centered=True, **HALF),
    "adafactor": cbopt.adafactor(0.1, rounding="stochastic"),
}
CLIP, KEY = optax.clip_by_global_norm(1.0), jax.random.key(0)
ADJUSTED = {
    "clip": cbopt.adam(0.1, eps=0.01, clip=CLIP),
    "chain": cbopt.chain(cbopt.clip_by_tensor_norm(1.0), CLIP, cbopt.lamb(0.1, eps=0.01)),
    "l2_init, clip": cbopt.l2_init(cbopt.adafactor(0.1, clip=CLIP), strength=5.0),
    "plastic": cbopt.chain(CLIP, cbopt.plastic(cbopt.adamw(0.1, eps=0.01), key=KEY)),
}
each_kernel = pytest.mark.parametrize("tx", KERNELS.values(), ids=KERNELS)
# For what all kernels share. Adafactor's has loops of its own.
few_kernels = pytest.mark.parametrize("tx", chosen_values(KERNELS, "adam", "adafactor"))
# Sizes on both sides of a vector, of a band of rows and of a task.
SHAPES = [(), (0,), (65_537,), (2, 131, 257)]
MORE_SHAPES = [(1,), (3, 0), (31,), (33, 1), (1, 40_001), (32_768,), (700, 9, 3, 3), (257, 129)]
each_route = pytest.mark.parametrize("way", ROUTES.values(), ids=ROUTES)
# Where the two routes differ only in what other tests try on both.
each_route_in_sweeps = pytest.mark.parametrize(
    "way",
    [cbopt.step, pytest.param(through_update, marks=pytest.mark.sweep)],
    ids=["step", "update"],
)


@pytest.fixture(autouse=True)
def kernels_for_all_sizes(monkeypatch):
    monkeypatch.setattr(route, "MIN_KERNEL_SIZE", 0)
    monkeypatch.setattr(route, "FUSED_BY_XLA", ())
    monkeypatch.setattr(blocks, "LEAST_ENTRIES", 0)


def leaves(shapes, dtype=np.float32, seed=7):
    return random_like([np.zeros(shape, dtype) for shape in shapes], seed)


def weights(shapes, dtype, way):
    """A bfloat16 update over half its weight's size is rounded again, so those keep off zero."""
    is_rounded_twice = way is through_update and dtype == jnp.bfloat16
    return [x + 2 * jnp.sign(x) if is_rounded_twice else x for x in leaves(shapes, dtype)]


def calls_in(compiled):
    return compiled.as_text().count('custom_call_target="cbopt_step"')


def kernel_calls(fn, *args):
    return calls_in(jax.jit(fn).lower(*args).compile())


def assert_rounding_apart(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        rtol, atol = {"float64": (1e-12, 1e-12), "bfloat16": (2**-7, 1e-5)}.get(
            a.dtype.name, (1e-5, 1e-5)
        )
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol, atol)


def assert_matches_rule(tx, way, params, gradients, monkeypatch, branches=1):
    state = jax.jit(tx.init)(params)
    kernel = stepper(tx, {}, way).lower(params, state, gradients[0]).compile()
    assert calls_in(kernel) == branches * sum(x.size > 0 for x in params)
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    rule = stepper(tx, {}, way)
    for grads in gradients:
        expected = rule(params, state, grads)
        params, state = kernel(params, state, grads)
        assert_rounding_apart((params, state), expected)


@each_kernel
@each_route_in_sweeps
@pytest.mark.parametrize(
    ("shapes", "param", "grad"),
    [
        (SHAPES, "float32", "float32"),
        pytest.param(SHAPES, "bfloat16", "bfloat16", marks=pytest.mark.slow),
        pytest.param(MORE_SHAPES, "float32", "float32", marks=pytest.mark.slow),
        pytest.param(MORE_SHAPES, "bfloat16", "bfloat16", marks=pytest.mark.sweep),
        *(
            pytest.param(shapes, *dtypes, marks=pytest.mark.sweep)
            for shapes in (SHAPES, MORE_SHAPES)
            for dtypes in [("float64", "float64"), ("bfloat16", "float32"), ("float32", "bfloat16")]
        ),
    ],
)
def test_matches_the_rule(tx, way, shapes, param, grad, monkeypatch):
    with jax.enable_x64(param == "float64"):
        gradients = [leaves(shapes, jnp.dtype(grad), seed) for seed in range(3)]
        params = weights(shapes, jnp.dtype(param), way)
        assert_matches_rule(tx, way, params, gradients, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "param", "grad"),
    [
        *(pytest.param(tx, "float32", "float32", id=name) for name, tx in KERNELS.items()),
        (KERNELS["lamb"], "float64", "float64"),
        (KERNELS["lion"], "float32", "bfloat16"),
        (cbopt.adamw(0.1, rounding="nearest"), "bfloat16", "bfloat16"),
        (cbopt.adamw(0.1, rounding="nearest"), "bfloat16", "float32"),
        (NARROW["adamw, int8"], "float32", "float32"),
    ],
)
def test_updates_match_the_rule_however_large_the_weights(tx, param, grad, monkeypatch):
    """A difference of two weights would lose the update's last digits."""
    with jax.enable_x64(param == "float64"):
        shapes = [(2, 130, 128)]
        params, grads = leaves(shapes, jnp.dtype(param)), leaves(shapes, jnp.dtype(grad), 1)
        params = [params[0].at[0, 0].mul(1e4)]
        inputs = grads, jax.jit(tx.init)(params), params
        kernel = jax.jit(lambda *args: tx.update(*args)[0]).lower(*inputs).compile()
        assert 'target="cbopt_step"' in kernel.as_text()
        monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
        assert_rounding_apart(kernel(*inputs), jax.jit(lambda *args: tx.update(*args)[0])(*inputs))


@few_kernels
@each_route_in_sweeps
@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_non_finite_values_spread_as_in_the_rule(tx, way, dtype, monkeypatch):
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
    actual = list(itertools.starmap(stepper(tx, {}, way), inputs))
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert_rounding_apart(actual, list(itertools.starmap(stepper(tx, {}, way), inputs)))


def values(params, state):
    """All that a step has stored, in float32."""
    slots = [(name, x) for name, field in states.split(state).items() for x in field.values()]
    return [np.asarray(x, "f4") for x in (*params, *itertools.starmap(formats.read, slots))]


@pytest.mark.parametrize(
    "tx",
    chosen_values(NARROW, "adamw, bfloat16", "adamw, int8", "adafactor"),
)
@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        (cbopt.step, jnp.bfloat16),
        pytest.param(cbopt.step, jnp.float32, marks=pytest.mark.sweep),
        pytest.param(through_update, jnp.bfloat16, marks=pytest.mark.sweep),
        pytest.param(through_update, jnp.float32, marks=pytest.mark.sweep),
    ],
)
def test_narrow_formats_round_as_in_the_rule(tx, way, dtype, monkeypatch):
    """XLA fuses products and sums, so a few entries fall on the other side of their noise."""
    shapes = [(64,), (3, 5, 64), (3, 4, 64), (65_600,)]
    params = weights(shapes, dtype, way)
    gradients = [leaves(shapes, dtype, seed) for seed in range(3)]
    spread = np.geomspace(1e-7, 1, 64)  # beyond the range of a block
    for grads, bad in zip(gradients, (0, 1e25, np.nan), strict=True):
        grads[1:3] = [(x * spread).at[0, 0, 5].set(bad).astype(dtype) for x in grads[1:3]]
    state = jax.jit(tx.init)(params)
    kernel = stepper(tx, {}, way).lower(params, state, params).compile()
    assert calls_in(kernel) == len(shapes)
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    rule = stepper(tx, {}, way)
    for grads in gradients:
        expected = values(*rule(params, state, grads))
        params, state = kernel(params, state, grads)
        for a, b in zip(values(params, state), expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1 / 8, atol=1e-5)
            differ = ~np.isclose(a, b, 1e-5, 1e-6 * (dtype == jnp.float32), equal_nan=True)
            assert differ.sum() <= 1 + differ.size // 500


@pytest.mark.slow
@pytest.mark.parametrize("options", [HALF, CODED])
@pytest.mark.parametrize("dtype", few([jnp.bfloat16, jnp.float32]))
@each_route_in_sweeps
def test_pairs_and_tiles_give_the_same_bits(options, dtype, way):
    """The same gradient in another format than the weights' takes a leaf off the route in pairs."""
    tx = cbopt.adamw(0.1, cautious=True, clip=CLIP, **options)

    def trained(grad_dtype):
        start, *gradients = weights([(33_088,)] * 3, jnp.bfloat16, way)
        step, carry = stepper(tx, {}, way), (start.astype(dtype), tx.init(start.astype(dtype)))
        for grad in gradients:
            carry = step(*carry, grad.astype(grad_dtype))
        return values([carry[0]], carry[1])

    np.testing.assert_array_equal(trained(jnp.bfloat16), trained(jnp.float32))


@pytest.mark.slow
@pytest.mark.parametrize("columns", [96, 128, 704], ids=["tiles", "pairs", "long runs"])
def test_a_part_of_a_leaf_rounds_as_it_does_in_the_whole(columns):
    def stepped(param, grad, places=None):
        leaf = Leaf(param, grad, {"mu": grad, "nu": grad**2}, dither=Dither(3, 5), places=places)
        numbers = [0.9, 0.1, 0.999, 0.001, 0.01, 1.0, 0.0, 1e-8, 0.0]
        return route._call_step("adam", list(map(jnp.float32, numbers)), leaf)

    whole = leaves([(3, 2 * columns)] * 2, jnp.bfloat16)
    right = functools.partial(jax.tree.map, lambda x: x[:, columns:])
    places = jnp.array([1, 3, 5], jnp.uint32) * columns
    chex.assert_trees_all_equal(stepped(*right(whole), places), right(stepped(*whole)))
    assert (stepped(*right(whole)).result != right(stepped(*whole)).result).any()


@pytest.mark.parametrize("tx", chosen_values(ADJUSTED, "l2_init, clip", rest=pytest.mark.slow))
@each_route_in_sweeps
def test_clips_and_pulls_inside_a_kernel_match_the_rule(tx, way, monkeypatch):
    gradients = [leaves(SHAPES, seed=seed) for seed in range(3)]
    # `plastic` steps in place when it is quiet, and takes updates when it is not.
    branches = 2 if tx is ADJUSTED["plastic"] and way is cbopt.step else 1
    assert_matches_rule(tx, way, leaves(SHAPES), gradients, monkeypatch, branches)


@pytest.mark.slow
def test_rewind_damps_alike_inside_a_kernel(monkeypatch):
    tx, (start, noise) = cbopt.rewind(cbopt.adam(1e-3)), leaves([(700,), (140, 700)])
    gradients = noise.at[110:].add(1.0)  # The data change, and going back now helps.

    def run(route):
        def body(carry, grad):
            return route(tx, *carry, grad), None

        return jax.lax.scan(body, (start + 1, tx.init(start)), gradients)[0]

    actual = run(cbopt.step)
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert_rounding_apart(actual, run(through_update))
    assert cbopt.diagnostics.summary(state=actual[1])["plastic/alarm_steps"] > 10


@pytest.mark.slow
@pytest.mark.parametrize("name", few(["adamw, int8", "lamb, int8", "adafactor"]))
@each_route_in_sweeps
def test_each_vector_width_gives_the_same_bits(name, way, monkeypatch):
    tx, params = cbopt.chain(CLIP, NARROW[name]), leaves([(192, 333), (4, 64)], jnp.bfloat16)
    results = []
    for bits in (128, 256, 512):
        monkeypatch.setattr(route, "VECTOR_BITS", bits)
        for cached in (route._run, route._measure):
            cached.clear_cache()
        results.append(train(stepper(tx, {}, way), params, tx.init(params)))
    chex.assert_trees_all_equal(*results)


@few_kernels
def test_inputs_that_were_not_donated_stay_intact(tx):
    params = leaves([(40_000,)])
    inputs = params, tx.init(params), random_like(params)
    before = jax.tree.map(np.array, inputs)
    jax.block_until_ready((cbopt.step(tx, *inputs), stepper(tx, {})(*inputs)))
    chex.assert_trees_all_equal(inputs, before)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "lion" else pytest.mark.sweep)
        for name in KERNELS | NARROW
    ],
)
@pytest.mark.parametrize("donate", [None, (), (0, 1, 2)], ids=["eager", "jitted", "donated"])
@pytest.mark.parametrize("is_clipped", [False, True], ids=["alone", "clipped"])
def test_update_leaves_what_the_caller_holds(name, donate, is_clipped):
    """A jitted caller may hold on to what was donated to it, and read it after the update."""
    tx, dtype = (KERNELS | NARROW)[name], jnp.bfloat16 if name in NARROW else jnp.float32
    tx = optax.chain(CLIP, tx) if is_clipped else tx  # Then the kernel writes over its gradient.
    params, grads = (leaves([(40_064,), (4, 64)], dtype, seed) for seed in range(2))
    inputs = grads, jax.jit(tx.update)(grads, jax.jit(tx.init)(params), params)[1], params
    before = jax.tree.map(np.array, inputs)

    def hold(*inputs):
        return inputs, tx.update(*inputs)

    held, _ = jax.block_until_ready(
        (hold if donate is None else jax.jit(hold, donate_argnums=donate))(*inputs)
    )
    chex.assert_trees_all_equal(held, before)
    if not donate:
        chex.assert_trees_all_equal(inputs, before)


def test_update_without_parameters(monkeypatch):
    tx, grads = cbopt.lion(0.1), leaves([(300,)])
    grads = [grads[0].at[0].set(jnp.inf)]
    assert kernel_calls(tx.update, grads, tx.init(grads)) == 1
    actual = tx.update(grads, tx.init(grads))
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert_rounding_apart(actual, tx.update(grads, tx.init(grads)))


WRAPPERS = {
    "alone": lambda tx: tx,
    "chain": lambda tx: optax.chain(CLIP, tx),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "both": lambda tx: optax.MultiSteps(optax.chain(CLIP, tx), 2),
}


@pytest.mark.parametrize("name", few(["chain", "MultiSteps", "both"], 1, pytest.mark.slow))
def test_inside_optaxs_wrappers(name, monkeypatch):
    tx, shapes = WRAPPERS[name](KERNELS["adan"]), [(70,), (5, 40)]
    gradients = [leaves(shapes, seed=seed) for seed in range(4)]
    assert_matches_rule(tx, through_update, leaves(shapes), gradients, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("name", KERNELS | NARROW)
@pytest.mark.parametrize("param", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("grad", [jnp.float32, jnp.bfloat16])
def test_writing_over_the_gradient_gives_the_same_bits(name, param, grad):
    tx, shapes = (KERNELS | NARROW)[name], [(3, 64), (130, 256)]
    params, grads = leaves(shapes, param), leaves(shapes, grad, 1)
    state = jax.jit(tx.init)(params)
    negated = functools.partial(jax.tree.map, jnp.negative)
    overwritten = jax.jit(lambda grads, *rest: tx.update(negated(grads), *rest))
    chex.assert_trees_all_equal(
        overwritten(negated(grads), state, params), jax.jit(tx.update)(grads, state, params)
    )


def test_a_nan_does_not_reach_the_leaves_that_wait_for_it():
    tx, params = (
        optax.MultiSteps(optax.chain(optax.scale(1), cbopt.lion(0.5)), 1),
        [jnp.ones(9)] * 2,
    )
    new, _ = stepper(tx, {})(params, tx.init(params), [jnp.full(9, jnp.nan), jnp.ones(9)])
    np.testing.assert_array_equal(new, [[np.nan] * 9, [0.5] * 9])


@few_kernels
@each_route_in_sweeps
@pytest.mark.parametrize("donate", [(), (0,)])
def test_one_array_as_parameter_gradient_and_state(tx, way, donate, monkeypatch):
    def step(route, x):
        state = jax.tree.map(lambda slot: x if slot.ndim else slot, tx.init(x))
        return route(tx, x, state, x)

    x = np.random.default_rng(0).uniform(1, 2, 40_000).astype(np.float32)
    actual = jax.jit(functools.partial(step, way), donate_argnums=donate)(jnp.array(x))
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert_rounding_apart(actual, jax.jit(functools.partial(step, through_update))(x))


@pytest.mark.parametrize(
    "name", chosen(NARROW | ADJUSTED | KERNELS, "adam", "adamw, int8", rest=pytest.mark.slow)
)
def test_donation_needs_no_temporary_like_the_parameters(name, monkeypatch):
    monkeypatch.setattr(route, "FUSED_BY_XLA", FUSED_BY_XLA)  # `plastic` may take AdamW's updates.
    tx = (NARROW | ADJUSTED | KERNELS)[name]
    params = [jax.ShapeDtypeStruct((1000, 1000), jnp.float32)] * 2
    step = stepper(tx, {}, donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40_000
    assert "f32[1000,1000]{1,0} copy(" not in compiled.as_text()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("lamb", "adamw, int8") else pytest.mark.sweep)
        for name in KERNELS | NARROW
    ],
)
def test_update_needs_no_temporary_but_the_updates(name):
    tx, dtype = (KERNELS | NARROW)[name], jnp.bfloat16 if name in NARROW else jnp.float32
    assert temporary_leaves(tx, 1, dtype) < 1.02


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("alone", 2), ("chain", 2), ("MultiSteps", 12 + 4)])
def test_leaves_take_turns_with_their_temporaries(name, most):
    """`MultiSteps` itself writes down the mean gradient of each of the 12."""
    assert temporary_leaves(WRAPPERS[name](KERNELS["lamb"]), 12, jnp.float32) < most + 0.1


def temporary_leaves(tx, count, dtype):
    """The temporary memory of a donated step through `update`, in multiples of one parameter."""
    params = [jax.ShapeDtypeStruct((1024, 1024), dtype)] * count
    step = stepper(tx, {}, through_update, donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (2**20 * params[0].dtype.itemsize)


@each_route
def test_a_training_step_copies_no_weights(way):
    def loss(params, x):
        return jnp.sum(functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x))

    def step(params, state, x):
        return way(tx, params, state, jax.grad(loss)(params, x))

    tx, (x, *params) = KERNELS["adam"], leaves([(8, 200), *[(200, 200)] * 3])
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), x).compile()
    assert "f32[200,200]{1,0} copy(" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", few(["chain", "adafactor", "adamw, int8"], 2))
@each_route_in_sweeps
def test_concurrent_calls_give_the_same_bits(name, way):
    tx, params = (NARROW | ADJUSTED | KERNELS)[name], leaves([(320, 500), (100_000,)])
    run = functools.partial(train, stepper(tx, {}, way), params, tx.init(params))
    expected = run()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        chex.assert_trees_all_equal(expected, *pool.map(lambda _: run(), range(12)))


@pytest.mark.parametrize("name", few(["adam", "adafactor"]))
@pytest.mark.parametrize(
    "transform", few(["vmap", "grad", "vmap of grad", "grad of vmap", "jvp"], 2, pytest.mark.slow)
)
@each_route_in_sweeps
def test_transformations_agree_with_the_rule(name, transform, way, monkeypatch):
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
    actual = jax.jit(transformed(way))(rates)
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert_rounding_apart(actual, jax.jit(transformed(through_update))(rates))


def test_a_derivative_that_does_not_pass_through_int8_state():
    params, grads = leaves([(64,), (64,)])

    def update(rate):
        tx = cbopt.lion(rate, **CODED)
        return tx.update(grads, tx.init(params), params)[0]

    np.testing.assert_array_equal(jax.jit(jax.jacfwd(update))(0.1), -np.sign(grads))
    assert jax.jit(jax.grad(lambda rate: update(rate)[0]))(0.1) == -np.sign(grads[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way"),
    few(
        [
            ("adamw, bfloat16", through_update),
            ("adamw, int8", through_update),
            ("adafactor", cbopt.step),
            ("chain", through_update),
            ("l2_init, clip", cbopt.step),
        ]
    ),
)
def test_each_member_of_a_vmap_gets_the_bits_of_its_own_run(name, way):
    tx = (NARROW | ADJUSTED)[name]
    params, grads = (leaves([(2, 3, 128), (2, 3, 130, 64)], seed=seed) for seed in range(2))

    def run(params, grads):
        return way(tx, *way(tx, params, tx.init(params), grads), params)

    mapped = jax.jit(jax.vmap(jax.vmap(run))).lower(params, grads).compile()
    assert calls_in(mapped) == 4
    together, alone = mapped(params, grads), jax.jit(run)
    for index in np.ndindex(2, 3):
        own, *inputs = jax.tree.map(lambda x, index=index: x[index], (together, params, grads))
        chex.assert_trees_all_equal(own, alone(*inputs))


def test_what_the_members_of_a_vmap_share_stays_shared():
    (grads,) = leaves([(64,)])
    state, rates = cbopt.lion(1).init(grads), jnp.array([1.0, 2.0])
    update = jax.vmap(lambda rate: cbopt.lion(rate).update(grads, state), out_axes=(0, None))
    updates, state = jax.jit(update)(rates)
    assert_rounding_apart((updates, state.mu), (-jnp.outer(rates, jnp.sign(grads)), 0.01 * grads))


@each_route
def test_an_export_for_cpus_needs_no_kernel(way):
    tx, params = KERNELS["lion"], leaves([(5, 7)])
    step = jax.jit(lambda params: way(tx, params, tx.init(params), params)[0])
    assert kernel_calls(step, params) == 1
    exported = jax.export.export(step)(params)
    assert "@cbopt_" not in exported.mlir_module()
    assert_rounding_apart(exported.call(params), [0.99 * params[0] - 0.1 * jnp.sign(params[0])])


def test_with_jit_disabled():
    tx, params = cbopt.lion(0.5), jnp.ones(3)
    with jax.disable_jit():
        np.testing.assert_array_equal(tx.update(params, tx.init(params))[0], [-0.5] * 3)


@pytest.mark.slow
@few_kernels
def test_other_platforms_use_the_rule(tx):
    check_export(tx, leaves([(5, 7)]))


@pytest.mark.slow
def test_only_large_leaves_in_known_formats_take_the_kernel(monkeypatch):
    monkeypatch.setattr(route, "MIN_KERNEL_SIZE", 100)

    def calls(tx, params):
        return kernel_calls(functools.partial(cbopt.step, tx), params, tx.init(params), params)

    params = leaves([(99,), (100,)])
    assert calls(cbopt.adam(0.1), params) == 1
    assert calls(cbopt.adam(0.1, clip=cbopt.clip_by_tensor_norm(1.0)), params) == 1
    assert calls(cbopt.by_path({"*": cbopt.adam(0.1), "1": cbopt.lion(0.1)}), params) == 1
    assert calls(cbopt.adam(0.1, state_dtype=jnp.bfloat16), params) == 1
    assert calls(cbopt.adam(0.1, state_dtype=jnp.float16), params) == 0
    assert calls(cbopt.adafactor(state_dtype=jnp.bfloat16), params) == 0
    assert calls(cbopt.adam(0.1, **CODED), leaves([(127,), (128,)])) == 1
    assert calls(cbopt.adam(0.1), leaves([(100,)], np.float16)) == 0
    assert calls(cbopt.sgd(0.1, 0.9), params) == 0
    assert calls(cbopt.sgd(0.1, 0.9), leaves([(99,), (100,), (25_401,)])) == 2


def test_update_leaves_to_xla_what_it_does_in_place(monkeypatch):
    monkeypatch.undo()

    def calls(tx):
        params = jax.ShapeDtypeStruct((1 << 15,), jnp.float32)
        return kernel_calls(tx.update, params, jax.eval_shape(tx.init, params), params)

    assert calls(cbopt.adamw(0.1)) == 0
    assert calls(cbopt.adamw(0.1, **HALF)) == calls(cbopt.lion(0.1)) == 1


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@each_route
def test_a_mesh_of_one_device(kind, way):
    tx, (x,) = KERNELS["lion"], leaves([(4, 6)])
    expected = 0.99 * x - 0.1 * jnp.sign(x)
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (kind,))):
        x = jax.device_put(x, jax.P("x"))
        step = lambda x: way(tx, x, tx.init(x), x)[0]  # noqa: E731
        mapped = jax.shard_map(step, in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert_rounding_apart([jax.jit(step)(x), jax.jit(mapped)(x)], [expected] * 2)


def test_a_rate_that_varies_over_devices_while_the_state_does_not():
    (x,) = leaves([(4, 6)])

    def update(rate):
        tx = cbopt.lion(rate[0])
        return jax.vmap(lambda x: tx.update(x, tx.init(x), x)[0])(x)

    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))):
        mapped = jax.shard_map(update, in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert_rounding_apart(jax.jit(mapped)(jnp.array([0.5])), -0.5 * jnp.sign(x))


def codes(size, scales):
    return blocks.Blocks(np.zeros(size, np.int8), np.zeros(scales, np.int16))


@pytest.mark.parametrize(
    ("kernel", "coefficients", "changes", "complaint"),
    [
        ("newton", 6, {}, "newton: there is none of that name"),
        ("lion", 5, {}, "number of coefficients"),
        ("lion", 6, {"grad": np.ones(63, "f4")}, "gradient size"),
        ("lion", 6, {"grad": np.ones(64, "f2")}, "unsupported dtypes"),
        ("lion", 6, {"adjustment": Adjustment(anchor=np.ones(63, "f4"))}, "anchor size"),
        ("lion", 6, {"adjustment": Adjustment(np.ones(2, "f4"))}, "batch axes"),
        ("lion", 6, {"dither": Dither(np.ones(0, "i4"), 1)}, "wrong sizes"),
        ("lion", 6, {"places": np.zeros(0, "u4")}, "places do not fit the parameter"),
        ("lion", 6, {"places": np.zeros(3, "u4")}, "places do not fit the parameter"),
        ("lion", 6, {"places": np.zeros(2, "u4"), "slots": {"mu": codes(64, 1)}}, "fit the blocks"),
        ("lion", 6, {"slots": {}}, "number of slots"),
        ("lion", 6, {"slots": dict.fromkeys("abcde", np.ones(64, "f4"))}, "number of slots"),
        ("lion", 6, {"slots": {"mu": np.ones(63, "f4")}}, "slot has the wrong size"),
        ("lion", 6, {"slots": {"mu": np.ones(64, np.int8)}}, "slot has the wrong size or dtype"),
        ("lion", 6, {"slots": {"mu": codes(64, 2)}}, "scales do not fit"),
        ("lion", 6, {"slots": {"mu": codes(64, 1)}}, "need stochastic rounding"),
        ("adafactor", 8, {"slots": {"nu": codes(64, 1)}}, "slot has the wrong size or dtype"),
    ],
)
@pytest.mark.parametrize("additive", few([False, True]))
def test_a_call_that_does_not_fit_is_refused(kernel, coefficients, changes, complaint, additive):
    leaf = Leaf(jnp.ones(64), jnp.ones(64), {"mu": jnp.ones(64)})._replace(**changes)
    numbers, result = [jnp.ones(())] * coefficients, jax.typeof(leaf.param) if additive else "param"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=complaint):
        jax.block_until_ready(route._call_step(kernel, numbers, leaf, result, additive))
