"""Which parameters Muon takes, and how it reads them."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Matrix
from tests.contract import assert_close, random_like
from tests.optimizers.cases import run

SHAPES = {
    "scalar": (),
    "bias": (4,),
    "conv_bias": (4, 1, 1),
    "Embed": (9, 4),
    "dense": (4, 3),
    "conv": (3, 3, 2, 4),
}
PARAMS = random_like({name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()})


@pytest.mark.parametrize(
    ("adamw_paths", "expected"),
    [(None, {"dense", "conv"}), ("dense", {"Embed", "conv"}), ((), {"Embed", "dense", "conv"})],
)
def test_routing(adamw_paths, expected):
    state = cbopt.muon(0.1, layout="out_in", adamw_paths=adamw_paths).init(PARAMS)
    assert {name for name, x in state.trace.items() if x is not None} == expected
    assert {name for name, x in state.nu.items() if x is None} == expected


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="'dnese' matches no parameter"):
        cbopt.muon(0.1, adamw_paths="dnese").init(PARAMS)


def test_the_other_parameters_get_adamw():
    gradients = [random_like(PARAMS, seed) for seed in range(3)]
    tx = cbopt.muon(0.1, weight_decay=0.2, adamw_learning_rate=lambda t: 0.01, adamw_b2=0.9)
    actual, _ = run(tx, PARAMS, gradients)
    expected, _ = run(optax.adamw(0.01, b2=0.9, weight_decay=0.2), PARAMS, gradients)
    for name in ("scalar", "bias", "conv_bias", "Embed"):
        assert_close(actual[name], expected[name])


def test_the_layouts_are_transposes():
    x = PARAMS["Embed"]
    flax, _ = run(cbopt.muon(0.1), x, [x])
    equinox, _ = run(cbopt.muon(0.1, layout="out_in"), x.T, [x.T])
    assert_close(flax, equinox.T)


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 5)])
def test_stacked_layers_step_as_separate_ones(shape):
    x = random_like(jnp.zeros(shape))
    stacked, _ = run(cbopt.muon(0.1, stack_axes=1), x, [x])
    assert_close(list(stacked), run(cbopt.muon(0.1), list(x), [list(x)])[0])


def newton_schulz(gradient, a=3.4445, b=-4.775, c=2.0315):
    """The first step at a learning rate of 1, for an (inputs, outputs) matrix, by its SVD."""
    u, s, v = np.linalg.svd(np.asarray(gradient, np.float64), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = a * s + b * s**3 + c * s**5
    return -(u * s) @ v * max(1, gradient.shape[1] / gradient.shape[0]) ** 0.5


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(9, 6, name="words")(tokens)
        return nn.Dense(9, name="last")(x + nn.MultiHeadAttention(2, qkv_features=8, name="a")(x))


def first_steps(tx, grads):
    zeros = jax.tree.map(jnp.zeros_like, grads)
    state = tx.init(zeros)
    return jax.jit(
        lambda: (tx.update(grads, state, zeros)[0], cbopt.step(tx, zeros, state, grads)[0])
    )()


def test_attention_is_read_off_the_model():
    tokens = jnp.zeros((2, 3), int)
    shapes = jax.eval_shape(Model().init, jax.random.key(0), tokens)
    grads = random_like(jax.tree.map(lambda s: np.zeros(s.shape, np.float32), shapes))
    tx = cbopt.muon(1.0, matrices=cbopt.find_matrices(Model().apply, shapes, tokens))
    with warnings.catch_warnings(action="error"):
        tx.init(grads)
    for step in first_steps(tx, grads):
        step, g = step["params"], grads["params"]
        for name, shape in {"query": (6, 8), "value": (6, 8), "out": (8, 6)}.items():
            expected = newton_schulz(g["a"][name]["kernel"].reshape(shape))
            np.testing.assert_allclose(
                step["a"][name]["kernel"].reshape(shape), expected, atol=1e-4
            )
        for pick in (lambda t: t["a"]["query"]["bias"], lambda t: t["words"], lambda t: t["last"]):
            assert_close(
                pick(step), optax.adam(1.0).update(pick(g), optax.adam(1.0).init(pick(g)))[0]
            )


def test_matrices_by_hand_in_any_order_of_axes():
    grads = random_like({"w": jnp.zeros((5, 2, 3)), "v": jnp.zeros((2, 3)), "u": jnp.zeros((2, 3))})
    matrices = {"w": Matrix(-1, 0, stack=1), "v": Matrix(0, 1), "u": Matrix(0, 1)}
    for step in first_steps(cbopt.muon(1.0, matrices=matrices, adamw_paths="u"), grads):
        for copy in range(2):
            expected = newton_schulz(grads["w"][:, copy].T)
            np.testing.assert_allclose(step["w"][:, copy].T, expected, atol=1e-4)
        np.testing.assert_allclose(step["v"], newton_schulz(grads["v"]), atol=1e-4)
        np.testing.assert_allclose(step["u"], -np.sign(grads["u"]), atol=1e-4)


def test_other_coefficients():
    quintic = (1.875, -1.25, 0.375)
    for step in first_steps(cbopt.muon(1.0, ns_coefficients=quintic), PARAMS["dense"]):
        np.testing.assert_allclose(step, newton_schulz(PARAMS["dense"], *quintic), atol=1e-5)
    for bad in [(1.0, 2.0), 3.0, (1.0, np.nan, 0.0)]:
        with pytest.raises(ValueError, match=r"ns_coefficients.* must be"):
            cbopt.muon(1.0, ns_coefficients=bad)


def test_tree_map_params_sees_the_momentum_of_matrices():
    tx = cbopt.muon(0.1, matrices={"dense": Matrix(0, 1)})
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init(PARAMS))
    assert (state.trace["dense"] == 1).all() and (state.mu["bias"] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrices": {"dnese": Matrix(0, 1)}}, "'dnese', which is no parameter.*'dense'"),
        ({"matrices": {"conv": Matrix(0, 1)}}, "Name each of its axes once"),
        ({"matrices": {"dense": Matrix(0, 0)}}, "Name each of its axes once"),
        ({"matrices": {"dense": (0, 1)}}, "a dict from paths to cbopt.Matrix"),
        ({"matrices": {"dense": Matrix(0, 1)}, "stack_axes": 1}, "would have no effect"),
    ],
)
def test_bad_matrices(options, message):
    with pytest.raises(ValueError, match=message):
        cbopt.muon(0.1, **options).init(PARAMS)


@pytest.mark.parametrize(
    ("path", "shape", "options", "problem"),
    [
        ("query/kernel", (8, 2, 4), {}, "may be a convolution, attention heads"),
        ("query/bias", (2, 4), {}, "is a bias"),
        ("lm_head/kernel", (4, 9), {}, "is an output layer"),
        ("embedding", (9, 4), {"adamw_paths": "other"}, "is an embedding"),
        ("wte", (9, 4), {"layout": "in_out"}, "is an embedding"),
        ("dense/kernel", (4, 9), {"stack_axes": 1}, "is a Matrix"),
        ("dense/weight", (4, 9), {}, "may have its outputs first"),
        ("conv/kernel", (3, 3, 1, 9), {}, "may be a depthwise"),
        ("dense/weight", (4, 9), {"layout": "out_in"}, None),
        ("lm_head/kernel", (4, 9), {"adamw_paths": "lm_head/*"}, None),
        ("lm_head/kernel", (4, 9), {"layout": "in_out", "adamw_paths": ()}, None),
        ("dense/kernel", (4, 9), {}, None),
        ("conv/kernel", (3, 3, 4, 9), {}, None),
        ("embedding", (9, 4), {}, None),
        ("layers/bias", (4, 9), {"stack_axes": 1}, None),
        ("layers/kernel", (2, 4, 9), {"stack_axes": 1}, None),
    ],
)
def test_a_shape_that_may_mislead_is_refused(path, shape, options, problem):
    tx, params = cbopt.muon(0.1, **options), {path: np.zeros(shape), "other": np.zeros(())}
    if problem is None:
        assert jax.eval_shape(tx.init, params).count.shape == ()
    else:
        with pytest.raises(ValueError, match=f"(?s){re.escape(repr(path))} {problem}.*matrices="):
            jax.eval_shape(tx.init, params)


def with_spectrum(values, columns, seed=0):
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (len(values), columns))
    return jnp.asarray((u * values) @ v.T, jnp.float32)


@pytest.mark.parametrize("precision", [None, "default"])
def test_equal_and_wide_matrices_each_get_their_own_step(precision):
    """At the highest precision the wide ones iterate on their Gram matrix. Two lack full rank."""
    values = np.geomspace(1e-5, 1, 16)
    grads = [with_spectrum(values * (np.arange(16) > 3 * i), 64, i) for i in range(2)]
    grads += [100 * with_spectrum(values, 64, 2).T, with_spectrum(values, 16)]
    with jax.numpy_rank_promotion("raise"):
        by_route = list(first_steps(cbopt.muon(1.0, ns_precision=precision), grads))
    for steps in by_route:
        for step, grad in zip(steps, grads, strict=True):
            np.testing.assert_allclose(step, newton_schulz(grad), atol=2e-4)


@pytest.mark.parametrize("columns", [24, 96])
def test_polar_express_lifts_small_singular_values_as_its_paper_says(columns):
    values = np.geomspace(0.002, 1, 24)
    grad, scale = with_spectrum(values, columns), (columns / 24) ** 0.5

    def spectrum(ns_steps, **options):
        tx = cbopt.muon(1.0, ns_steps=ns_steps, **options)
        return jnp.linalg.svdvals(tx.update(grad, tx.init(grad))[0]) / scale

    five = spectrum(5, ns_coefficients="polar_express")
    assert five.min() > 0.84 and five.max() < 1.13 and spectrum(5).min() < 0.7
    traced = jax.jit(lambda steps: spectrum(steps, ns_coefficients="polar_express"))
    np.testing.assert_allclose(traced(5), five, atol=1e-3)
    np.testing.assert_allclose(spectrum(10, ns_coefficients="polar_express"), 1, atol=1e-4)
