"""A weight's layout and role: the tree's answer is the model's, and every method goes by it."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Matrix
from cbopt._core.paths import leaves_by_path
from cbopt._core.tree_reading import read_tree
from cbopt.suite.networks import MLP, ConvNet, Transformer
from tests.contract import assert_close, random_like

KEY = jax.random.key(0)
TOKENS = jnp.zeros((2, 5), int)


def linen(*layers):
    model = nn.Sequential([nn.Embed(9, 8), *layers, nn.Dense(3)])
    return model.apply, jax.eval_shape(model.init, KEY, TOKENS), TOKENS


def scanned():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(8)(nn.MultiHeadAttention(2)(nn.LayerNorm()(x))), None

    blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    return linen(lambda x: (x, None), blocks, lambda x, _: x)


def equinox():
    def layers():
        convs = [eqx.nn.Conv1d(8, 8, 2, groups=groups, key=KEY) for groups in (1, 8)]
        ends = eqx.nn.LayerNorm(8), eqx.nn.Linear(8, 16, key=KEY), eqx.nn.Linear(16, 3, key=KEY)
        return [eqx.nn.Embedding(9, 8, key=KEY), *convs, *ends]

    def apply(m, tokens):
        return m[5](jnp.tanh(m[4](m[3](m[2](m[1](jax.vmap(m[0])(tokens).T)).mean(1)))))

    return apply, eqx.filter_eval_shape(layers), TOKENS[0]


MODELS = {
    "attention": lambda: linen(nn.MultiHeadAttention(2), nn.Conv(6, (3,)), nn.LayerNorm()),
    "scanned": scanned,
    "equinox": equinox,
}


def drawn(shapes):
    return random_like(jax.tree.map(lambda s: np.zeros(s.shape, "f4"), shapes))


def stepped(tx, params, grads=None):
    grads = optax.tree.zeros_like(params) if grads is None else grads
    return jax.jit(lambda p: cbopt.step(tx, p, tx.init(p), grads)[0])(params)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_tree_shows_what_the_model_does(name):
    def axes(matrices):
        return {p: (m.inputs, m.outputs, m.stack, m.role == "embedding") for p, m in matrices}

    fn, shapes, x = MODELS[name]()
    shown, matrices = read_tree(shapes), cbopt.find_matrices(fn, shapes, x)
    assert not any(own.doubts for own in shown.values())
    assert axes((p, own.matrix) for p, own in shown.items() if own.matrix) == axes(matrices.items())
    params = drawn(shapes)
    by_model = stepped(cbopt.clip_weights(optax.sgd(0.0), kappa=1.0, matrices=matrices), params)
    assert_close(stepped(cbopt.clip_weights(optax.sgd(0.0), kappa=1.0), params), by_model)
    for tx in (cbopt.muon(0.1), cbopt.regularize_spectrum(optax.sgd(0.0), key=KEY)):
        with pytest.raises(ValueError, match=r"matrices=cbopt\.find_matrices"):
            tx.init(params)


@pytest.mark.parametrize(
    ("network", "x", "head", "tables"),
    [
        (MLP((3, 4, 4, 2), norm=True), jnp.ones((2, 3)), "2", set()),
        (ConvNet(8, 3), jnp.ones((2, 64)), "3", set()),
        (Transformer(9, 5, 8), TOKENS, "head", {"tokens"}),
    ],
)
def test_roles_in_the_suites_networks(network, x, head, tables):
    shapes = jax.eval_shape(network.init, KEY)
    found = cbopt.find_matrices(lambda p, x: network.apply(p, x)[0], shapes, x)
    roles = {path: "hidden" for path in leaves_by_path(shapes) if path.endswith("kernel")}
    roles[f"{head}/kernel"] = "head"
    assert {p: m.role for p, m in found.items()} == roles | dict.fromkeys(tables, "embedding")


@pytest.mark.parametrize(
    "rows",
    [
        lambda table, tokens: table[tokens],
        lambda table, tokens: jax.nn.one_hot(tokens, 9) @ table,
        lambda table, tokens: jnp.einsum("vd,btv->btd", table, jnp.eye(9)[tokens]),
        lambda table, tokens: (jax.nn.one_hot(tokens, 9) * (tokens > 0)[..., None]) @ table,
        lambda table, tokens: jnp.where(tokens[..., None] == jnp.arange(9), 1.0, 0.0) @ table,
        lambda table, tokens: jnp.zeros((2, 9)).at[jnp.arange(2), tokens[:, 0]].set(1) @ table,
    ],
)
def test_a_table_is_an_embedding_however_its_rows_are_picked(rows):
    params = {"a": jnp.ones((9, 4)), "b": jnp.ones((4, 2))}
    found = cbopt.find_matrices(lambda p, x: jnp.tanh(rows(p["a"], x)) @ p["b"], params, TOKENS)
    assert found == {"a": Matrix(0, 1, role="embedding"), "b": Matrix(0, 1, role="head")}


def test_masked_data_is_no_lookup():
    def model(p, x):
        kept = x[:, :1] == 1
        return jnp.tanh((x * kept) @ p["a"] + jnp.where(x == 1, x, 0) @ p["b"]) @ p["c"]

    found = cbopt.find_matrices(model, dict.fromkeys("abc", jnp.ones((4, 4))), jnp.ones((2, 4)))
    assert [matrix.role for matrix in found.values()] == ["hidden", "hidden", "head"]


@pytest.mark.parametrize("features", [8, 16])
def test_depthwise_filters_are_a_stack_that_muon_leaves_to_adamw(features):
    fn, shapes, x = linen(nn.Conv(features, (4,), feature_group_count=8), nn.silu)
    matrices, path = cbopt.find_matrices(fn, shapes, x), "params/layers_1/kernel"
    assert matrices[path] == Matrix(0, 1, stack=2)
    assert path in leaves_by_path(
        jax.eval_shape(cbopt.muon(0.1, matrices=matrices).init, shapes).nu
    )


def test_clipping_spares_tables_norms_and_fresh_layers():
    layer = {"kernel": jnp.zeros((16, 4)), "scale": jnp.ones(4), "offset": jnp.ones(4)}
    params = [{"embedding": jnp.ones((99, 4))}, layer, eqx.nn.Linear(4, 512, key=KEY)]
    assert_close(stepped(cbopt.clip_weights(optax.sgd(0.0), kappa=1.0), params), params)


def test_what_the_tree_does_not_show_is_refused():
    sgd, params = optax.sgd(0.0), {"tokens": jnp.ones((9, 4))}
    for tx in (cbopt.clip_weights(sgd, kappa=3.0), cbopt.regularize_spectrum(sgd, key=KEY)):
        with pytest.raises(ValueError, match=r"(?s)'tokens' may be .* an embedding.*matrices="):
            tx.init(params)
    with pytest.raises(ValueError, match=r"spare the output layer.*matrices="):
        cbopt.normalize_and_project(sgd)


def test_projection_and_penalty_spare_the_tables_that_the_tree_shows():
    params = random_like({"embedding": jnp.zeros((9, 4)), "kernel": jnp.zeros((4, 3))})
    for tx in (
        cbopt.normalize_and_project(optax.sgd(0.5), mask=True),
        cbopt.regularize_spectrum(optax.sgd(0.5), key=KEY, strength=0.1),
    ):
        new = stepped(tx, params, params)
        assert_close(new["embedding"], params["embedding"] / 2)
        assert not np.allclose(new["kernel"], params["kernel"] / 2, atol=0.01)


def test_the_penalty_knows_trained_scales_and_is_the_same_for_a_stack():
    rng = np.random.default_rng(0)
    noise = np.float32(0.02 * rng.normal(size=(3, 4)))
    vectors = {"scale": 0.3 + noise, "g": 1 + noise, "bias": 0.8 + noise, "gain": noise}
    params = vectors | {"w": np.ones((3, 4, 4), "f4"), "places": np.ones((5, 4), "f4")}
    tx = cbopt.regularize_spectrum(
        optax.sgd(1.0), key=KEY, strength=0.1, matrices={"w": Matrix(1, 2, stack=0)}
    )
    new = stepped(tx, params)
    for name, x in vectors.items():
        factor = x**2 - 1 if name in ("scale", "g") else np.sum(x**2, 1, keepdims=True)
        assert_close(new[name], x - 0.4 * factor * x)
    assert_close(new["places"], params["places"])
