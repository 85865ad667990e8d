"""The real streams' problems, on small files of the same form."""

import json

import numpy as np
import optax
import pytest

import cbopt.suite
from cbopt.comparison.errors import InputError
from cbopt.demo import cli
from cbopt.suite import streams

SIZES = {"seeds": 1, "tasks": 4, "examples": 40, "width": 4}


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(1000, 10, 400), rng.integers(2, size=400)])
    np.savez(tmp_path / "bikes.npz", x=x, y=x[:, 0] + 5 * x[:, 1])
    np.savez(tmp_path / "flights_delay.npz", x=x, y=np.arange(400) // 16 % 2)
    (tmp_path / "sotu.txt").write_text("Fellow-Citizens of the Senate — and House: " * 20, "utf-8")
    return tmp_path


def test_tables_are_scaled_by_their_start(folder):
    with np.load(folder / "bikes.npz") as file:
        x, y = file["x"], file["y"]
    rows = streams.load_table(folder / "bikes.npz", "start", 8, 0)
    np.testing.assert_allclose(
        rows.x[:, 0], (x[:, 0] - x[:20, 0].mean()) / x[:20, 0].std(), 0, 1e-4
    )
    np.testing.assert_array_equal(rows.x[:, 1], x[:, 1])
    np.testing.assert_allclose(rows.y, (y - y[:20].mean()) / y[:20].std(), 0, 1e-5)
    assert streams.load_table(folder / "bikes.npz", "none", 8, 0).x[:, 0].min() > 900
    assert abs(streams.load_table(folder / "bikes.npz", "running", 8, 0).x[-200:].mean()) < 0.2


def test_late_labels_score_the_batch_that_is_so_far_ahead(folder):
    """Without learning, five batches of delay are the next task's scores."""

    def frozen(delay):
        return cbopt.suite.run(
            "bikes", lambda *_: optax.set_to_zero(), data=folder, delay=delay, **SIZES
        )["metric"][0]

    np.testing.assert_allclose(frozen(5)[:-1], frozen(0)[1:], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flights_delay", pytest.param("sotu", marks=pytest.mark.sweep)])
def test_the_demo_sets_lifelong_beside_adamw(name, folder, capsys):
    sizes = [f"--{option}={x}" for option, x in (SIZES | {"examples": 96}).items()]
    assert cli.main(["demo", name, f"--data={folder}", f"--out={folder}", *sizes]) == 0
    adamw, lifelong = json.loads((folder / f"{name}.json").read_text())["methods"].values()
    assert "rate" not in adamw and len(set(lifelong["rate"][0])) == 4
    assert f"{np.mean(lifelong['metric']):.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((400, 2))}, "arrays x and y"),
        ({"x": np.ones(400), "y": np.ones(400)}, "rows × columns"),
        ({"x": np.full((400, 2), np.nan), "y": np.ones(400)}, "missing or infinite"),
        ({"x": np.ones((400, 2)), "y": np.arange(400) - 1}, "whole numbers in y are classes"),
        ({"x": np.ones((100, 2)), "y": np.ones(100)}, "has 100 rows, not 160"),
        (None, "make streams"),
    ],
)
def test_a_bad_table_is_refused(arrays, message, tmp_path):
    if arrays:
        np.savez(tmp_path / "bikes.npz", **arrays)
    with pytest.raises(InputError, match=message):
        cbopt.suite.run("bikes", data=tmp_path, **SIZES)


@pytest.mark.parametrize("method", ["lifelong:learning_rate=0.1", "backprop+lifelong", "redo+sgd"])
def test_options_that_lifelong_would_ignore_are_refused(method, tmp_path, capsys):
    assert cli.main(["demo", "--methods", method, f"--out={tmp_path}"]) == 2
    assert f"--methods {method}" in capsys.readouterr().err
