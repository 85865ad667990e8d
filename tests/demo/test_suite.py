"""The suite from Python, and the comparison that runs on it."""

import numpy as np
import optax
import pytest

import cbopt
import cbopt.suite
from benchmarks import compare_methods
from benchmarks.comparison import contenders, report, tuning
from cbopt.suite import catalogue
from tests.marks import chosen


@pytest.fixture
def pictures(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "d.npz", x_train=rng.random((64, 9, 9, 3)), y_train=np.arange(64) % 3)
    return tmp_path / "d.npz"


def test_a_transformation_of_ones_own_is_what_trains():
    def run(method):
        return cbopt.suite.run("regression", method, seeds=2, tasks=4, examples=50)

    plain, own = run(None), run(lambda inner, units, key: optax.sgd(0.01))
    frozen = run(lambda inner, units, key: optax.set_to_zero())
    np.testing.assert_allclose(own["metric"], plain["metric"], rtol=1e-4)
    np.testing.assert_allclose(own["score"], own["metric"][:, 2:].mean(1), rtol=1e-6)
    assert np.ptp(frozen["weight_magnitude"], axis=1).max() == 0 < np.ptp(own["weight_magnitude"])


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ("cifar", {}, "choose from"),
        ("ppo", {"method": optax.sgd(0.1)}, "must be a function"),
        ("ppo", {"epochs": 3}, "epochs does not apply"),
        ("ppo", {"examples": 1000}, "multiple"),
        ("dqn", {"examples": 12}, "multiple"),
        ("dqn", {"optimizer": "lion"}, "one of sgd, adam"),
        ("warm-start", {}, "needs data"),
        ("steady-text", {"width": 5}, "even"),
        ("steady-text", {"data": "nowhere"}, "UTF-8 text"),
    ],
)
def test_bad_arguments(problem, options, message):
    with pytest.raises(ValueError, match=message):
        cbopt.suite.run(problem, **options)


@pytest.mark.slow
@pytest.mark.parametrize("problem", chosen(cbopt.suite.PROBLEMS, "permuted-small", "dqn"))
def test_each_problem_trains_and_its_units_fit_its_activations(problem, pictures):
    def cure(inner, units, key):
        return cbopt.redo(inner, units, key=key, replace_every=10)

    data = pictures if catalogue.SUITE[problem].data == "images" else None
    result = cbopt.suite.run(problem, cure, data=data, seeds=1, tasks=2, examples=800, width=8)
    assert np.isfinite(list(result.values())[:-1]).all()
    assert np.ptp(result["weight_magnitude"]) > 0


@pytest.mark.parametrize(
    ("peak", "highest", "expected"),
    [(1, 9, (1, True, 5)), (-3, 9, (-3, True, 7)), (9, 9, (5, False, 8)), (9, 1, (1, True, 4))],
)
def test_a_grid_grows_until_it_encloses_its_best(peak, highest, expected):
    assert tuning.climb(lambda rung: -abs(rung - peak), lambda rung: rung <= highest) == expected


@pytest.mark.slow
def test_the_comparison_reports_and_resumes(tmp_path, monkeypatch, capsys):
    entry = catalogue.SUITE["regression-tanh"]
    short = entry._replace(defaults=entry.defaults | {"tasks": 4, "examples": 20})
    monkeypatch.setitem(catalogue.ENTRIES, "regression-tanh", short)
    few = {name: contenders.CONTENDERS[name] for name in (report.PLAIN, "`l2_init`", report.OURS)}
    for module in (compare_methods, report):
        monkeypatch.setattr(module, "CONTENDERS", few)
    options = ["--problems", "regression-tanh", "--out", str(tmp_path)]
    compare_methods.main(options)
    first = capsys.readouterr().out
    plain = cbopt.suite.run("regression-tanh", seeds=16, first_seed=1000)["score"]
    assert f"{plain.mean():.2f}±{plain.std(ddof=1) / 4:.2f}" in first
    assert (tmp_path / "suite.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.delattr("cbopt.suite.training.Trainer.metrics")
    compare_methods.main(options)
    assert capsys.readouterr().out == first
