"""The standardizer gives numpy's means and spreads, and sane values for awkward columns."""

import pickle
from pathlib import Path

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbopt
from tests import contract
from tests.marks import few

NOISE = np.random.default_rng(0).normal(size=4000)


def with_value(column, rows, value):
    column = np.array(column, float)
    column[rows] = value
    return column


COLUMNS = {
    "ordinary": 1000 + 5 * NOISE,
    "huge": 1e30 * NOISE,
    "tiny": 1e-30 * NOISE,
    "timestamp": 1.7e9 + 60 * np.arange(4000),
    "gaps": with_value(with_value(3 + NOISE, slice(0, None, 3), np.nan), 500, np.inf),
    "constant": np.full(4000, 0.1),
    "absent": np.full(4000, np.nan),
    "rare": with_value(np.zeros(4000), [1500, 3900], 1),
    "sparse target": with_value(np.zeros(4000), slice(0, None, 100), 5000),
    "outlier first": with_value(NOISE, 0, 1e30),
    "outlier second": with_value(NOISE, 1, -1e30),
    "outlier later": with_value(NOISE, 2000, 3e38),
    "outlier while constant": with_value(with_value(NOISE, slice(100), 0), 50, 1e30),
    "jump": NOISE + 1e4 * (np.arange(4000) >= 100),
}
TABLE = np.stack(list(COLUMNS.values()), 1).astype("f4")


@jax.jit
def run(batches, horizon):
    scaler = cbopt.standardizer(batches[0], horizon=horizon)
    return jax.lax.scan(lambda scaler, x: scaler.update(x)[::-1], scaler, batches)


def by_column(size, horizon=10_000):
    scaler, scaled = run(TABLE.reshape(-1, size, len(COLUMNS)), horizon)
    scaled = np.asarray(scaled).reshape(TABLE.shape)
    assert np.abs(scaled).max() <= 10
    found = scaled.T, np.asarray(scaler.mean), np.asarray(scaler.spread)
    return scaler, *(dict(zip(COLUMNS, x, strict=True)) for x in found)


@pytest.mark.parametrize("size", [1, 16])
def test_until_the_horizon_it_has_numpys_means_and_deviations(size):
    _, scaled, mean, spread = by_column(size)
    for name in ("ordinary", "huge", "tiny", "timestamp", "gaps"):
        values = np.ma.masked_invalid(COLUMNS[name])
        assert abs(mean[name] - values.mean()) < 2e-3 * values.std(), name
        assert spread[name] / values.std() == pytest.approx(1, abs=2e-3), name
        expected = ((values - values.mean()) / values.std()).filled(0)
        np.testing.assert_allclose(scaled[name][-size:], expected[-size:], atol=5e-3)


@pytest.mark.parametrize("size", [1, 16])
def test_awkward_columns_give_sane_values(size):
    scaler, scaled, mean, spread = by_column(size)
    assert not scaled["constant"].any() and not scaled["absent"].any()
    assert not scaled["gaps"][~np.isfinite(COLUMNS["gaps"])].any()
    is_set = COLUMNS["rare"] > 0
    assert (scaled["rare"][is_set] > 3).all() and (scaled["rare"][is_set] < 6).all()
    assert np.abs(scaled["rare"][~is_set]).max() < 0.01
    for name in (name for name in COLUMNS if "outlier" in name):
        assert abs(mean[name]) < 0.05 and 0.95 < spread[name] < 1.1, name
    usual = [list(COLUMNS).index(x) for x in ("ordinary", "constant", "rare", "sparse target")]
    back = np.asarray(scaler.invert(scaler.apply(TABLE)))
    np.testing.assert_allclose(back[:, usual], TABLE[:, usual], rtol=1e-5, atol=1e-4)


def test_it_forgets_at_the_horizon_even_after_a_jump():
    _, _, mean, spread = by_column(1, horizon=100)
    weights = np.maximum(1 / np.arange(1, 4001), 0.01)
    weights *= np.append(np.cumprod(1 - weights[:0:-1])[::-1], 1)
    for name in ("ordinary", "timestamp", "jump"):
        expected = weights @ COLUMNS[name]
        std = np.sqrt(weights @ (COLUMNS[name] - expected) ** 2)
        assert abs(mean[name] - expected) < 0.02 * std, name
        assert spread[name] == pytest.approx(std, rel=0.02), name


def test_a_whole_history_may_come_as_one_batch():
    sparse = COLUMNS["sparse target"]
    _, scaler = cbopt.standardizer(sparse).update(sparse)
    assert scaler.mean == pytest.approx(50, rel=1e-4)
    assert scaler.invert(scaler.apply(5000)) == pytest.approx(5000)


@pytest.mark.parametrize("x64", few([False, True]))
def test_trees_dtypes_and_leading_axes(x64):
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        x = {
            "time": np.array([2**41, 3 * 2**41]),
            "pixels": np.array([[0, 4], [2, 4]], jnp.bfloat16),
        }
        empty = cbopt.standardizer(x)
        scaled, scaler = empty.update(jax.tree.map(lambda x: x[None], x))
    chex.assert_trees_all_equal_shapes_and_dtypes(scaler, empty)
    assert (scaled["time"].dtype, scaled["pixels"].dtype) == (jnp.float32, jnp.bfloat16)
    assert scaled["time"].tolist() == [[-1, 1]] and scaled["pixels"].tolist() == [[[-1, 0], [1, 0]]]


@pytest.mark.slow
def test_seeds_under_vmap_no_rows_gradients_and_a_checkpoint():
    streams, horizons = TABLE[:96, :2].reshape(2, 3, 16, 2), np.array([20, 100])
    both, _ = jax.vmap(run)(streams, horizons)
    scaler, _ = run(streams[1], horizons[1])
    chex.assert_trees_all_close(both.spread[1], scaler.spread, rtol=1e-5)
    x = streams[0, 0]
    chex.assert_trees_all_equal(scaler.update(x[:0])[1], scaler)
    chex.assert_trees_all_equal(contract.round_trip(scaler).update(x), scaler.update(x))
    slopes, new = jax.grad(
        lambda x: (lambda z, new: (z.sum(), new))(*scaler.update(x)), has_aux=True
    )(x)
    np.testing.assert_allclose(slopes * new.spread, 1, rtol=1e-5)


def test_one_that_was_saved_when_the_type_was_new_still_opens():
    """It had seen the rows [1, 10] and [3, 30]."""
    folder, x = Path(__file__).parents[1] / "checkpoints/standardizer", np.array([[5.0, 50.0]])
    packed = (folder / "state.msgpack").read_bytes()
    for scaler in (
        pickle.loads((folder / "state.pickle").read_bytes()),
        flax.serialization.from_bytes(cbopt.standardizer(x), packed),
    ):
        np.testing.assert_allclose(scaler.update(x)[0], (5 - 3) / np.std([1, 3, 5]), rtol=1e-6)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: cbopt.standardizer(x, horizon=1), "horizon must be at least 2"),
        (lambda x: cbopt.standardizer(x, limit=3), "limit must be at least 5"),
        (lambda x: cbopt.standardizer({}), "no arrays"),
        (lambda x: cbopt.standardizer(x[0, 0]), "needs rows"),
        (lambda x: cbopt.standardizer({"city": np.array(["Oslo"])}), "real numbers, and 'city'"),
        (lambda x: cbopt.standardizer(x).apply({"x": x}), "for data like"),
        (lambda x: cbopt.standardizer(x).update(x[:, :1]), r"shape \(3,\), and \(2, 1\)"),
        (lambda x: cbopt.standardizer(x[:, :1]).invert(x[:, 0]), "does not end in that"),
    ],
)
def test_bad_input_is_refused(use, words):
    with pytest.raises(ValueError, match=words):
        use(np.ones((2, 3)))
