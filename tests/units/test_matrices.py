import jax.numpy as jnp
import pytest

import cbopt
from cbopt import Matrix
from tests.units.zoo import ZOO, W
from tests.units.zoo.case import normal, weights

EXPERTS = {"a": Matrix(1, 2, stack=0), "b": Matrix(1, 2, stack=0, role="head")}
EXPECTED = {
    "plain_names_and_layouts_mislead": {
        "c": Matrix(1, 0),
        "a": Matrix(0, 1),
        "b": Matrix(1, 0, role="head"),
    },
    "plain_tied_embedding": dict.fromkeys("abc", Matrix(0, 1))
    | {"table": Matrix(0, 1, role="embedding")},
    "plain_scan_of_remat": dict.fromkeys("ab", Matrix(1, 2, stack=0)),
    "plain_ensemble_on_other_axes": {
        "a": Matrix(0, 1, stack=2),
        "b": Matrix(0, 2, stack=1, role="head"),
    },
    "plain_ensemble_of_convolutions": {
        "a": Matrix((2, 3), 1, stack=0),
        "b": Matrix((2, 3), 1, stack=0, role="head"),
    },
    "equinox_cnn_flattened": {
        "layers/0/weight": Matrix((1, 2, 3), 0),
        "layers/3/weight": Matrix((1, 2, 3), 0),
        "layers/6/weight": Matrix(1, 0, role="head"),
    },
    "linen_scanned_transformer": {
        f"params/layers/{name}/kernel": matrix
        for names, matrix in {
            "attn/key attn/query attn/value": Matrix(1, (2, 3), stack=0),
            "attn/out": Matrix((1, 2), 3, stack=0),
            "down gate up": Matrix(1, 2, stack=0),
        }.items()
        for name in names.split()
    },
    "gathered_experts_under_vmap": EXPERTS,
    "ragged_experts": EXPERTS | {"router": Matrix(0, 1)},
    "experts_gated_before_their_outputs": EXPERTS | {"router": Matrix(0, 1)},
    "noisy_weights": dict.fromkeys(["a", "a_sigma"], Matrix(0, 1))
    | dict.fromkeys(["b", "b_sigma"], Matrix(0, 1, role="head")),
    "adapters_merged_into_a_frozen_base": dict.fromkeys(["down", "up"], Matrix(0, 1))
    | dict.fromkeys(["torch_down", "torch_up"], Matrix(1, 0)),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EXPECTED)
def test_axes_and_roles(name):
    case = ZOO[name]()
    assert cbopt.find_matrices(case.fn, case.params, case.x) == EXPECTED[name]


def test_a_loss_has_the_same_head_and_short_axes_are_named():
    def loss(p, x):
        return jnp.mean((jnp.tanh(x[:, :1] @ p["a"]) @ p["b"]) ** 2)

    found = cbopt.find_matrices(loss, weights(a=(1, W), b=(W, 1)), normal(W, W))
    assert found == {"a": Matrix(0, 1), "b": Matrix(0, 1, role="head")}


def test_a_weight_that_is_not_understood_gets_a_warning():
    def fn(p, x):
        return x @ jnp.linalg.inv(p["a"]) @ p["b"]

    with pytest.warns(UserWarning, match="cannot tell how the model uses a"):
        assert list(cbopt.find_matrices(fn, weights(a=(W, W), b=(W, W)), normal(W, W))) == ["b"]
    with pytest.raises(ValueError, match="not from a closure"):
        cbopt.find_matrices(lambda p, x: x, weights(a=(W, W)), normal(W, W))
