"""`by_path`."""

import re

import jax.numpy as jnp
import optax
import pytest

import cbopt
from cbopt._core.paths import leaves_by_path
from tests.optimizers.cases import each_route, run

ONE = jnp.ones(())
PARAMS = {"layers": [{"kernel": ONE, "bias": ONE}, {"kernel": ONE, "bias": ONE}], "head": ONE}


@each_route
def test_the_last_match_wins(route):
    groups = {
        "*": cbopt.sgd(0.5),
        re.compile(r"/1/"): optax.sgd(0.25),
        ("*/1/bias", "head"): optax.set_to_zero(),
    }
    new, _ = run(cbopt.by_path(groups), PARAMS, [PARAMS], route)
    assert leaves_by_path(new) == {
        "head": 1,
        "layers/0/bias": 0.5,
        "layers/0/kernel": 0.5,
        "layers/1/bias": 1,
        "layers/1/kernel": 0.75,
    }


@each_route
def test_each_group_clips_on_its_own(route):
    tx = cbopt.by_path(
        {"*": cbopt.sgd(1.0, clip=optax.clip_by_global_norm(1.0)), "head": cbopt.sgd(1.0)}
    )
    new, _ = run(tx, PARAMS, [PARAMS], route)
    assert new["head"] == 0 and new["layers"][0]["bias"] == 0.5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["layers/*"], "No pattern of by_path matches the parameter 'head'"),
        (["*", "bias"], "'bias' matches no parameter"),
        (["head", "*"], "'head' gets no parameter"),
        ([3], "must be a glob"),
        ([], "must be a dict"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(ValueError, match=message):
        cbopt.by_path(dict.fromkeys(keys, cbopt.sgd(0.1))).init(PARAMS)
