"""The long problems, at a small size."""

import json
import unicodedata

import jax
import numpy as np
import optax
import pytest

import cbopt.suite
from cbopt.demo import cli
from cbopt.suite import catalogue, languages
from cbopt.suite.problem import Fit, Learner

KEY = jax.random.key(0)


@pytest.fixture
def folder(tmp_path):
    """Each language has two letters of its own. In each page, the last tenth has the second."""
    for name, letters, pages in [("a", "ab", 5), ("b", "xy", 2), ("c", "cd", 4), ("d", "ef", 3)]:
        (tmp_path / f"{name}.txt").write_text((letters[0] * 288 + letters[1] * 32) * pages)
    return tmp_path


def letters(tokens):
    return set(np.asarray(tokens, np.uint8).tobytes().decode())


@pytest.mark.slow
def test_languages_take_turns_and_the_shortest_is_only_tested_on(folder):
    problem, data = languages.LanguageCycle(64, 4, 4), jax.device_put(languages.load(folder))
    tasks = [problem.task(data, KEY, index) for index in range(4)]
    assert [letters([x[:64], y[:64]]) for x, y in tasks] == [{"a"}, {"c"}, {"e"}, {"a"}]
    assert [letters([x[64:], y[64:]]) for x, y in tasks] == [{"x"}] * 4
    kept = [letters(problem.held_out(data, KEY, index)[0]) for index in range(4)]
    assert kept == [{"b"}, {"b"}, {"b", "d"}, {"d", "f"}]


def test_a_language_as_an_editor_saves_it_gives_the_same_tokens(folder):
    text = "žluťoučký kůň\n" * 90
    (folder / "a.txt").write_text(text, "utf-8")
    clean = languages.load(folder).tokens
    (folder / "a.txt").write_text(unicodedata.normalize("NFD", text), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(languages.load(folder).tokens, clean)
    (folder / "a.txt").write_text(text, "cp1250")
    with pytest.raises(ValueError, match=r"a\.txt: expected a file of UTF-8"):
        languages.load(folder)


@pytest.mark.slow
def test_the_unseen_language_leaves_no_trace(folder):
    problem, data = languages.LanguageCycle(16, 4, 4), jax.device_put(languages.load(folder))
    params, tx = problem.network.init(KEY), optax.adam(0.1)
    learner, _, _ = jax.jit(problem.train, static_argnums=0)(
        Fit(tx), Learner(params, tx.init(params)), problem.task(data, KEY, 0)
    )
    moved = np.flatnonzero((learner.params["tokens"] != params["tokens"]).any(1))
    assert letters(moved) == {"a"} and learner.state[0].count == 4


def test_the_networks_have_the_stated_sizes(folder, tmp_path):
    np.savez(tmp_path / "d.npz", x_train=np.eye(20, 784), y_train=np.arange(20) % 10)
    images = catalogue.load("long-images", tmp_path / "d.npz", {"examples": 20})
    x, _ = images.problem.task(images.data, KEY, 0)
    assert (x.min(), x.max()) == (-1, 1)
    sizes = [
        sum(x.size for x in jax.tree.leaves(jax.eval_shape(loaded.problem.network.init, KEY)))
        for loaded in (images, catalogue.load("long-languages", folder, {}))
    ]
    block = 4 * 129 * 128 + 129 * 512 + 513 * 128 + 2 * 128
    assert sizes == [282_160, (256 + 32) * 128 + 4 * block + 128 + 129 * 256]


@pytest.mark.others
def test_rejax_learns_with_our_optimizer_and_not_without():
    def returns(method):
        return cbopt.suite.run("long-ppo", method, seeds=2, tasks=1, examples=20_000)["metric"]

    assert returns(lambda inner, units, key: optax.set_to_zero()).max() < 40
    assert returns(lambda inner, units, key: cbopt.plastic(inner, units, key=key)).min() > 80


@pytest.mark.others
def test_rejax_resumes_and_refuses_a_method_that_needs_activations(tmp_path, capsys):
    short = ["demo", "long-ppo", "--seeds", "1", "--tasks", "2", "--examples", "2000"]
    short += ["--out", str(tmp_path), "--methods"]
    assert cli.main([*short, "snr"]) == 2 and "needs activations" in capsys.readouterr().err
    results = []
    for _ in range(2):
        assert cli.main([*short, "continual_backprop", "--checkpoint", str(tmp_path / "c")]) == 0
        results.append(json.loads((tmp_path / "long-ppo.json").read_text()))
    assert "Resuming after task 2" in capsys.readouterr().err and results[0] == results[1]
