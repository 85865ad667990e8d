import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.nn import relu

import cbopt
from cbopt import Axis, Units
from tests.units.zoo import ZOO, W
from tests.units.zoo.case import group, normal, weights
from tests.units.zoo.plain_models import mlp, squares

X, PARAMS, UNITS = normal(W, W), squares("abc"), group("a:1", "b:0")


def hidden(x, a=PARAMS["a"]):
    return np.maximum(np.asarray(x) @ np.asarray(a), 0)


def assert_stats_of(stats, h):
    """`h` has the examples first, then the shape of the group."""
    h = np.asarray(h, np.float64)
    for field, terms in zip(stats, (np.ones_like(h), h, abs(h), h * h, h != 0), strict=True):
        assert field.dtype == jnp.float32 and field.shape == h.shape[1:]
        np.testing.assert_allclose(field, terms.sum(0), rtol=1e-5, atol=1e-6)


@jax.custom_vjp
def reversed_product(h, w):
    return h @ w


reversed_product.defvjp(lambda h, w: (h @ w, (h, w)), lambda r, g: (-g @ r[1].T, -r[0].T @ g))


def reading(read):
    return lambda p, x: read(relu(x @ p["a"]), p["b"])


ROUTES = {
    "plain": mlp,
    "jit": jax.jit(mlp),
    "remat": jax.checkpoint(mlp),
    "per example": jax.vmap(mlp, (None, 0)),
    "scan over examples": lambda p, x: jax.lax.map(lambda row: mlp(p, row), x),
    "unrolled scan": lambda p, x: jax.lax.scan(lambda c, r: (c, mlp(p, r)), 0, x, unroll=True)[1],
    "in halves": lambda p, x: mlp(p, x[:2]) + mlp(p, x[2:]),
    "branch": lambda p, x: jax.lax.cond(x[0, 0] < 9, lambda: mlp(p, x), lambda: mlp(p, -x)),
    "target": lambda p, x: mlp(p, x) - mlp(jax.lax.stop_gradient(p), -x) - mlp(PARAMS, 2 * x),
    "penalties": lambda p, x: mlp(p, x) + p["b"] @ p["b"].T + (p["b"] ** 2).sum(),
    "two heads": reading(lambda h, w: h @ w[:, :2] * (h @ w[:, 2:])),
    "weight first": reading(lambda h, w: w.T @ h.T),
    "normalised": reading(lambda h, w: h @ (w / jnp.linalg.norm(w, axis=0))),
    "concatenated": reading(lambda h, w: jnp.hstack([X, h]) @ jnp.vstack([X, w])),
    "named": reading(lambda h, w: checkpoint_name(h, "h") @ checkpoint_name(w, "w")),
    "by platform": reading(
        lambda h, w: jax.lax.platform_dependent(h, w, cuda=lambda h, w: -h @ w, default=jnp.matmul)
    ),
    "custom derivative": reading(reversed_product),
}


@pytest.mark.parametrize("route", ROUTES)
def test_statistics_loss_and_gradients(route):
    check_statistics_loss_and_gradients(ROUTES[route])


def check_statistics_loss_and_gradients(fn):
    def loss(p, x):
        return jnp.sin(fn(p, x)).sum()

    observed = jax.value_and_grad(cbopt.observe(loss, UNITS), has_aux=True)
    (value, stats), grads = jax.jit(observed)(PARAMS, X)
    assert_stats_of(stats["a"], hidden(X))
    expected = jax.jit(jax.value_and_grad(loss))(PARAMS, X)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), (value, grads), expected
    )


def test_stacked_layers_keep_their_own_statistics():
    params = weights(a=(W, W, W, W), b=(W, W, W, W))

    def member(p, x):
        return jax.lax.scan(lambda x, w: (x + mlp(w, x), None), x, p, reverse=True)[0]

    units = group("a:3", "b:2", stack=(1, 0))
    _, stats = cbopt.observe(jax.vmap(member, (0, None)), units)(params, X)
    expected = np.zeros((W, W, W, W))
    for e in range(W):
        x = np.asarray(X)
        for layer in reversed(range(W)):
            expected[:, layer, e] = h = hidden(x, params["a"][e, layer])
            x = x + h @ np.asarray(params["b"][e, layer])
    assert_stats_of(stats["a"], expected)


def test_a_latent_slot_across_heads():
    params = weights(encoder=(W, W, W), decoder=(W * W, W))

    def fn(p, x):
        return relu(x @ p["encoder"]).transpose(1, 0, 2).reshape(W, -1) @ p["decoder"]

    units = {"slots": Units([Axis("encoder", 2)], [Axis("decoder", 0)])}
    _, stats = cbopt.observe(fn, units)(params, X)
    assert_stats_of(stats["slots"], hidden(X, params["encoder"]).reshape(-1, W))


@pytest.mark.slow
def test_channels_are_taken_after_pooling():
    params = weights(a=(W, W, 1), b=(W, W, 3), c=(W * 2, W))
    x = normal(W, W, W)

    def convolve(x, w):
        return relu(jax.lax.conv(x, w, (1,), "SAME"))

    def fn(p, x):
        h = convolve(convolve(x, p["a"]).reshape(W, W, 2, 2).max(-1), p["b"])
        return h.reshape(W, -1) @ p["c"]

    _, stats = cbopt.observe(fn, cbopt.find_units(fn, params, x))(params, x)
    first = convolve(x, params["a"]).reshape(W, W, 2, 2).max(-1)
    for name, h in {"a": first, "b": convolve(first, params["b"])}.items():
        assert_stats_of(stats[name], h.transpose(0, 2, 1).reshape(-1, W))


def test_each_expert_counts_its_own_tokens():
    for name in ("gathered_experts", "ragged_experts"):
        case = ZOO[name]()
        p, x = jax.tree.map(np.asarray, (case.params, case.x))
        observed = cbopt.observe(case.fn, cbopt.find_units(case.fn, p, x))
        stats = jax.jit(observed)(case.params, x)[1]["a"]
        scores = np.exp(x @ p["router"])
        gates = scores / scores.sum(1, keepdims=True)
        for e in range(W):
            mine = (gates > gates[:, [e]]).sum(1) < 2
            h = np.tanh(x @ p["a"][e])
            if name == "gathered_experts":
                h = np.tanh(x @ p["a"][e] + p["bias"][e]) * gates[:, [e]]
            assert_stats_of([field[e] for field in stats], h[mine])


def test_a_merged_adapter_has_the_activations_of_one_that_is_not():
    case = ZOO["adapter_merged_into_a_trained_base"]()
    p, x = case.params, case.x
    _, stats = cbopt.observe(case.fn, cbopt.find_units(case.fn, p, x))(p, x)
    assert_stats_of(stats["a"], hidden(x, p["a"]))
    assert_stats_of(stats["c"], hidden(x, p["a"]) @ np.asarray(p["c"]))


def test_recurrent_units_leave_out_padding():
    def fn(p, x):
        def step(h, x):
            return jnp.tanh(x @ p["a"] + h @ p["b"]), h @ p["c"]

        return jax.lax.scan(step, jnp.zeros((len(x), W)), x.swapaxes(0, 1))[1]

    x, mask = normal(3, 5, W), np.arange(5) < np.array([[5], [2], [3]])
    states = np.zeros((3, 5, W))
    for t in range(4):
        states[:, t + 1] = np.tanh(x[:, t] @ PARAMS["a"] + states[:, t] @ PARAMS["b"])
    units = cbopt.find_units(fn, PARAMS, x)
    assert_stats_of(
        cbopt.observe(fn, units, where=lambda p, x: mask)(PARAMS, x)[1]["a"], states[mask]
    )
    with pytest.raises(ValueError, match="the activations of group 'a' have shape"):
        cbopt.observe(fn, units, where=lambda p, x: mask[:, :3])(PARAMS, x[:, :3])


def test_a_dict_of_masks_names_every_group():
    case = ZOO["plain_grouped_query_attention"]()
    units, mask = cbopt.find_units(case.fn, case.params, case.x), np.tri(W, dtype=bool)
    with pytest.raises(ValueError, match=r"no mask for \['q'\]"):
        cbopt.observe(case.fn, units, where=lambda p, x: {"k": mask})(case.params, case.x)
    observed = cbopt.observe(case.fn, units, where=lambda p, x: {"k": mask, "q": None})
    _, stats = jax.jit(observed)(case.params, case.x)
    assert set(stats["k"].count.tolist()) == {mask.sum() * 2 * W}
    assert set(stats["q"].count.tolist()) == {mask.size * W}


@pytest.mark.parametrize("route", ["plain", "remat", "custom derivative", "named"])
def test_with_the_next_remat_and_custom_derivatives(route):
    flags = [f"jax_{name}3" for name in ("remat", "custom_jvp", "custom_vjp")]
    before = {flag: jax.config.values[flag] for flag in flags if flag in jax.config.values}
    try:
        for flag in before:
            jax.config.update(flag, True)
        # A new function, made while the flags are on.
        fn = jax.checkpoint(lambda p, x: mlp(p, x)) if route == "remat" else ROUTES[route]
        assert cbopt.find_units(fn, PARAMS, X) == UNITS
        check_statistics_loss_and_gradients(fn)
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


def test_sums_of_half_precision_are_float32():
    params, x = jax.tree.map(lambda w: jnp.ones_like(w, jnp.bfloat16), (PARAMS, normal(1001, W)))
    assert_stats_of(cbopt.observe(mlp, UNITS)(params, x)[1]["a"], np.full((1001, W), W))


@pytest.mark.parametrize(
    "fn",
    [
        mlp,
        lambda p, x: mlp(p, x.reshape(-1, W)),
        jax.vmap(jax.vmap(mlp, (None, 0)), (None, 0)),
        jax.checkpoint(mlp),
    ],
)
def test_padding_does_not_count(fn):
    mask = np.tri(W, dtype=bool)
    x = jnp.where(mask[..., None], normal(W, W, W), jnp.nan)
    observed = cbopt.observe(lambda p, x, mask: fn(p, x), UNITS, where=lambda p, x, mask: mask)
    assert_stats_of(jax.jit(observed)(PARAMS, x, mask)[1]["a"], hidden(x[mask]))


def test_a_mask_for_each_group():
    def fn(p, x):
        return mlp(p, x).mean(1) @ p["c"]

    units, mask, x = UNITS | group("b:1", "c:0"), np.tri(W, dtype=bool), normal(W, W, W)
    with pytest.raises(ValueError, match="activations of group 'b' have shape"):
        cbopt.observe(fn, units, where=lambda p, x: mask)(PARAMS, x)
    with pytest.raises(ValueError, match=r"no mask for \['b'\]"):
        cbopt.observe(fn, units, where=lambda p, x: {"a": mask})(PARAMS, x)
    with pytest.raises(ValueError, match="'aa', which is no group"):
        cbopt.observe(fn, units, where=lambda p, x: {"aa": mask})(PARAMS, x)
    _, stats = cbopt.observe(fn, units, where=lambda p, x: {"a": mask, "b": None})(PARAMS, x)
    assert_stats_of(stats["a"], hidden(x[mask]))
    assert_stats_of(stats["b"], mlp(PARAMS, x).mean(1))


def test_under_vmap_and_scan_with_one_trace():
    calls = []

    def loss(p, x, *, mode):
        calls.append(mode)
        return mlp(p, x).sum(), {"mode": mode}

    def step(p, x):
        _, (aux, stats) = jax.grad(cbopt.observe(loss, UNITS, True), has_aux=True)(p, x, mode=1)
        assert aux == {"mode": 1}
        return p, stats["a"]

    xs = normal(2, 3, W, W)
    run = jax.jit(jax.vmap(lambda xs: jax.lax.scan(step, PARAMS, xs)[1]))
    for x in (xs, -xs):
        assert_stats_of(run(x), np.moveaxis(hidden(x), 2, 0))
    assert calls == [1]


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_remat_saves_what_it_did_and_the_forward_pass_runs_once(policy):
    def loss(p, x):
        return jax.checkpoint(mlp, policy=policy)(p, x).sum()

    def saved(fn):
        backward = jax.vjp(lambda p: fn(p, normal(7, W)), PARAMS)[1]
        return sorted(leaf.shape for leaf in jax.tree.leaves(backward))

    observed = cbopt.observe(loss, UNITS)
    assert saved(lambda p, x: observed(p, x)[0]) == saved(loss)
    assert str(jax.make_jaxpr(observed)(PARAMS, X)).count("dot_general") == 2


def nnx_model():
    rngs = nnx.Rngs(0)
    first, last = nnx.Linear(W, W, rngs=rngs), nnx.Linear(W, W, rngs=rngs)
    return nnx.Sequential(first, nnx.BatchNorm(W, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), last)


@pytest.mark.slow
def test_nnx_state_is_written_back_for_every_argument():
    def loss(model, other, rngs):
        return (model(X) * other(X + rngs.normal((W, W)))).sum()

    plain, observed = ((nnx_model(), nnx_model(), nnx.Rngs(1)) for _ in range(2))
    units = cbopt.find_units(loss, *observed)
    step = nnx.jit(nnx.value_and_grad(cbopt.observe(loss, units), has_aux=True))
    plain_step = nnx.jit(nnx.value_and_grad(loss))
    for _ in range(2):
        np.testing.assert_allclose(step(*observed)[0][0], plain_step(*plain)[0], rtol=1e-5)
    np.testing.assert_allclose(cbopt.observe(loss, units)(*observed)[0], loss(*plain), rtol=1e-5)
    changing = nnx.Any(nnx.BatchStat, nnx.RngCount)
    states = (jax.tree.leaves(nnx.state(args, changing)) for args in (observed, plain))
    for a, b in zip(*states, strict=True):
        assert a.any()
        np.testing.assert_allclose(a, b, rtol=1e-5)


@pytest.mark.slow
def test_weights_that_nnx_transformations_hand_back_are_still_followed():
    case = ZOO["nnx_scanned_blocks"]()

    def twice(model, x):
        x = nnx.cond(x[0, 0] < 9, case.fn, lambda model, x: x, model, x)
        return case.fn(model, case.fn(model, x))

    model = nnx.clone(case.params)
    units = cbopt.find_units(twice, model, X)
    assert units == case.groups
    assert (cbopt.observe(twice, units)(model, X)[1]["up/kernel"].count == 3 * W).all()


def test_nnx_changes_that_cannot_be_written_back_are_errors():
    def sowing(model):
        model.y = nnx.Intermediate(model(X))

    units, outer = group("layers/0/kernel:1", "layers/3/kernel:0"), nnx_model()
    with pytest.raises(ValueError, match="as sow"):
        cbopt.observe(sowing, units)(nnx_model())
    with pytest.raises(Exception, match="different trace level"):
        cbopt.observe(lambda model: model(outer(X)), units)(nnx_model())


@pytest.mark.parametrize(
    ("fn", "units", "message"),
    [
        (reading(lambda h, w: (h[..., None] * w).sum(1)), UNITS, "lost at `reduce_sum`"),
        (lambda p, x: mlp(PARAMS, x), UNITS, "does not take them from its first argument"),
        (mlp, group("a:1", "b:1"), "along the declared axis"),
        (mlp, group("a:1", "bb:0"), "no leaf 'bb'. The nearest paths are 'b'"),
    ],
)
def test_a_group_without_a_tap_is_an_error(fn, units, message):
    with pytest.raises(ValueError, match=message):
        cbopt.observe(fn, units)(PARAMS, X)


def test_arrays_in_an_object_that_is_no_pytree_are_an_error():
    with pytest.raises(ValueError, match="inside a SimpleNamespace, which is no pytree"):
        cbopt.observe(lambda p, x: SimpleNamespace(y=mlp(p, x)), UNITS)(PARAMS, X)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["plain", "branch", "scan over examples", "remat"])
def test_under_strict_promotion(route):
    params, x = jax.tree.map(lambda w: w.astype(jnp.bfloat16), (PARAMS, X))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        units = cbopt.find_units(ROUTES[route], params, x)
        where = None if "scan" in route else lambda p, x: jnp.arange(W)
        _, stats = cbopt.observe(ROUTES[route], units, where=where)(params, x)
        by_hand = cbopt.activation_stats(x, where=jnp.arange(W)[:, None])
    assert stats["a"].count.tolist() == [W - bool(where)] * W
    assert by_hand.count.tolist() == [W - 1] * W


def test_bad_arguments():
    with pytest.raises(ValueError, match="a function and then the units"):
        cbopt.observe(UNITS, mlp)
    with pytest.raises(ValueError, match="where must be a function"):
        cbopt.observe(mlp, UNITS, where=X > 0)
    with pytest.raises(ValueError, match="must return a pair"):
        cbopt.observe(mlp, UNITS, has_aux=True)(PARAMS, X)
    with pytest.raises(ValueError, match="by position"):
        cbopt.observe(mlp, UNITS)(p=PARAMS, x=X)


@pytest.mark.slow
def test_on_meshes():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-m", "tests.units.on_meshes"], env=environment, check=True)


def test_experts_are_summed_in_a_fixed_order_and_keep_a_nan_to_themselves():
    params = {"up": jnp.ones((3, 2, 4)), "down": jnp.ones((3, 4, 1))}
    x, chosen = jnp.array([[1, 2], [3, 4], [5, np.nan], [7, 8]]), jnp.array([0, 2, 1, 0])

    def model(p, x, chosen):
        h = jax.nn.relu(jnp.einsum("bi,bih->bh", x, p["up"][chosen]))
        return jnp.einsum("bh,bho->bo", h, p["down"][chosen])

    observed = jax.jit(cbopt.observe(model, cbopt.find_units(model, params, x, chosen)))
    assert "scatter" not in observed.lower(params, x, chosen).as_text()
    sums = observed(params, x, chosen)[1]["up"].sum
    np.testing.assert_array_equal(sums, np.tile([[18], [np.nan], [7]], 4))
