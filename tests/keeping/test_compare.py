"""`compare` gives what a loop written by hand gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.comparison import measures, stacks, stretches
from tests.keeping.trials import RATES, TARGETS, by_hand, compare, loss
from tests.marks import few

RAGGED = [y[:size] for y, size in zip(TARGETS, [4, 4, 4, 3, 4, 3, 0, 4, 4, 4, 4, 3], strict=True)]


def reusing_a_buffer(batches):
    buffer = np.zeros((4, 2), "f4")
    for batch in batches:
        buffer[: len(batch)] = batch
        yield buffer[: len(batch)]


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize(
    ("given", "batches"),
    [
        (lambda: TARGETS, lambda seed: TARGETS),
        (lambda: reusing_a_buffer(RAGGED), lambda seed: RAGGED),
        (lambda: lambda seed: np.roll(TARGETS, seed, 0), lambda seed: np.roll(TARGETS, seed, 0)),
    ],
)
def test_it_equals_a_loop_in_numpy(given, batches, delay, monkeypatch, capsys):
    monkeypatch.setattr(stacks, "_MOST_BATCHES", 2)
    monkeypatch.setattr(stretches, "_MOST_BYTES", 150)
    result = compare(stream=given(), delay=delay, ends={"first": 6}, seeds=[3, 7])
    assert result.steps.tolist() == [0, 5, 6 + delay, 10, 12]
    assert "step 12" in capsys.readouterr().err
    for name, rate in RATES.items():
        for index, seed in enumerate([3, 7]):
            path, totals = by_hand(seed, rate, batches(seed), delay)
            sizes = np.array([len(y) for y in batches(seed)])
            first = np.mean((path[result.steps] - 1) ** 2, 1)
            second = np.mean(0.75 * (path[result.steps] + 1) ** 2 + path[result.steps] ** 2 / 4, 1)
            expected = {
                "online": totals.sum() / sizes.sum(),
                "held_out": (first[-1] + second[-1]) / 2,
                "forgetting": first[-1] - first.min(),
                "backward_transfer": first[2] - first[-1],
                "worst_case": (first[2:].max() + second[-1]) / 2,
            }
            found = {measure: x[index] for measure, x in result.summary[name].items()}
            assert found == pytest.approx(expected, rel=1e-4)
            periods = np.divide(*(np.add.reduceat(x, result.steps[:-1]) for x in (totals, sizes)))
            np.testing.assert_allclose(result.online[name][index], periods, rtol=1e-4)
            np.testing.assert_allclose(result.held_out[name]["second"][index], second, rtol=1e-4)


def test_several_scores_and_a_fixed_predictor_with_late_labels():
    errors = {"squared": lambda x: x**2, "absolute": abs}
    result = compare(
        {"slow": optax.sgd(0.1)},
        stream=RAGGED,
        delay=2,
        predict=lambda w, y: jnp.broadcast_to(w, y.shape),
        score={name: lambda z, y, f=f: f(z - y).mean() for name, f in errors.items()},
        higher_is_better=False,
        fixed={"last": lambda last, y: last[-1]},
    )
    # The empty batch 6 brings no label.
    labels = [np.zeros(2)] * 3 + [RAGGED[i][-1] for i in (0, 1, 2, 3, 4, 5, 5, 7, 8, 9)]
    for name, guesses in {"last": labels, "slow": by_hand(1, 0.1, RAGGED, 2)[0]}.items():
        misses = np.concatenate([guess - y for guess, y in zip(guesses, RAGGED, strict=False)])
        for score, error in errors.items():
            own = result.scores[score]
            assert own.summary[name]["online"][1] == pytest.approx(error(misses).mean(), rel=1e-5)
            expected = error(guesses[-1] - 1).mean()
            assert own.held_out[name]["first"][1, -1] == pytest.approx(expected, rel=1e-5)
    assert result.summary is result.scores["squared"].summary
    assert "| absolute" in result.table() and len(result.to_dict()["scores"]) == 2


def test_a_batchs_size_is_never_guessed():
    batches = [{"a": np.ones(3), "y": np.full(n, y)} for n, y in [(99, 1.0), (1, 0.0)]]
    options = {
        "transformations": {"still": optax.sgd(0.0)},
        "loss": lambda w, batch: batch["y"].mean(),
        "stream": batches,
        "held_out": {"same": batches},
    }
    with pytest.raises(ValueError, match="cannot tell how many examples"):
        compare(**options)
    summary = compare(**options, size=lambda batch: len(batch["y"])).summary["still"]
    assert [summary["online"][0], summary["held_out"][0]] == pytest.approx([0.99, 0.99])


def test_an_average_and_a_schedule_free_optimizer_are_scored_at_their_evaluation_weights():
    free = optax.contrib.schedule_free_sgd(0.5)
    result = compare({"mean": cbopt.average(optax.sgd(0.5)), "free": free}, seeds=1)
    path, _ = by_hand(0, 0.5, TARGETS)
    means = np.array([path[0], *(path[1 : t + 1].mean(0) for t in range(1, 13))])
    expected = np.mean((means[:-1, None] - TARGETS) ** 2)
    assert result.summary["mean"]["online"][0] == pytest.approx(expected, rel=1e-5)

    def step(carry, y):
        return cbopt.step(free, *carry, jax.grad(loss)(carry[0], y)), None

    start = jnp.float32(path[0])
    (params, state), _ = jax.lax.scan(step, (start, free.init(start)), TARGETS)
    served = {"mean": means[-1], "free": optax.contrib.schedule_free_eval_params(state, params)}
    for name, w in jax.device_get(served).items():
        assert result.held_out[name]["first"][0, -1] == pytest.approx(np.mean((w - 1) ** 2), 1e-5)


def test_the_measures_of_a_small_table():
    curves = {"a": [[10, 90, 40, 60]], "b": [[10, 20, 70, 75]], "c": [[10, 30, 10, 80]]}
    steps, curves = np.arange(4), {name: np.array(x, float) for name, x in curves.items()}
    found = measures.keeping(steps, curves, {"a": 1, "b": 2, "c": 3}, True)
    assert [x.item() for x in found.values()] == pytest.approx([215 / 3, 15, -12.5, 190 / 3])
    found = measures.keeping(steps, curves, {}, True)
    assert [x.item() for x in found.values()] == pytest.approx([215 / 3, 10, -10, 65])


def test_a_bad_batch_that_the_optimizer_skips_is_no_divergence():
    stream = np.where(np.arange(12)[:, None, None] == 4, np.nan, TARGETS)
    result = compare(
        {"bare": optax.sgd(0.1), "safe": optax.apply_if_finite(optax.sgd(0.1), 3)}, stream=stream
    )
    assert result.diverged == {"bare": {0: 5, 1: 5}, "safe": {}} and "up to 1 of" in result.table()
    expected = by_hand(0, 0.1, np.delete(TARGETS, 4, 0))[1].mean() / 4
    assert result.summary["safe"]["online"][0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("delay", few([3, 0]))
def test_replay_and_the_learnt_batchs_keywords_reach_the_transformation(delay):
    def update(grads, state, params, *, goal, **_):
        return (goal - params) / 2, state

    told = optax.GradientTransformationExtraArgs(lambda _: (), update)
    candidates = {"told": told, "replay": optax.sgd(0.5)}
    options = {"replay": {"replay": 50}, "extra": lambda y: {"goal": y.mean(0)}}
    result = compare(candidates, delay=delay, **options)
    expected = by_hand(0, 0.5, TARGETS, delay)[1].mean() / 4
    assert result.summary["told"]["online"][0] == pytest.approx(expected, rel=1e-4)
    plain, replayed = (result.held_out[name]["first"][:, -1] for name in candidates)
    assert (replayed < 0.6 * plain).all()
    if delay:  # Late labels change when a batch is learnt, and neither its draws nor its keys.
        prompt = compare(candidates, steps=12 - delay, **options).summary["replay"]["held_out"]
        np.testing.assert_allclose(result.summary["replay"]["held_out"], prompt, rtol=1e-6)


def test_replayed_is_the_number_of_old_examples_in_a_batch():
    options = {
        "init": lambda key: jnp.zeros(()),
        "loss": lambda w, y: -w * len(y) + 0 * y[4:].max(),  # So a step adds that many to w.
        "score": lambda w, y: w,
        "higher_is_better": True,
        "stream": [jnp.ones(4)] * 3,
        "held_out": {"any": jnp.ones(1)},
        "seeds": 1,
        "replayed": {"few": 1},
    }
    both = dict.fromkeys(["few", "as many"], optax.sgd(1.0))
    summary = cbopt.compare(both, replay=dict.fromkeys(both, 9), **options).summary
    assert [summary[name]["held_out"][0] for name in both] == [3 * (4 + 1), 3 * (4 + 4)]
    with pytest.raises(ValueError, match="replayed names 'few', but replay has only"):
        cbopt.compare(both, replay={"as many": 9}, **options)


@pytest.fixture
def compilations(monkeypatch):
    made, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda x: made.append(x) or compile_(x))
    return made


def test_a_second_comparison_compiles_nothing_unless_what_it_computes_has_changed(compilations):
    scale, traces = [1.0], []

    def scaled(w, y):
        traces.append(y.shape)
        return scale[0] * loss(w, y)

    def online():
        compilations.clear()
        traces.clear()
        return compare(loss=scaled, held_out=None, seeds=1).summary["slow"]["online"][0]

    first = online()
    assert online() == first and not compilations
    assert len(traces) == 3  # For its state, its gradient and its score; not for each candidate.
    scale[0] = 2.0
    assert online() == pytest.approx(by_hand(0, 0.2, TARGETS)[1].mean() / 2, rel=1e-5)
    assert len(compilations) == len(RATES)


@pytest.mark.parametrize("delay", [0, 1])
def test_alternating_shapes_are_stacked_once_and_compiled_once_each(
    delay, compilations, monkeypatch
):
    rows, stack = [], stacks._stack
    monkeypatch.setattr(stacks, "_stack", lambda *x: rows.append(len(x)) or stack(*x))
    stream = [TARGETS[0, : 1 + step % 2] for step in range(100)]
    compare({"a": optax.sgd(0.25)}, stream=stream, delay=delay, every=100, held_out=None)
    assert rows == [100, 100]
    assert sum("buffer_donor" in (t := x.as_text()) or "aliasing" in t for x in compilations) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"transformations": [optax.sgd(1)]}, "dict by name"),
        ({"transformations": {"a": 0.1}}, "'a' must be an optax transformation"),
        ({"transformations": {"a\nb": optax.sgd(1)}}, "one line"),
        ({"init": np.ones(2)}, "init must be a function"),
        ({"init": lambda key: "model"}, "no arrays of floats"),
        ({"loss": lambda w, y: (w - y) ** 2}, "one number"),
        ({"loss": lambda w, y: (loss(w, y), {"accuracy": 1.0})}, "score="),
        ({"stream": iter([])}, "no batches"),
        ({"stream": "data.npy"}, "iterable of batches"),
        ({"stream": (TARGETS, TARGETS[1:])}, "lengths"),
        ({"stream": [np.array(["a"])]}, "numbers only"),
        ({"stream": [np.array([2**40])]}, "do not fit"),
        ({"stream": lambda seed: TARGETS[seed:], "every": 20}, "others go on"),
        ({"steps": 13}, "has 12"),
        ({"ends": {"third": 2}}, "held_out has only"),
        ({"ends": {"first": 13}}, "only 12"),
        ({"replay": {"quick": 5}}, "transformations has only"),
        ({"seeds": [1, 1]}, "different"),
        ({"every": 0}, "at least 1"),
        ({"delay": -1}, "at least 0"),
        ({"delay": 12}, "Nothing would be learnt"),
        ({"stream": [np.ones((0, 2))]}, "Nothing would be learnt"),
        ({"held_out": {"none": np.ones((0, 2))}}, "no examples"),
        ({"size": lambda y: -1}, "at least 0"),
        ({"score": {}}, "score is empty"),
        ({"score": {"a": loss}, "higher_is_better": {"b": True}}, "scores are"),
        ({"score": lambda w, y: {"a": w[0]}, "higher_is_better": True}, "dict of functions"),
        ({"fixed": {"zero": lambda last, y: 0}}, "both predict"),
        ({"fixed": {"slow": lambda last, y: 0}}, "Rename"),
        (
            {"fixed": {"a": lambda last, y: y[:, :1]}, "predict": jnp.add, "score": loss},
            r"has the shape \(3, 1\)",
        ),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        compare(**options)
