"""What `find_units` must leave out, its errors, and its result."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.nn import relu

import cbopt
from tests.units.zoo import W
from tests.units.zoo.case import group, normal, weights
from tests.units.zoo.plain_models import mlp, squares

X = normal(W, W)
FROZEN = normal(W, W, seed=9)
ROW = normal(W)
ORDER = jnp.array([1, 0, 3, 2])


def standard(h):
    return (h - h.mean(0)) / h.std(0)


def loop(h):
    return jax.lax.while_loop(lambda h: h.sum() < 0, jnp.abs, h)


def by_host(h):
    return jax.pure_callback(lambda h: h, jax.ShapeDtypeStruct(h.shape, h.dtype), h)


# What becomes of h = relu(x @ p["a"]), and part of the reason for which that is unsafe.
UNSAFE = {
    "returned": (lambda p, h: (h @ p["b"], h), "output"),
    "one unit returned": (lambda p, h: (h @ p["b"], h[:, 1]), ""),
    "batch mean returned": (lambda p, h: (h @ p["b"], h.mean(0) + X[0]), "output"),
    "batch mean in a prediction": (lambda p, h: h @ p["b"] + 0.5 * h.mean(0), ""),
    "batch mean blended": (lambda p, h: (h @ p["b"], 0.5 * X[0] + 0.5 * h.mean(0)), "output"),
    "average of no norm": (lambda p, h: (h @ p["b"], 0.9 * ROW + 0.1 * h.mean(0)), "output"),
    "norm, and a mean in a prediction": (
        lambda p, h: (standard(h) @ p["b"], jnp.sin(X[0]) * 0.9 + 0.1 * h.mean(0)),
        "output",
    ),
    "prediction from a running average": (
        lambda p, h: (standard(h) @ p["b"], jnp.tanh(0.9 * ROW + 0.1 * h.mean(0))),
        "output",
    ),
    "returned in an object": (lambda p, h: (h @ p["b"], SimpleNamespace(mean=[h])), "output"),
    "returned in a closure": (lambda p, h: (h @ p["b"], lambda: h), "output"),
    "left in an argument": (lambda p, h: (h @ p["b"], p.update(cache=h)), "output"),
    "reader squared": (lambda p, h: h @ (p["b"] * p["b"]), "transformed"),
    "reader cubed": (lambda p, h: h @ (p["b"] * (2 * p["b"]) * p["b"]), ""),
    "reader rounded": (lambda p, h: h @ p["b"].astype(int).astype(float), "transformed"),
    "reader with additive noise": (lambda p, h: h @ (p["b"] + X), "transformed"),
    "reader times another": (lambda p, h: h @ (p["b"] * p["c"]), "transformed"),
    "reader times itself, transposed": (lambda p, h: h @ (p["b"] * p["b"].T), "transformed"),
    "reader times zero": (lambda p, h: h @ (p["b"] * 0.0), "transformed"),
    "reader pruned by size": (lambda p, h: h @ jnp.where(p["b"] > 0, p["b"], 0), "another use"),
    "reader masked with ones": (lambda p, h: h @ jnp.where(X > 0, p["b"], 1), "transformed"),
    "reader chosen by a branch": (
        lambda p, h: h @ jax.lax.cond(X[0, 0] > 0, lambda: p["b"], lambda: FROZEN),
        "transformed",
    ),
    "frozen reader with an adapter": (lambda p, h: h @ (FROZEN + p["b"] * 2.0), "transformed"),
    "scattered across units": (lambda p, h: X.at[:, ORDER].add(h) @ p["b"], "`scatter-add`"),
    "activity penalty": (lambda p, h: (h @ p["b"]).sum() + jnp.abs(h).sum(), "sum over its units"),
    "weight penalty": (lambda p, h: (h @ p["b"], (p["a"] ** 2).sum()), "another use"),
    "norm scales the next layer": (lambda p, h: h @ p["b"] / h.std(), "sum over its units"),
    "skip": (lambda p, h: (h + h @ p["b"]) @ p["c"], "residual"),
    "tied, transposed": (lambda p, h: h @ p["a"].T, "tied"),
    "tied": (lambda p, h: h @ p["a"], ""),
    "reader shared with data": (lambda p, h: h @ p["b"] + X @ p["b"], "read something else"),
    "reader shared, transposed": (lambda p, h: (h @ p["b"], X @ p["b"].T), "tied"),
    "reader shared with a layer": (lambda p, h: (h @ p["b"], X @ p["c"] @ p["b"]), "something"),
    "writer also added": (lambda p, h: h @ p["b"] + p["a"], "two different ways"),
    "reader shifted": (lambda p, h: h @ (p["b"] + 1), "transformed"),
    "reader positive": (lambda p, h: h @ jnp.exp(p["b"]), "transformed"),
    "reader inverted": (lambda p, h: h @ (1 / p["b"]), "transformed"),
    "reader standardised": (lambda p, h: h @ (p["b"] - p["b"].mean(0)), "transformed"),
    "reader padded": (
        lambda p, h: h @ jnp.concatenate([p["b"], jnp.ones((W, 1))], 1),
        "transformed",
    ),
    "reader frozen": (lambda p, h: h @ jax.lax.stop_gradient(p["b"]), "no gradient"),
    "writer frozen": (lambda p, h: jax.lax.stop_gradient(h) @ p["b"], "no gradient"),
    "constant reader": (lambda p, h: h @ p["b"] + h @ FROZEN, "not among"),
    "read along the batch": (lambda p, h: h.T @ p["b"], "other than its units"),
    "gram matrix": (lambda p, h: (h @ h.T) @ p["b"], "single unit"),
    "outer product": (lambda p, h: (h * h.T) @ p["b"], "single unit"),
    "neighbours mixed": (lambda p, h: (h + jnp.roll(h, 1, -1)) @ p["b"], "single unit"),
    "reversed": (lambda p, h: h[:, ::-1] @ p["b"], "no Axis"),
    "permuted": (lambda p, h: h[:, jnp.array([1, 0, 3, 2])] @ p["b"], "`gather`"),
    "running sum": (lambda p, h: h.cumsum(-1) @ p["b"], "`cumsum`"),
    "sorted": (lambda p, h: h.sort(-1) @ p["b"], "`sort`"),
    "transformed": (lambda p, h: jnp.fft.fft(h).real @ p["b"], "`fft`"),
    "used as an index": (lambda p, h: (h @ p["b"])[h[:, 1].astype(int)], ""),
    "chooses a branch": (lambda p, h: jax.lax.cond(h.sum() > 0, relu, abs, h @ p["b"]), "`cond`"),
    "returned by a branch": (
        lambda p, h: jax.lax.cond(X[0, 0] > 0, lambda: h, lambda: h @ p["b"]),
        "residual",
    ),
    "while loop": (lambda p, h: loop(h) @ p["b"], "`while`"),
    "callback": (lambda p, h: by_host(h) @ p["b"], "`pure_callback`"),
    "scanned over": (lambda p, h: jax.lax.map(jnp.sum, h.T), "output"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_unsafe_units_are_left_out(name):
    rest, reason = UNSAFE[name]

    def fn(p, x):
        return rest(p, relu(x @ p["a"])), relu(x @ p["y"]) @ p["z"]

    found = cbopt.find_units(fn, squares("abcyz"), X)
    assert list(found) == ["y"]
    assert reason in found.left_out["a"]


@pytest.mark.parametrize("start", [lambda p, x: x, lambda p, x: x @ p["c"]])
def test_a_block_that_a_scan_repeats_is_no_recurrent_layer(start):
    def fn(p, x):
        return jax.lax.scan(lambda h, _: (h + mlp(p, h), None), start(p, x), length=3)[0] @ p["d"]

    found = cbopt.find_units(fn, squares("abcd"), X)
    assert list(found) == ["a"] and "residual stream" in found.left_out["b"]


def test_recurrent_state_that_is_returned_is_left_out_with_the_remedy():
    def fn(p, x):
        state, ys = jax.lax.scan(lambda h, x: (jnp.tanh(x @ p["a"] + h @ p["b"]), h), x[0], x)
        return state, ys @ p["c"]

    with pytest.raises(ValueError, match=r"leave the final state out of its result\):\n  a, b"):
        cbopt.find_units(fn, squares("abc"), X)


def test_attached_factors_and_shapes_are_recorded():
    def fn(p, x):
        return relu((x @ p["a"] + p["bias"]) * p["scale"] * (1 + p["gain"])) @ p["b"]

    params = squares("ab") | weights(bias=(W,), gain=(W,), scale=(1, W))
    attached = cbopt.find_units(fn, params, X)["a"].attached
    assert [(axis.path, axis.multiplies, axis.found_shape) for axis in attached] == [
        ("bias", False, (W,)),
        ("gain", False, (W,)),
        ("scale", True, (1, W)),
    ]


def test_a_stack_whose_layers_feed_each_other_is_left_out():
    def fn(p, x):
        for w in p["a"]:
            x = relu(x @ w)
        return x

    with pytest.raises(ValueError, match="no units that are safe"):
        cbopt.find_units(fn, weights(a=(W, W, W)), X)


def test_state_that_an_nnx_model_keeps_is_left_out():
    class Cell(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b, self.c = (nnx.Linear(W, W, rngs=rngs) for _ in range(3))
            self.state = nnx.Variable(jnp.zeros(W))

        def __call__(self, x):
            h = jnp.tanh(self.a(x) + self.b(self.state[...]))
            self.state[...] = h
            return self.c(h)

    cell = Cell(nnx.Rngs(0))
    with pytest.raises(ValueError, match="output:\n  a/kernel, b/kernel, c/kernel"):
        cbopt.find_units(Cell.__call__, cell, X[0])
    assert not cell.state[...].any()


def test_a_variable_that_nnx_modules_share_is_one_parameter():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(W, W, rngs=rngs) for _ in range(3)))
    model.layers[2].kernel = model.layers[0].kernel
    with pytest.raises(ValueError, match="no units that are safe"):
        cbopt.find_units(lambda model, x: model(x), model, X)


def test_shapes_are_enough():
    wide = jax.ShapeDtypeStruct((100_000, 100_000), jnp.bfloat16)
    found = cbopt.find_units(mlp, {"a": wide, "b": wide}, x=wide)
    assert found == group("a:1", "b:0", size=100_000)


def test_names_are_checkpoint_keys():
    def fn(p, x):
        first, second = jnp.split(relu(x @ p["net"][0]["fc.in"]), 2, -1)
        return first @ p["b"], (second * (x @ p["net"][1])) @ p["c"]

    params = {"net": [{"fc.in": normal(W, 2 * W)}, X], "b": X, "c": X}
    assert list(cbopt.find_units(fn, params, X)) == ["net/0/fc_in", "net/0/fc_in@4"]


@pytest.fixture
def found():
    def fn(p, x):
        return jax.nn.standardize(mlp(p, x)) @ p["c"]

    return cbopt.find_units(fn, squares("abc"), X)


def test_groups_can_be_dropped_and_added(found):
    exact = found.without(*found.inexact)
    assert list(exact) == ["a"] and not exact.inexact and "without" in exact.left_out["b"]
    assert not found.without("*")
    mine = {"mine": found["b"]}
    assert exact | mine == mine | exact == {"a": found["a"], "mine": found["b"]}
    with pytest.raises(ValueError, match=r"No group matches 'aa'\. The nearest names are 'a'"):
        found.without("aa")


@pytest.mark.slow
def test_the_result_drives_continual_backprop(found):
    params = squares("abc")
    options = {"replacement_rate": 0.25, "maturity_steps": 1, "key": jax.random.key(0)}
    tx = cbopt.continual_backprop(optax.sgd(0.0), found.without("b"), **options)
    params["b"] = params["b"].at[2].multiply(1e-6)
    _, stats = cbopt.observe(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], found.without("b"))(
        params, X
    )
    new, _ = cbopt.step(tx, params, tx.init(params), params, activations=stats)
    assert (~new["b"].any(1)).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((squares("ab"), mlp, X), "a function and then its parameters"),
        ((lambda p, x: x, {"n": 3}, X), "no array of floats"),
        ((lambda p, x: mlp(squares("ab"), x), squares("ab"), X), "not from a closure"),
        ((lambda x: mlp(squares("ab"), x), X), "lambda m, x: m"),
        ((lambda p, x: x @ p["a"], squares("a"), X), "because it reaches an output:\n  a"),
    ],
)
def test_finding_nothing_says_why(args, message):
    with pytest.raises(ValueError, match=message):
        cbopt.find_units(*args)


@pytest.mark.slow
def test_no_network_library_is_loaded():
    script = """
import sys, cbopt, numpy as np
fn, p, x = lambda p, x: x @ p[0] @ p[1], [np.eye(2), np.eye(2)], np.ones(2)
cbopt.observe(fn, cbopt.find_units(fn, p, x))(p, x)
assert not {"flax", "equinox"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
