"""`compare` trains every parameter and carries every running statistic, or refuses."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from tests.keeping.trials import TARGETS, by_hand, compare
from tests.marks import few

DECAYING = optax.adamw(0.05, weight_decay=1.0)
RUNNING_MEAN = sum(x.mean() / 2**age for age, x in enumerate(TARGETS[::-1], 1))


def test_every_float_of_a_plain_tree_is_trained_and_a_line_search_gets_its_values():
    def loss(tree, y):
        return (tree["params"]["w"] - 1) ** 2 + (tree["bias"] - 2) ** 2

    start = {"params": {"w": jnp.zeros(())}, "bias": 0.0}
    result = compare({"polyak": optax.polyak_sgd()}, init=lambda key: start, loss=loss, seeds=1)
    assert result.summary["polyak"]["held_out"] == pytest.approx(5 / 4**12, rel=0.01)
    assert "One seed cannot" in result.table()


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(x)
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(8)(x))))


def in_linen():
    def loss(variables, x, key):
        y, state = Normed().apply(variables, x, True, mutable="batch_stats", rngs={"dropout": key})
        return jnp.mean((y - 1) ** 2), state

    mean = lambda variables, x: variables["batch_stats"]["BatchNorm_0"]["mean"].mean()  # noqa: E731
    return lambda key: Normed().init(key, jnp.ones((1, 2)), False), loss, mean


def in_nnx():
    def init(key):
        rngs = nnx.Rngs(key)
        norm, drop = nnx.BatchNorm(2, momentum=0.5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        layers = nnx.Linear(2, 8, rngs=rngs), nnx.relu, drop, nnx.Linear(8, 1, rngs=rngs)
        return nnx.Sequential(norm, *layers)

    return init, lambda m, x: jnp.mean((m(x) - 1) ** 2), lambda m, x: m.layers[0].mean[...].mean()


def in_equinox():
    class Model(eqx.Module):
        mlp: eqx.nn.MLP
        index: eqx.nn.StateIndex

        def __init__(self, key):
            self.mlp, self.index = eqx.nn.MLP(2, 1, 8, 1, key=key), eqx.nn.StateIndex(jnp.zeros(()))

    def loss(both, x):
        model, state = both
        state = state.set(model.index, (state.get(model.index) + x.mean()) / 2)
        return jnp.mean((jax.vmap(model.mlp)(x) - 1) ** 2), (None, state)

    return eqx.nn.make_with_state(Model), loss, lambda both, x: both[1].get(both[0].index)


def as_plain_tree():
    def loss(tree, x):
        return jnp.mean((tree["w"] - 1) ** 2), {"mean": (tree["mean"] + x.mean()) / 2}

    return lambda key: {"w": jnp.zeros(2), "mean": 0.0}, loss, lambda tree, x: tree["mean"]


def with_a_head(library):
    """Its model in a dict, beside a plain parameter."""

    def nested():
        init, loss, mean = library()

        def total(model, x, key):
            result = loss(model["net"], x, *[key][: library is in_linen])
            value, state = result if isinstance(result, tuple) else (result, None)
            return value + 9 * (model["head"] - 0.3) ** 2, {"net": state}

        return lambda key: {"net": init(key), "head": 0.0}, total, lambda m, x: mean(m["net"], x)

    return nested


def trained(init, loss, mean, tx=DECAYING, **options):
    scores = {"loss": loss, "mean": mean}
    options |= {"score": scores, "higher_is_better": False, "held_out": {"x": TARGETS[-1]}}
    return compare({"tx": tx}, init=init, loss=loss, seeds=1, **options)


@pytest.mark.parametrize(
    "library", few([as_plain_tree, with_a_head(in_nnx), with_a_head(in_linen)], 2)
)
def test_a_tree_of_anything_trains_and_keeps_its_state(library):
    result = trained(*library())
    curve = result.held_out["tx"]["x"][0]
    assert curve[-1] < curve[0] / 2
    assert result.scores["mean"].summary["tx"]["held_out"] == pytest.approx(RUNNING_MEAN, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("library", few([in_linen, in_nnx, in_equinox]))
def test_models_have_units_an_average_and_a_checkpoint(library, tmp_path):
    init, loss, mean = library()
    key = jax.random.key(0)
    alone = lambda model, x: jax.tree.leaves(loss(model, x, *[key][: library is in_linen]))[0]  # noqa: E731
    units = cbopt.find_units(alone, init(key), TARGETS[0])

    def tx(key):
        return cbopt.average(cbopt.continual_backprop(DECAYING, units, key=key), horizon=2)

    for steps in (7, 12):
        result = trained(init, loss, mean, tx, units=units, steps=steps, checkpoint=tmp_path)
    curve = result.held_out["tx"]["x"][0]
    assert curve[-1] < curve[0] / 2
    assert result.scores["mean"].summary["tx"]["held_out"] == pytest.approx(RUNNING_MEAN, rel=1e-5)


def test_an_average_is_scored_with_running_statistics_of_its_own():
    def init(key):
        return {"w": jax.random.normal(key, (2,)) / 10, "activity": 0.0}

    def loss(tree, y):
        return jnp.mean((tree["w"] - y) ** 2), {"activity": (tree["activity"] + tree["w"][0]) / 2}

    result = trained(init, loss, lambda tree, y: tree["activity"], cbopt.average(optax.sgd(0.5)))
    path = by_hand(0, 0.5, TARGETS)[0][1:, 0]
    expected = (path.cumsum() / np.arange(1, 13)) @ 0.5 ** np.arange(12, 0, -1)
    assert result.scores["mean"].summary["tx"]["held_out"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_standardizer_in_the_model_is_carried_and_never_trained():
    def init(key):
        return {"w": jnp.ones(2), "scaler": cbopt.standardizer(TARGETS[0], horizon=48)}

    def loss(model, y):
        scaled, scaler = model["scaler"].update(y)
        return jnp.mean((model["w"] - scaled) ** 2), {"scaler": scaler}

    result = trained(init, loss, lambda model, y: model["scaler"].mean[0])
    found = result.scores["mean"].summary["tx"]["held_out"]
    scaler = cbopt.standardizer(TARGETS[0], horizon=48)
    scaler, _ = jax.lax.scan(lambda scaler, y: scaler.update(y)[::-1], scaler, TARGETS)
    assert found == pytest.approx(float(scaler.mean[0]), abs=1e-6)


VARIABLES = {"params": {"w": 0.0}, "batch_stats": {"mean": 1.0}, "other": {"b": 1.0}}


def reading(*names, state=lambda variables: None):
    def loss(variables, y):
        values = (x for name in names for x in variables[name].values())
        return (variables["params"]["w"] - sum(values)) ** 2, state(variables)

    return loss


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (reading("other"), "'other/b' stands beside linen's 'params'"),
        (reading(), "running statistic 'batch_stats/mean'"),
        (reading(state=lambda v: {"params": {"w": v["params"]["w"] + 1}}), "new 'params/w'"),
        (reading(state=lambda v: {"batch_stats": {"mean": jnp.ones(2)}}), "keep its shape"),
    ],
)
def test_what_would_be_dropped_is_refused(loss, words):
    with pytest.raises(ValueError, match=words):
        trained(lambda key: VARIABLES, loss, lambda variables, y: variables["batch_stats"]["mean"])


def test_frozen_statistics_and_a_collection_that_is_returned_stay_as_they_are():
    loss = reading(
        "batch_stats", "other", state=lambda v: {"other": v["other"], "params": v["params"]}
    )
    fixed = lambda v, y: v["batch_stats"]["mean"] + v["other"]["b"]  # noqa: E731
    result = trained(lambda key: VARIABLES, loss, fixed, optax.sgd(0.1))
    assert result.summary["tx"]["held_out"] == pytest.approx(4 * 0.8**24, rel=1e-4)
    assert result.scores["mean"].summary["tx"]["held_out"] == 2
