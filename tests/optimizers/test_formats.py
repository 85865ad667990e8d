"""Stochastic rounding and int8 state: unbiased, able to learn, and as sturdy as float32."""

import collections
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from cbopt._core import blocks
from cbopt.optimizers import formats, states
from tests import contract
from tests.contract import random_like
from tests.marks import chosen_values, few
from tests.optimizers.cases import each_route, run

FORMATS = {
    "bfloat16": {"state_dtype": jnp.bfloat16},
    "int8": {"state_dtype": jnp.int8},
}
one_format = pytest.mark.parametrize("options", chosen_values(FORMATS, "int8"))
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
SUITED = {
    "sgd": functools.partial(cbopt.sgd, momentum=0.9),
    "adagrad": functools.partial(cbopt.adagrad, initial_accumulator_value=0.125),
    "adamw": cbopt.adamw,
    "adan": cbopt.adan,
    "rmsprop": functools.partial(cbopt.rmsprop, momentum=0.9),
    "lion": cbopt.lion,
    "lamb": cbopt.lamb,
    "muon": cbopt.muon,
}
KEY = jax.random.key(0)


def wide_layer(dtype=jnp.float32):
    return random_like({"kernel": np.zeros((64, 65), dtype), "bias": np.zeros(65, dtype)}, seed=9)


def moment(state, name, path=""):
    return np.asarray(formats.read(name, states.split(state)[name][path]))


def scanned(tx, params, gradient, steps, route=cbopt.step):
    """`gradient(step, params)` drives the run."""

    def body(index, carry):
        return route(tx, *carry, gradient(index, carry[0]))

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))


@pytest.mark.parametrize("shape", [(4, 128), (64, 3), (7, 11)])
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8])
def test_codes_keep_four_significant_bits(shape, dtype):
    rng = np.random.default_rng(0)
    x = (1e-9 * 2 ** rng.uniform(0, 15, shape)).astype("f4")
    x *= rng.choice([-1, 0, 1] if dtype == jnp.int8 else [0, 1], shape)
    fraction, exponent = np.frexp(x)
    expected = np.ldexp(np.round(fraction * 16) / 16, exponent)
    np.testing.assert_array_equal(blocks.decode(blocks.encode(x, dtype)), expected)


def test_what_a_block_cannot_hold_shortens_steps_and_an_overflow_stays_alone():
    x = jnp.array([1.0, 2.0**-40, jnp.inf, 0.0])
    assert blocks.decode(blocks.encode(-x, jnp.int8)).tolist() == [-1, 0, -np.inf, 0]
    one, least, *rest = blocks.decode(blocks.encode(x, jnp.uint8)).tolist()
    assert (one, rest) == (1, [np.inf, 0]) and 2.0**-32 < least < 2.0**-31


@each_route
@pytest.mark.parametrize(("dtype", "spacing"), [(jnp.bfloat16, 2.0**-8), (jnp.float16, 2.0**-11)])
def test_steps_far_below_the_spacing_add_up(route, dtype, spacing):
    ones, steps = jnp.ones(4096, dtype), 200
    moved, still = (
        np.asarray(
            scanned(cbopt.sgd(1e-4, rounding=r), ones, lambda *_: ones, steps, route)[0], "f8"
        )
        for r in (None, "nearest")
    )
    assert (still == 1).all()
    # Each step is a Bernoulli trial for one spacing.
    chance = 1e-4 / spacing
    deviation = spacing * np.sqrt(steps * chance * (1 - chance))
    assert abs(moved.mean() - 0.98) < 4 * deviation / 64
    assert abs(moved.std() / deviation - 1) < 0.1


def test_leaves_and_neighbours_round_independently():
    ones = jnp.ones((64, 64), jnp.bfloat16)
    tx, params = cbopt.sgd(2.0**-9, rounding="stochastic"), {"a": ones, "b": ones}
    a, b = (np.asarray(x, "f8") for x in scanned(tx, params, lambda *_: params, 100)[0].values())
    for x, y in [(a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1])]:
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 0.3  # Steps give 100 samples of it.


@pytest.mark.slow
@one_format
def test_second_moments_follow_a_gradient_that_shrinks_a_thousandfold(options):
    steps, sizes = 20_000, np.geomspace(0.1, 10, 4096, dtype="f4")

    def gradient(step, _):
        return jnp.where(step < 1000, sizes, sizes / 1000)

    kept = 0.999 ** (steps - 1000)
    expected = sizes**2 * ((1 - 0.999**1000) * kept + 1e-6 * (1 - kept))
    ratio = moment(scanned(cbopt.adam(0.0, **options), sizes, gradient, steps)[1], "nu") / expected
    assert abs(ratio.mean() - 1) < 0.02 and ratio.min() > 0.3 and ratio.max() < 3


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("make", SUITED.values(), ids=SUITED)
def test_each_rule_goes_where_it_goes_in_float32(make, options):
    start = wide_layer(jnp.bfloat16)
    gradients = [random_like(start, seed % 2) for seed in range(6)]
    actual, _ = run(make(0.1, **options), start, gradients)
    expected, _ = run(make(0.1), *optax.tree.cast((start, gradients), jnp.float32))
    travelled, wanted = (
        np.asarray(x["kernel"], "f8") - np.asarray(start["kernel"], "f8")
        for x in (actual, expected)
    )
    assert abs(np.vdot(travelled, wanted) / np.vdot(wanted, wanted) - 1) < 0.02


@pytest.mark.slow
@one_format
@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check, options):
    check(cbopt.adamw(0.01, **options), wide_layer())


def test_nnx_and_tree_map_params_see_codes_as_they_see_moments():
    tx, params = cbopt.adamw(0.01, state_dtype=jnp.int8), wide_layer()
    contract.check_nnx(tx, nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
    names = {name: name for name in params}
    mapped = optax.tree_map_params(tx, lambda _, name: name, tx.init(params), names)
    assert mapped.codes.mu == mapped.codes.nu == names


def test_int8_takes_little_over_two_bytes():
    state = jax.eval_shape(cbopt.adamw(0.1, state_dtype=jnp.int8).init, jnp.zeros((333, 100)))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 2.07 * 33_300


@pytest.mark.slow
@each_route
@pytest.mark.parametrize("moments", few(["typical", "zero"], 1))
def test_a_reset_mends_codes_and_spares_the_rest_of_their_blocks(route, moments):
    params = random_like({"w1": np.zeros((64, 64), "f4"), "w2": np.zeros((64, 64), "f4")})
    units = {"h": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
    inner, grads = cbopt.adam(0.01, state_dtype=jnp.int8), random_like(params, 1)
    tx = cbopt.redo(inner, units, key=KEY, replace_every=1, moments=moments)
    silent = {"h": jnp.ones((1, 64)).at[0, 5].set(0)}
    mended = contract.stepper(tx, {"activations": silent}, route)(params, tx.init(params), grads)[1]
    plain = run(inner, params, [grads])[1]
    for name in ("mu", "nu"):
        new, old = (moment(state, name, "w1") for state in (mended.inner_state, plain))
        others = np.delete(old, 5, 1)
        np.testing.assert_array_equal(np.delete(new, 5, 1), others)
        expected = others.mean(1) if (name, moments) == ("nu", "typical") else 0
        np.testing.assert_allclose(new[:, 5], expected, rtol=1 / 16)


def test_float16_state_follows_a_gradient_that_shrinks():
    sizes = np.geomspace(1e-4, 10, 1024, dtype="f4")
    tx = cbopt.adam(0.0, b2=0.9999, state_dtype=jnp.float16)
    _, state = scanned(tx, sizes, lambda step, _: jnp.where(step < 1000, sizes, 0), 4000)
    ratio = moment(state, "nu") / (sizes**2 * (1 - 0.9999**1000) * 0.9999**3000)
    assert abs(ratio.mean() - 1) < 0.01 and abs(ratio - 1).max() < 0.1


class Decay(cbopt.extend.Method):
    """A method with neither a count nor a seed."""

    state_type = collections.namedtuple("DecayState", "inner_state")

    def init(self, params):
        return self.state_type(None)

    def propose(self, step, state):
        decayed = {path: 0.9999 * w.astype("f4") for path, w in step.weights.items()}
        return cbopt.extend.Edit(decayed), state


def shrinking(inner):
    return cbopt.shrink_and_perturb(inner, key=KEY, shrink=0.9999, noise_std=0.0)


PULLS = {
    "cbopt": shrinking(cbopt.sgd(0.0)),
    "optax": shrinking(optax.sgd(0.0)),
    "wrapped": shrinking(optax.MultiSteps(cbopt.adam(0.0), 2)),
    "stateless": cbopt.extend.wrap(optax.sgd(0.0), Decay()),
    "partial reset": cbopt.reset_layers(
        optax.sgd(0.0), key=KEY, every=1, keep=0.9999, fresh_scale=0.0
    ),
    "rate last": cbopt.chain(cbopt.sgd(1.0), optax.scale(1e-4)),
}


@each_route
@pytest.mark.parametrize("tx", PULLS.values(), ids=PULLS)
def test_a_methods_small_pulls_add_up_too(tx, route):
    ones = jnp.ones((64, 64), jnp.bfloat16)
    shrunk = np.asarray(scanned(tx, ones, lambda *_: ones, 200, route)[0], "f8")
    assert abs(shrunk.mean() - 0.9999**200) < 1e-3 and shrunk.std() < 0.012


def test_pulls_follow_an_optimizer_that_rounds_to_nearest():
    tx, ones = shrinking(cbopt.sgd(0.0, rounding="nearest")), jnp.ones(64, jnp.bfloat16)
    assert (scanned(tx, ones, lambda *_: ones, 200)[0] == 1).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_injected_decays_must_be_wide(dtype):
    params = jnp.full(4, 0.5, dtype)
    tx = optax.inject_hyperparams(cbopt.adamw)(0.125)
    for init in (tx.init, jax.jit(tx.init)):
        with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
            init(params)
    tx = optax.inject_hyperparams(cbopt.adam, hyperparam_dtype=jnp.float32)(0.125)
    np.testing.assert_allclose(run(tx, params, [params])[0].astype("f4"), 0.375, atol=2.0**-9)


@each_route
@pytest.mark.parametrize(
    ("inner", "dtype"),
    [
        (optax.sgd(1.0, 0.5), jnp.float32),
        (cbopt.by_path({"*": cbopt.sgd(1.0, 0.5)}), jnp.bfloat16),
        (cbopt.l2_init(cbopt.sgd(1.0, 0.5), strength=0.0), jnp.float32),
    ],
)
def test_a_small_penalty_survives_bfloat16_gradients(route, inner, dtype):
    tx, ones = cbopt.l2_init(inner, strength=1e-3), jnp.ones(3, dtype)
    _, state = route(tx, ones, tx.init(0 * ones), ones.astype(jnp.bfloat16))
    *_, momentum = jax.tree.leaves(state)
    np.testing.assert_allclose(momentum, 1.001, rtol=1e-6)


@pytest.mark.slow
def test_rounding_passes_gradients_and_codes_refuse_them():
    def end(rate, make):
        x = jnp.ones(4096, jnp.bfloat16)
        return cbopt.step(make(rate), x, make(rate).init(x), x * rate.astype(x.dtype))[0].mean(
            dtype="f4"
        )

    rate = jnp.float32(0.25)
    assert jax.grad(end)(rate, functools.partial(cbopt.sgd, rounding="stochastic")) == -0.5
    with pytest.raises(ValueError, match="int8 state has no derivative"):
        jax.grad(end)(rate, functools.partial(cbopt.adam, state_dtype=jnp.int8))


HALF = np.ones(2, jnp.bfloat16)
INT8 = cbopt.adam(0.1, state_dtype=jnp.int8)


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: cbopt.adam(0.1, rounding="up"), "rounding must be"),
        (lambda: cbopt.adam(0.1, state_dtype=jnp.uint8), "or jnp.int8"),
        (lambda: cbopt.adam(0.1, state_dtype=jnp.int8, rounding="nearest"), "would never move"),
        (lambda: cbopt.adam(0.1, state_dtype=jnp.int8, amsgrad=True), "not suit amsgrad"),
        (lambda: cbopt.rmsprop(0.1, state_dtype=jnp.int8, centered=True), "not suit centered"),
        (lambda: cbopt.adafactor(state_dtype=jnp.int8), "not suit Adafactor"),
        (lambda: cbopt.sgd(0.1).update(HALF, cbopt.sgd(0.1).init(HALF)), "rounding reads the par"),
        (lambda: INT8.update(1.0, INT8.init(1.0)), "Stochastic rounding reads the parameters"),
        (lambda: INT8.update(1.0, cbopt.adam(0.1).init(1.0), 1.0), "disagree on state_dtype"),
    ],
)
def test_refusals(attempt, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        attempt()


SCHEDULE, CLIP = optax.linear_schedule(0.1, 0.0, 10), optax.clip_by_global_norm(50.0)
OLD = optax.chain(CLIP, optax.adamw(SCHEDULE))


@pytest.fixture(scope="module")
def saved():
    return run(OLD, wide_layer(), [random_like(wide_layer(), seed) for seed in range(3)])


@pytest.mark.parametrize("is_raw", [False, True])
def test_an_adopted_run_goes_on_as_optax_would(saved, is_raw):
    (params, state), grads = saved, wide_layer()
    tx = cbopt.plastic(cbopt.adamw(SCHEDULE, clip=CLIP), key=KEY)
    source = [None, [jax.tree.map(np.asarray, state[1][0]._asdict())]] if is_raw else state
    actual = contract.stepper(tx, {})(params, cbopt.adopt_state(tx, params, source), grads)
    contract.assert_close(actual[0], cbopt.step(OLD, params, state, grads)[0])


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(CLIP, optax.inject_hyperparams(cbopt.adamw)(SCHEDULE)),
        optax.chain(CLIP, cbopt.adamw(1.0), optax.scale_by_schedule(SCHEDULE)),
    ],
)
def test_schedules_around_an_adopted_run_go_on(saved, tx):
    (params, state), grads = saved, wide_layer()
    actual = contract.stepper(tx, {})(params, cbopt.adopt_state(tx, params, state), grads)
    contract.assert_close(actual[0], cbopt.step(OLD, params, state, grads)[0])


def test_adopting_into_int8_and_back(saved):
    params, state = saved
    coded = cbopt.adopt_state(INT8, params, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(coded, INT8.init(params))
    back = cbopt.adopt_state(cbopt.adam(0.1), params, coded)
    chex.assert_trees_all_close(back[:3], tuple(state[1][0]), rtol=1 / 16, atol=1e-5)


def test_adopting_drops_nothing_and_makes_nothing_up(saved):
    params, state = saved
    for arguments, complaint in [
        ((cbopt.lion(0.1), params, state), "'1/0/mu', .*would be lost"),
        ((INT8, params, optax.sgd(0.1).init(params)), "nothing for AdamState"),
        ((INT8, params, (state, optax.ema(0.9).init(params))), "would be lost"),
        ((INT8, params, cbopt.adam(0.1, amsgrad=True).init(params)), "Set amsgrad=True"),
        ((INT8, {"kernel": params["kernel"]}, state), "params has no such leaf"),
        ((INT8, {"kernal": params["kernel"]}, state), "nearest paths are 'kernal'"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            cbopt.adopt_state(*arguments)
