"""The reference values of Burn's and ruda's tests, at their tolerances, by every route."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.kernels import route as kernel_route
from tests.contract import round_trip, through_update
from tests.marks import few
from tests.optimizers.cases import one_rule

halves = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])


@pytest.fixture(params=["update", "step", "kernel"])
def route(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(kernel_route, "MIN_KERNEL_SIZE", 0)
    return through_update if request.param == "update" else cbopt.step


def close(actual, expected, tolerance=1e-6):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=0, atol=tolerance)


@pytest.fixture
def expect(route):
    """Takes steps given as (gradient, expected parameter), and returns the last state."""

    def expect(tx, param, *steps, tolerance=1e-6):
        param = jnp.array(param, jnp.float32)
        state = tx.init(param)
        for grad, expected in steps:
            param, state = route(tx, param, state, jnp.array(grad, jnp.float32))
            close(param, expected, tolerance)
        return state

    return expect


def test_lion_with_weight_decay(expect):
    tx, first = cbopt.lion(0.1, weight_decay=0.1), ([0.5, -0.25, 0], [0.89, -1.88, 2.97])
    close(expect(tx, [1, -2, 3], first).mu, [0.005, -0.0025, 0], 1e-7)
    state = expect(tx, [1, -2, 3], first, ([-0.1, 0.5, -2], [0.9811, -1.9612, 3.0403]))
    close(state.mu, [0.00395, 0.002525, -0.02], 1e-7)


def test_lion_rests_on_zero_gradients(expect):
    state = expect(cbopt.lion(0.1), [1, -2], *[([0, 0], [1, -2])] * 2, tolerance=0)
    close(state.mu, [0, 0], 0)


def test_lamb_with_trust_ratio_and_decay(expect):
    first = [0.1, -0.2, 0.3], [0.9802435, -1.9784473, 2.9766512]
    second = [-0.4, 0.5, -0.6], [1.0127187, -1.9956441, 2.9814672]
    state = expect(cbopt.lamb(0.01, weight_decay=0.1), [1, -2, 3], first, second)
    assert state.count == 2
    close(state.mu, [-0.031, 0.032, -0.033], 1e-7)
    close(state.nu, [0.00016999, 0.00028996, 0.00044991], 1e-8)


def test_lamb_without_trust_ratio(expect):
    tx = cbopt.lamb(0.01, weight_decay=0.1, use_trust_ratio=False)
    expect(tx, [1, -2, 3], ([0.1, -0.2, 0.3], [0.9890001, -1.988, 2.987]))


def test_lamb_with_a_zero_norm(expect):
    tx, zeros = cbopt.lamb(0.1), np.zeros((2, 2))
    expect(tx, zeros, (zeros, zeros), tolerance=0)
    expect(tx, zeros, (zeros + 1, zeros - 0.0999999))
    expect(tx, [1, -2], ([0, 0], [1, -2]), tolerance=0)
    expect(cbopt.lamb(0.01, weight_decay=0.1), [0, 0], ([0, 0], [0, 0]), tolerance=0)


def absolute_adafactor(clip_threshold=0.75):
    return cbopt.adafactor(
        0.2,
        epsilon_1=0.01,
        clip_threshold=clip_threshold,
        relative_step=False,
        scale_parameter=False,
    )


def test_adafactor_on_a_vector(expect):
    first = [0.2, -0.4, 0.7], [0.8591300, -1.8472050, 2.8440855]
    second = [-0.1, 0.8, -0.5], [0.9511715, -2.0468662, 2.982519]
    state = expect(absolute_adafactor(), [1, -2, 3], first, second)
    assert state.count == 2 and state.nu_col is None
    close(state.nu, [0.032769524, 0.4456876, 0.3621562], 1e-7)


def test_adafactor_on_a_matrix(expect):
    first = (
        [[0.2, -0.4, 0.6], [0.8, -1, 1.2]],
        [[0.90609723, -1.8553506, 2.8252919], [-4.1636004, 5.157508, -6.152191]],
    )
    second = (
        [[-0.5, 0.25, 1], [0.125, -0.75, 0.375]],
        [[1.109898, -1.929492, 2.5945199], [-4.202498, 5.3273153, -6.218259]],
    )
    state = expect(absolute_adafactor(), [[1, -2, 3], [-4, 5, -6]], first, second)
    assert state.count == 2
    close(state.nu_row[""], [[0.34073257], [0.584606]], 1e-7)
    close(state.nu_col[""], [[0.23100203, 0.43636158, 0.72064424]], 1e-7)


def test_adafactor_factors_each_leading_index(expect):
    grad = [[[1, 2, 3], [4, 5, 6]], [[2, -1, 4], [0.5, 3, -2]]]
    expected = [
        [[-0.12350519, -0.1891674, -0.22781561], [-0.21083567, -0.20182975, -0.19445199]],
        [[-0.24725027, 0.080702476, -0.22837506], [-0.077785276, -0.30466932, 0.1436942]],
    ]
    state = expect(absolute_adafactor(10.0), np.zeros((2, 2, 3)), (grad, expected))
    close(state.nu_row[""], [[[4.6766667], [25.676666]], [[7.01], [4.4266667]]], 3e-6)
    close(state.nu_col[""], [[[8.51, 14.51, 22.51]], [[2.135, 5.01, 10.01]]], 3e-6)


def test_adafactor_relative_and_absolute_steps(expect):
    ones = [1, 1]
    expect(cbopt.adafactor(0.1, scale_parameter=False), [2, -2], (ones, [1.9, -2.1]))
    capped = cbopt.adafactor(2.0, scale_parameter=False)
    expect(capped, [2, -2], (ones, [1, -3]), (ones, [0.29289323, -3.7071068]))
    absolute = cbopt.adafactor(2.0, scale_parameter=False, relative_step=False)
    expect(absolute, [2, -2], (ones, [0, -4]))


def test_adafactor_parameter_scale_and_its_floor(expect):
    expect(cbopt.adafactor(0.01, epsilon_2=0.1), [3, 4], ([1, 1], [2.9646447, 3.9646447]))
    expect(cbopt.adafactor(0.2, epsilon_2=0.1), [0, 0], ([1, 1], [-0.02, -0.02]), tolerance=1e-7)


def test_adafactor_update_clipping_and_decay(expect):
    clipped = cbopt.adafactor(0.2, clip_threshold=0.25, scale_parameter=False)
    expect(clipped, [1, -2], ([1, -1], [0.95, -1.95]))
    expect(cbopt.adafactor(2.0, weight_decay=0.1), [3, 4], ([1, 1], [-1.1355339, -0.33553392]))


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_adafactor_rests_on_zero_gradients(expect, shape):
    zeros = np.zeros(shape)
    expect(cbopt.adafactor(0.1), zeros, (zeros, zeros), (zeros, zeros), tolerance=0)


@pytest.mark.slow
@halves
def test_adafactor_keeps_float32_state_through_a_checkpoint(route, dtype):
    tx, param = cbopt.adafactor(0.1, scale_parameter=False), jnp.array([[1, -2], [3, -4]], dtype)
    state = tx.init(param)
    for count in (1, 2):
        param, state = route(tx, param, state, jnp.zeros_like(param))
        state = round_trip(state)
        assert param.dtype == dtype and state.count == count
        assert state.nu_row[""].dtype == state.nu_col[""].dtype == jnp.float32
        close(param, [[1, -2], [3, -4]], 0)
        close(state.nu_row[""], [[1e-30], [1e-30]], 1e-36)
        close(state.nu_col[""], [[1e-30, 1e-30]], 1e-36)


@halves
def test_half_state_survives_a_checkpoint(dtype):
    mu = jnp.array([0.25, -0.5], dtype)
    lion, lamb = (make(0.1, state_dtype=dtype).init(mu) for make in (cbopt.lion, cbopt.lamb))
    lamb = lamb._replace(count=lamb.count + 7, mu=lamb.mu + mu, nu=lamb.nu + mu**2)
    lion, lamb = round_trip((lion._replace(mu=lion.mu + mu), lamb))
    assert lion.mu.dtype == lamb.mu.dtype == lamb.nu.dtype == dtype and lamb.count == 7
    close([lion.mu, lamb.mu, lamb.nu], [[0.25, -0.5], [0.25, -0.5], [0.0625, 0.25]], 0)


LINEAR = {"weight": np.float32([[1, -2], [3, -4]]), "bias": np.float32([0.5, -0.5])}


def gradient(x, scale=1.0):
    return jax.grad(lambda p: scale * jnp.sum(np.float32(x) @ p["weight"] + p["bias"]))(LINEAR)


def assert_resumes(route, tx, before, after):
    saved = LINEAR, tx.init(LINEAR)
    for grads in before:
        saved = route(tx, *saved, grads)
    restored = saved[0], round_trip(saved[1])
    for grads in after:
        saved, restored = route(tx, *saved, grads), route(tx, *restored, grads)
        jax.tree.map(close, restored[0], saved[0])


@pytest.mark.parametrize(
    "tx",
    few(
        [
            cbopt.lion(0.1, weight_decay=0.1, clip=optax.clip(0.1)),
            cbopt.lamb(0.1, weight_decay=0.1, clip=cbopt.clip_by_tensor_norm(0.5)),
            cbopt.lamb(0.01, weight_decay=0.1),
            cbopt.adafactor(0.1, weight_decay=0.1, clip=optax.clip(0.1)),
        ]
    ),
)
def test_a_layer_resumes(route, tx):
    inputs = ([[0.25, -0.75]], [[-1, 0.5]], [[0.125, -2]])
    first, *rest = map(gradient, inputs)
    assert_resumes(route, tx, [first], [first, *rest])


@one_rule
@pytest.mark.parametrize("route", ["update", "step"], indirect=True)
def test_resuming_after_shrinking_gradients(route, make):
    *before, after = (gradient(np.ones((2, 2)), scale) for scale in (1.0, 0.01, -0.01))
    assert_resumes(route, make(0.01), before, [after])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (cbopt.lion, {}),
        (cbopt.lamb, {}),
        (cbopt.adafactor, {"epsilon_1": 1.0, "relative_step": False, "scale_parameter": False}),
    ],
)
def test_clip_equals_clipping_beforehand(route, make, options):
    clipping, bare = make(0.1, clip=optax.clip(0.1), **options), make(0.1, **options)
    clipped = {"weight": np.float32([[0.1, 0.1], [-0.1, -0.1]]), "bias": np.float32([0.1, 0.1])}
    actual, _ = route(clipping, LINEAR, clipping.init(LINEAR), gradient([[0.25, -0.75]]))
    jax.tree.map(close, actual, route(bare, LINEAR, bare.init(LINEAR), clipped)[0])


@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        ("epsilon_1", 0.0, "positive"),
        ("epsilon_2", -1.0, "positive"),
        ("clip_threshold", np.nan, "positive"),
        ("decay_rate", 0.0, "negative"),
        ("weight_decay", np.inf, "nonnegative"),
    ],
)
def test_adafactor_refusals(name, value, rule):
    with pytest.raises(ValueError, match=f"{name} must be {rule} and finite"):
        cbopt.adafactor(**{name: value})
