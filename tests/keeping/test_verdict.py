"""What `compare` says of its numbers: the table, the winner and the plot."""

import dataclasses
import json

import numpy as np
import optax
import pytest
from scipy import stats

from cbopt.comparison import seeds
from cbopt.comparison.result import Comparison
from tests.keeping.trials import SETS, compare

SEEDS = np.array([1.0, 3.0, 2.0, 6.0])
SCATTER = np.array([0.01, -0.01, 0.02, -0.02])


def made(higher_is_better=False, held_out=None, **online):
    """A result of one step with these scores by seed."""
    curves = {name: np.asarray(x, float)[:, None] for name, x in online.items()}
    summary = {name: {"online": x[:, 0]} for name, x in curves.items()}
    for name, x in (held_out or {}).items():
        summary[name]["held_out"] = x
    return Comparison(
        seeds=tuple(range(4)),
        steps=np.arange(2),
        score="error",
        online=curves,
        sizes=dict.fromkeys(online, np.ones((4, 1))),
        held_out={name: {} for name in online},
        summary=summary,
        diverged={name: {0: 1} if np.isnan(x).any() else {} for name, x in curves.items()},
        unscored=dict.fromkeys(online, np.zeros(4, int)),
        higher_is_better=higher_is_better,
        ends={},
        delay=0,
    )


def cells(table):
    rows = ([x.strip() for x in row[2:-2].split(" | ")] for row in table.splitlines())
    return {label: own for label, *own in rows}


def test_noise_is_a_paired_t_test():
    rng = np.random.default_rng(0)
    samples = [rng.normal(1.2, size=size) for size in (2, 3, 5, 9) for _ in range(10)]
    expected = [stats.ttest_1samp(x, 0).pvalue > 0.05 for x in samples]
    assert [*map(seeds.is_noise, samples)] == expected and len(set(expected)) == 2


@pytest.mark.parametrize(
    ("other", "higher", "cell", "best"),
    [
        (SEEDS - 0.5 + SCATTER, False, "-0.500 ± 0.009 better", "b"),
        (SEEDS - 0.5 + SCATTER, True, "-0.500 ± 0.009 worse", "a"),
        (SEEDS - 0.5 + SCATTER, None, "-0.500 ± 0.009 lower", None),
        (SEEDS - 1e-4 + SCATTER, False, "+0.000 ± 0.009 noise", None),
        (SEEDS + 2e-4 + SCATTER / 500, False, "+0.00020 ± 0.00002 worse", "a"),
        (SEEDS + 1e-6, False, "negligible", None),
        (SEEDS, False, "same", None),
        (SEEDS * np.nan, False, "-", "a"),
    ],
)
def test_a_difference_and_the_winner(other, higher, cell, best):
    result = made(higher, a=SEEDS, b=other)
    assert cells(result.table())["b − a"] == [cell] and result.best == best


def test_seeds_that_are_one_run_prove_nothing():
    result = made(a=[2] * 4, b=[1] * 4)
    assert cells(result.table())["b − a"] == ["-1.000"] and result.best is None
    assert "t-test" not in result.table() and "same run" in result.table()
    assert made(a=2 + SCATTER, fixed=[1] * 4).best == "fixed"


def test_the_best_beats_all_others_somewhere_and_is_beaten_nowhere():
    good, close, bad = SEEDS - 1 + SCATTER, SEEDS - 1 - SCATTER, SEEDS
    assert made(a=bad, b=good, c=close).best is None and made(a=good).best is None
    assert made(a=bad, b=good, held_out={"a": close, "b": good}).best == "b"
    split = made(a=bad, b=good, held_out={"a": good, "b": bad})
    assert split.best is None and split.winners == {"online": "b", "held_out": "a"}
    first = made(a=bad, b=good)
    assert (
        dataclasses.replace(first, scores={"x": first, "y": made(True, a=bad, b=good)}).best is None
    )
    gaps = dataclasses.replace(first, unscored={"a": np.zeros(4), "b": np.ones(4)})
    assert gaps.best is None and cells(gaps.table())["b − a"][0].endswith("incomplete")


def test_any_candidate_can_be_the_baseline_and_one_that_diverged_is_passed_over():
    result = made(wild=SEEDS * np.nan, a=SEEDS, b=SEEDS + 1 + SCATTER)
    assert cells(result.table())["b − a"] == ["+1.000 ± 0.009 worse"] and result.best == "a"
    assert cells(result.table("b"))["a − b"] == ["-1.000 ± 0.009 better"]
    with pytest.raises(ValueError, match="baseline must be one of"):
        result.table("c")


def test_a_scores_direction_is_not_guessed():
    def mae(w, y):
        return abs(w - y).mean()

    with pytest.warns(UserWarning, match="whether a higher 'mae' is better"):
        result = compare(score=mae)
    assert result.best is None and list(result.summary["fast"]) == ["online", "held_out"]
    assert cells(result.table())["fast − slow"][0].endswith("lower")


@pytest.mark.slow
def test_a_real_table_and_plot_tell_noise_and_divergence_and_keep_names_as_text(tmp_path):
    odd = r"_a|b $\x$"
    contenders = {
        "plain": optax.sgd(0.1),
        odd: optax.sgd(0.5),
        "twin": optax.sgd(0.1),
        "noisy": lambda key: optax.chain(optax.add_noise(1e-4, 0, key), optax.sgd(0.1)),
        "wild": optax.sgd(1e12),
    }
    result = compare(contenders, held_out={odd: SETS["first"]}, seeds=4)
    rows = cells(result.table())
    online, _, forgetting, _ = rows[r"\_a\|b \$\\x\$ − plain"]
    differences = result.summary[odd]["online"] - result.summary["plain"]["online"]
    shown = [float(online.split()[i]) for i in (0, 2)]
    assert shown == pytest.approx([differences.mean(), stats.sem(differences)], abs=1e-4)
    assert "better" in online and "worse" in forgetting and "noise" in rows["noisy − plain"][0]
    assert rows["twin − plain"] == ["same"] * 4 and rows["wild"] == ["diverged"] * 4
    assert "seed 3 by step 5" in str(result)
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["summary"]["wild"]["online"] == [None] * 4 and data["winners"]["online"] == odd

    figure = dataclasses.replace(result, score=odd).plot(odd)
    figure.savefig(tmp_path / "plot.png", dpi=20)
    assert [x.get_text() for x in figure.legends[0].get_texts()][1::3] == [odd, "wild (diverged)"]
    assert all(axes.get_xlabel() and odd in axes.get_ylabel() for axes in figure.axes)
    by_title = {axes.get_title(): axes.lines[0].get_ydata() for axes in figure.axes}
    expected = (result.online["plain"] - result.online[odd]).mean(0)
    np.testing.assert_allclose(by_title[f"online, minus {odd}"], expected)
    assert by_title[f"online: mean so far, minus {odd}"][-1] == pytest.approx(-differences.mean())
