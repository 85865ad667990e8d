"""`probe` gives the measures that numpy gives on activations captured by hand."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbopt
from cbopt.health import batches

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X = RNG.normal(size=(300, 6)).astype("f4")


def normal(*shape):
    return RNG.normal(size=shape).astype("f4") / shape[-2] ** 0.5


def by_hand(h, weight):
    h, magnitude = np.array(h, float), np.abs(h).mean(0)
    shares = np.linalg.svd(h, compute_uv=False)
    shares = shares[shares > 0] / shares.sum()
    return {
        "dormant": np.mean(magnitude / magnitude.mean() <= 0.025),
        "dead": np.mean(~h.any(0)),
        "saturated": np.mean(((np.abs(h) >= 0.99) & (np.abs(h) <= 1)).mean(0) >= 0.9),
        "rank": np.exp(-np.sum(shares * np.log(shares))),
        "weight_size": np.sqrt(np.mean(np.square(weight))),
    }


def assert_measures(found, expected):
    assert {key: float(found[key]) for key in expected} == pytest.approx(
        jax.tree.map(float, expected), rel=0.02
    )


def mlp(activation):
    return lambda p, x: activation(x @ p["w"] + p["b"]) @ p["out"]


PARAMS = {"w": normal(6, 8), "b": np.float32([-50, -9, -9, 50, 0, 0, 0, 0]), "out": normal(8, 3)}


@pytest.mark.parametrize(
    ("activation", "share", "expected"),
    [(jax.nn.relu, "dead", 3 / 8), (jax.nn.swish, "dormant", 3 / 8), (jnp.tanh, "saturated", 0.5)],
)
def test_measures(activation, share, expected):
    params = PARAMS | {"b": PARAMS["b"] * np.float32([1, 1, 1, 0.2, 1, 1, 1, 1])}
    health = cbopt.probe(mlp(activation), params, X, batch_size=128)
    assert_measures(
        health.layers["w"], by_hand(activation(X @ params["w"] + params["b"]), params["w"])
    )
    assert health.layers["w"][share] == expected
    y = mlp(activation)(params, X)
    outputs = {
        "size": np.sqrt(np.mean(y**2)),
        "saturated": np.mean(jax.nn.softmax(y).max(1) > 0.99),
    }
    assert_measures(health.outputs["output"], outputs)


def test_each_member_of_an_ensemble_is_measured_apart():
    members = [PARAMS, PARAMS | {"b": np.zeros(8, "f4"), "w": 3 * PARAMS["w"]}]
    stacked = jax.tree.map(lambda *x: np.stack(x), *members)
    scalars = cbopt.probe(jax.vmap(mlp(jax.nn.relu), (0, None)), stacked, X).scalars()
    for index, p in enumerate(members):
        expected = by_hand(jax.nn.relu(X @ p["w"] + p["b"]), p["w"])
        assert_measures(scalars, {f"w[{index}]/{key}": x for key, x in expected.items()})


def test_scanned_layers_and_the_residual_stream():
    params = {
        "in": normal(6, 5),
        "up": normal(3, 5, 8),
        "down": normal(3, 8, 5),
        "out": normal(5, 2),
    }

    def model(p, x):
        def block(x, w):
            return x + jax.nn.relu(x @ w[0]) @ w[1], None

        return jax.lax.scan(block, x @ p["in"], (p["up"], p["down"]))[0] @ p["out"]

    health, x = cbopt.probe(model, params, X), X @ params["in"]
    for layer in range(3):
        h = np.maximum(x @ params["up"][layer], 0)
        assert_measures(
            {k: v[layer] for k, v in health.layers["up"].items()}, by_hand(h, params["up"][layer])
        )
        x = x + h @ params["down"][layer]
    assert_measures(health.layers["in"], by_hand(x, params["in"]))
    assert list(health.layers) == ["down", "in", "out", "up"]
    assert "rank" in health.layers["down"] and list(health.layers["out"]) == ["weight_size"]


def test_a_series_from_scan_logs_prints_and_plots():
    model = mlp(jax.nn.relu)

    def at(scale):
        grown = PARAMS | {"w": scale * PARAMS["w"], "b": PARAMS["b"] - 20 * (scale - 1)}
        return cbopt.probe(model, grown, X, earlier=PARAMS)

    series = jax.lax.map(at, jnp.array([1.0, 4.0]))
    np.testing.assert_allclose(series.scalars()["w/weight_growth"], [1, 4], rtol=1e-5)
    assert series.losing_plasticity and "4.00×" in repr(series) and "plastic" in series.verdict
    assert "<td>4.00×</td>" in series._repr_html_()
    dead = series.plot(steps=[0, 100]).axes[1].lines[0]
    assert (list(dead.get_xdata()), list(dead.get_ydata())) == ([0, 100], [3 / 8, 1])
    assert [bar.get_width() for bar in series._series()[0].plot().axes[1].patches] == [3 / 8]


@pytest.mark.slow
def test_the_direct_test_tells_a_dead_network_from_a_fresh_one():
    fresh = {"w": normal(6, 256), "b": np.zeros(256, "f4"), "out": normal(256, 1)}
    dead = cbopt.probe(mlp(jax.nn.relu), fresh | {"b": fresh["b"] - 99}, X, fresh=fresh)
    assert dead.refit["unfitted"] == pytest.approx(1) and dead.refit["unfitted_fresh"] < 0.6
    assert dead.losing_plasticity
    assert not cbopt.probe(mlp(jax.nn.relu), fresh, X, fresh=fresh, earlier=fresh).losing_plasticity


def test_values_that_are_not_finite_are_left_out_and_named():
    model, x = mlp(jax.nn.relu), X.copy()
    x[0, 0] = np.nan
    params = PARAMS | {"b": np.float32([-50] * 7 + [0])}
    health = cbopt.probe(model, params, x, fresh=PARAMS)
    clean = by_hand(np.maximum(X[1:] @ params["w"] + params["b"], 0), params["w"])
    assert_measures(health.layers["w"], clean | {"dead": 7 / 8, "nonfinite": 1 / 300})
    assert health.losing_plasticity and health.verdict.startswith("0.333% of the values")
    assert np.isfinite([*health.scalars().values()]).all()
    diverged = cbopt.probe(model, PARAMS | {"b": PARAMS["b"] * np.nan}, X)
    assert "diverged" in diverged.verdict and np.isnan(diverged.layers["w"]["dead"])


def test_masked_logits_do_not_count():
    def model(p, x):
        return jnp.concatenate([mlp(jax.nn.relu)(p, x), jnp.tile(masks, (len(x), 1))], -1)

    masks, params = jnp.array([-jnp.inf, -1e9, -1e4]), PARAMS | {"b": np.zeros(8, "f4")}
    health = cbopt.probe(model, params, X, fresh=params)
    size = np.sqrt(np.mean(mlp(jax.nn.relu)(params, X) ** 2))
    assert_measures(health.outputs["output"], {"size": size, "nonfinite": 0})
    assert health.refit["unfitted"] < 0.95 and health.verdict.startswith("No clear sign")


@pytest.mark.slow
def test_masks_do_not_make_the_direct_test_easier():
    """Least squares on 24 fixed features fits 24/128 of 128 random targets."""
    rng = np.random.default_rng(1)
    x, params = rng.normal(size=(1024, 24)).astype("f4"), {"w": np.zeros((24, 16), "f4")}

    @jax.jit
    def fitted(allowed):
        policy = lambda p, x, allowed: jnp.where(allowed, x @ p["w"], -1e9)  # noqa: E731
        return 1 - cbopt.probe(policy, params, x, allowed, fresh=params).refit["unfitted"]

    for share in (1.0, 0.4):
        assert fitted(rng.random((1024, 16)) < share) == pytest.approx(24 / 128, abs=0.03)


@pytest.mark.parametrize(
    ("start", "end", "is_losing"), [(0.01, 1, False), (0, 9, True), (1, 9, True)]
)
def test_growth_counts_from_the_usual_size(start, end, is_losing):
    head = np.full((8, 3), 8**-0.5, "f4")
    earlier, now = (PARAMS | {"b": np.zeros(8, "f4"), "out": k * head} for k in (start, end))
    assert cbopt.probe(mlp(jnp.tanh), now, X, earlier=earlier).losing_plasticity == is_losing


@pytest.mark.parametrize(("growth", "is_losing"), [(1, False), (4, True)])
def test_a_fallen_rank_counts_once_the_weights_have_grown(growth, is_losing):
    # A large bias makes all examples alike, as when a language model has learnt letter counts.
    earlier = PARAMS | {"b": np.zeros(8, "f4")}
    now = earlier | {"b": np.full(8, 50, "f4"), "out": growth * PARAMS["out"]}
    health = cbopt.probe(mlp(jax.nn.relu), now, X, earlier=earlier)
    assert health.losing_plasticity == is_losing and "rank of w has fallen" in health.verdict


@pytest.mark.parametrize(("features", "is_losing"), [(16, False), (8, True)])
def test_a_wide_layer_may_keep_a_quarter_of_its_rank(features, is_losing):
    # Each unit copies one input, and each input that is read has equally many units.
    earlier = {"w": np.eye(64, dtype="f4"), "b": np.zeros(64, "f4"), "out": np.ones((64, 3), "f4")}
    now = earlier | {"w": 3 * earlier["w"][:, np.arange(64) % features]}
    health = cbopt.probe(mlp(jax.nn.leaky_relu), now, np.eye(64, dtype="f4"), earlier=earlier)
    assert health.layers["w"]["rank_kept"] == pytest.approx(features / 64, rel=0.01)
    assert health.losing_plasticity == is_losing


@pytest.mark.parametrize(
    ("copies", "off", "start"),
    [(1, 7, "The probe cannot tell"), (1, 8, "This network is"), (3, 7, "This network is")],
)
def test_it_cannot_tell_from_a_few_inputs_that_hardly_vary(copies, off, start):
    x = np.tile(X / X.std(0) - (X / X.std(0)).mean(0) + 3, copies)  # 1 / (1 + 3²) varies
    params = PARAMS | {
        "w": np.ones((6 * copies, 8), "f4"),
        "b": -999 * np.float32(np.arange(8) < off),
    }
    health = cbopt.probe(mlp(jax.nn.relu), params, x)
    assert health.verdict.startswith(start)
    cannot_tell = "(10% of their size varies)" in health.verdict
    assert health.losing_plasticity is (None if cannot_tell else True)


NEIGHBOURS = RNG.integers(0, len(X), (len(X), 2))
ADJACENCY = np.eye(len(X), dtype="f4")[NEIGHBOURS].sum(1)
MIXERS = {
    "adjacency": (lambda x, adjacency: adjacency @ x, [ADJACENCY]),
    "closure": (lambda x: x[NEIGHBOURS].sum(1), []),
    "neighbours": (lambda x, near: x[near].sum(1), [NEIGHBOURS]),
    "messages": (lambda x, to: jax.ops.segment_sum(x, to, len(x)), [NEIGHBOURS[:, 0]]),
    "attention": (lambda x: jax.nn.softmax(x @ x.T) @ x, []),
    "recurrence": (lambda x: jax.lax.scan(lambda h, x: (h + x, h), x[0] * 0, x)[1], []),
}


@pytest.mark.slow
@pytest.mark.parametrize(("mix", "others"), MIXERS.values(), ids=MIXERS)
def test_a_graph_or_a_sequence_is_not_cut(mix, others):
    def model(p, *args):
        return mlp(jax.nn.relu)(p, mix(*args))

    h = np.maximum(mix(jnp.asarray(X), *others) @ PARAMS["w"] + PARAMS["b"], 0)
    health = cbopt.probe(model, PARAMS, X, *others, batch_size=16)
    assert_measures(health.layers["w"], by_hand(h, PARAMS["w"]))
    assert not batches.are_separate(model, PARAMS, (X, *others))


def test_the_examples_of_a_transformer_are_separate():
    model = nn.Sequential([nn.Embed(9, 8), nn.Conv(8, 3), nn.MultiHeadAttention(2), nn.LayerNorm()])
    tokens = np.zeros((2, 5), int)
    assert batches.are_separate(model.apply, jax.eval_shape(model.init, KEY, tokens), (tokens,))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_batch():
    def temporaries(examples):
        shapes = {"w": (64, 4096), "b": (4096,), "out": (4096, 2)}
        params = {path: jax.ShapeDtypeStruct(shape, "f4") for path, shape in shapes.items()}
        program = jax.jit(lambda p, x: cbopt.probe(mlp(jax.nn.relu), p, x))
        lowered = program.lower(params, jax.ShapeDtypeStruct((examples, 64), "f4"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(1 << 18) < 1.1 * temporaries(1 << 12) < 2**28


@pytest.mark.slow
def test_model_libraries_and_a_folded_table():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(8, rngs=rngs)
    in_nnx = nnx.Sequential(
        nnx.Linear(6, 8, rngs=rngs), norm, nnx.relu, nnx.Linear(8, 2, rngs=rngs)
    )
    assert cbopt.probe(lambda m, x: m(x), in_nnx, X).layers["layers/0/kernel"]["dead"] == 0
    assert not norm.mean[...].any()
    in_equinox = eqx.nn.MLP(6, 2, 8, 1, key=KEY)
    health = cbopt.probe(lambda m, x: jax.vmap(m)(x), in_equinox, X, earlier=in_equinox)
    assert health.layers["layers/0/weight"]["rank_kept"] == 1
    deep = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=30)()
    table = repr(cbopt.probe(lambda p, x: deep.apply(p, x, None)[0], deep.init(KEY, X, None), X))
    assert "Dense_0/kernel[{0..29}]" in table and len(table.splitlines()) < 14


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + 0.1 * nn.Dense(6)(nn.gelu(nn.Dense(12)(x))), None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cbopt.probe(lambda p, x: x, PARAMS, X), "found no layer"),
        (lambda: cbopt.probe(PARAMS, mlp(jnp.tanh), X), "takes a function and then"),
        (lambda: cbopt.probe(mlp(jnp.tanh), PARAMS, X, earlier={"w": X}), "earlier needs an array"),
        (lambda: cbopt.diagnostics.dormant_share({"h": X}), "one group's.*summary"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
