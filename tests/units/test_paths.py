import equinox as eqx
import flax.linen as nn
import jax
import pytest
from flax import nnx

from cbopt._core.paths import leaf_paths, leaves_by_path, replace_leaves


def test_containers_are_spelled_alike():
    assert leaf_paths({"a": [1, (2, None)], "b": {3: 4}}) == ["a/0", "a/1/0", "b/3"]


def test_boxes_are_stripped_by_type_and_not_by_name():
    tree = {"boxed": nn.Partitioned(1, ("x",)), "plain": {"value": 2}}
    assert leaves_by_path(tree) == {"boxed": 1, "plain/value": 2}
    assert replace_leaves(tree, {"boxed": 5})["boxed"] == nn.Partitioned(5, ("x",))


def test_an_nnx_model_has_the_paths_of_its_state():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    for tree in (model, nnx.state(model), nnx.to_pure_dict(nnx.state(model))):
        assert sorted(leaf_paths(tree)) == ["layers/0/bias", "layers/0/kernel"]


def test_an_equinox_model():
    model = eqx.nn.MLP(2, 2, 2, 0, key=jax.random.key(0))
    assert leaf_paths(eqx.filter(model, eqx.is_array)) == ["layers/0/weight", "layers/0/bias"]


def test_two_leaves_with_one_path_are_refused():
    with pytest.raises(ValueError, match="Two leaves"):
        leaves_by_path({"a/b": 1, "a": {"b": 2}})
