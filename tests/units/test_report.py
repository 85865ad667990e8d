"""What `FoundUnits` prints, and how groups are selected from it."""

# ruff: noqa: E501

import pickle

import jax
import jax.numpy as jnp
import pytest

import cbopt
from tests.units.zoo import W
from tests.units.zoo.case import normal, weights


def model(p, tokens):
    x = p["table"][tokens]
    for block in p["blocks"]:
        q, k, v = jnp.split((x @ block["qkv"]).reshape(W, 6, 2), 3, 1)
        x = x + jax.nn.dot_product_attention(q, k, v).reshape(W, W) @ block["o"]
    return jax.nn.standardize(jnp.sort(x @ p["sorted"]) @ p["normed"]) @ p["out"]


def find():
    params = weights(table=(9, W), sorted=(W, W), normed=(W, 8), out=(8, 9))
    params["blocks"] = [weights(qkv=(W, 3 * W), o=(W, W))] * 12
    return cbopt.find_units(model, params, jnp.arange(W))


@pytest.fixture(scope="module")
def found():
    return find()


def test_the_table(found):
    # 12 × 12 features of attention and 8 normed ones are covered, and 4 sorted ones are not.
    assert found.coverage == 152 / 156
    assert str(found).splitlines() == [
        "group               kind    size             exact  role      tensor              axis",
        "blocks/{0..11}/qkv  head    2 in each of 12  yes    incoming  blocks/{0..11}/qkv  1, block=2",
        "                                                    outgoing  blocks/{0..11}/o    0, block=2",
        "normed              neuron  8                no     incoming  normed              1",
        "                                                    outgoing  out                 0",
        "",
        "13 groups, 32 units: 8 neurons, 24 heads",
        "covered: 97.4% of the 156 hidden features outside residual streams",
        "",
        "left out, because it writes to a residual stream:",
        "  blocks/{0..11}/o",
        "left out, because it reaches an output:",
        "  out",
        "left out, because it is ranked, as a router's scores are (`sort`):",
        "  sorted",
        "left out, because it is looked up by index, as an embedding table is:",
        "  table",
    ]  # fmt: skip


def test_selection(found):
    assert list(found.without(kind="head")) == list(found.only(kind="neuron")) == ["normed"]
    assert found.only(kind=["neuron", "head"]) == found.without() == found
    assert list(found.only("*/1?/*", "normed", kind="head")) == ["blocks/10/qkv", "blocks/11/qkv"]
    assert len(found.without("blocks/1*", "normed", kind="head")) == 10
    assert found.only("normed").coverage == 8 / 156
    assert "blocks/{0,2..9}/qkv" in str(found.without("blocks/1*"))
    with pytest.raises(ValueError, match="For a kind, pass kind='head'"):
        found.without("head")
    with pytest.raises(ValueError, match="kind must be"):
        found.only(kind="heads")


def test_as_a_static_argument(found):
    traces = []

    @jax.jit(static_argnums=0)
    def scaled(units, x):
        traces.append(len(units))
        return len(units) * x

    for units in (found, find(), pickle.loads(pickle.dumps(found)), found.without("normed")):
        scaled(units, normal(W))
    assert traces == [13, 12]
