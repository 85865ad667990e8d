"""`compare` gives what a loop written by hand gives, and says what it is worth."""

import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

import cbopt
from cbopt.comparison import measures, seeds, streams

RNG = np.random.default_rng(0)
TARGETS = (np.repeat([1.0, -1.0], 6)[:, None, None] + RNG.normal(size=(12, 4, 2)) / 10).astype("f4")
SETS = {"first": np.ones((3, 2)), "second": [-np.ones((3, 2)), np.zeros((1, 2))]}
RATES = {"slow": 0.1, "fast": 0.5}


def init(key):
    return jax.random.normal(key, (2,)) / 10


def loss(w, y):
    return jnp.mean((w - y) ** 2)


def compare(transformations=None, **options):
    transformations = transformations or {name: optax.sgd(rate) for name, rate in RATES.items()}
    usual = {"init": init, "loss": loss, "stream": TARGETS, "held_out": SETS, "every": 5}
    return cbopt.compare(transformations, **usual | {"seeds": 2} | options)


def by_hand(seed, rate, stream):
    w = np.asarray(init(jax.random.split(jax.random.key(seed), 3)[0]))
    path, online = [w], []
    for y in stream:
        online.append(np.mean((w - y) ** 2))
        path.append(w := w - rate * (w - y.mean(0)))
    return np.array(path), np.array(online)


def reusing_a_buffer(batches):
    buffer = np.zeros((4, 2), "f4")
    for batch in batches:
        buffer[: len(batch)] = batch
        yield buffer[: len(batch)]


RAGGED = [y[: 3 if i in (3, 11) else 4] for i, y in enumerate(TARGETS)]


@pytest.mark.parametrize(
    ("given", "batches"),
    [
        (lambda: TARGETS, lambda seed: TARGETS),
        (lambda: reusing_a_buffer(RAGGED), lambda seed: RAGGED),
        (lambda: lambda seed: list(TARGETS + seed), lambda seed: TARGETS + seed),
    ],
)
def test_it_equals_a_loop_in_numpy(given, batches, monkeypatch, capsys):
    monkeypatch.setattr(streams, "_MOST_BYTES", 100)
    result = compare(stream=given(), ends={"first": 6}, seeds=[3, 7])
    assert result.steps.tolist() == [0, 5, 6, 10, 12] and "step 12" in capsys.readouterr().err
    for name, rate in RATES.items():
        for index, seed in enumerate([3, 7]):
            path, online = by_hand(seed, rate, batches(seed))
            first = np.mean((path[result.steps] - 1) ** 2, 1)
            second = np.mean(0.75 * (path[result.steps] + 1) ** 2 + path[result.steps] ** 2 / 4, 1)
            expected = {
                "online": online.mean(),
                "held_out": (first[-1] + second[-1]) / 2,
                "forgetting": first[-1] - first.min(),
                "backward_transfer": first[2] - first[-1],
                "worst_case": (first[2:].max() + second[-1]) / 2,
            }
            found = {measure: x[index] for measure, x in result.summary[name].items()}
            assert found == pytest.approx(expected, rel=1e-4)
            periods = [part.mean() for part in np.split(online, [5, 6, 10])]
            np.testing.assert_allclose(result.online[name][index], periods, rtol=1e-4)
            np.testing.assert_allclose(result.held_out[name]["second"][index], second, rtol=1e-4)


def test_every_float_of_a_plain_tree_is_trained_and_a_line_search_gets_its_values():
    def loss(tree, y):
        return (tree["params"]["w"] - 1) ** 2 + (tree["bias"] - 2) ** 2

    start = {"params": {"w": jnp.zeros(())}, "bias": 0.0}
    result = compare({"polyak": optax.polyak_sgd()}, init=lambda key: start, loss=loss, seeds=1)
    assert result.summary["polyak"]["held_out"] == pytest.approx(5 / 4**12, rel=0.01)
    assert "One seed cannot" in result.table()


def test_the_measures_of_a_small_table():
    curves = {"a": [[10, 90, 40, 60]], "b": [[10, 20, 70, 75]], "c": [[10, 30, 10, 80]]}
    steps, curves = np.arange(4), {name: np.array(x, float) for name, x in curves.items()}
    found = measures.keeping(steps, curves, {"a": 1, "b": 2, "c": 3}, 1)
    assert [x.item() for x in found.values()] == pytest.approx([215 / 3, 15, -12.5, 190 / 3])
    found = measures.keeping(steps, curves, {}, 1)
    assert [x.item() for x in found.values()] == pytest.approx([215 / 3, 10, -10, 65])


def test_noise_is_a_paired_t_test():
    samples = [RNG.normal(1.2, size=size) for size in (2, 3, 5, 9) for _ in range(10)]
    expected = [stats.ttest_1samp(x, 0).pvalue > 0.05 for x in samples]
    assert [*map(seeds.is_noise, samples)] == expected and len(set(expected)) == 2


def test_the_table_and_the_plot_tell_noise_and_divergence_and_keep_names_as_text(tmp_path):
    odd = r"_a|b $\x$"
    contenders = {
        "plain": optax.sgd(0.1),
        odd: optax.sgd(0.5),
        "twin": optax.sgd(0.1),
        "noisy": lambda key: optax.chain(optax.add_noise(1e-4, 0, key), optax.sgd(0.1)),
        "wild": optax.sgd(1e12),
    }
    result = compare(contenders, held_out={odd: SETS["first"]}, seeds=4)
    rows = {row.split(" | ")[0][2:].strip(): row for row in result.table().splitlines()}
    online = rows[r"\_a\|b \$\\x\$ − plain"].split(" | ")[1]
    differences = result.summary[odd]["online"] - result.summary["plain"]["online"]
    shown = [float(online.split()[i]) for i in (0, 2)]
    assert shown == pytest.approx([differences.mean(), stats.sem(differences)], abs=1e-4)
    assert "better" in online and "worse" in rows[r"\_a\|b \$\\x\$ − plain"].split(" | ")[3]
    assert rows["twin − plain"].count("same") == rows["wild"].count("diverged") == 4
    assert "noise" in rows["noisy − plain"] and "seed 3 by step 5" in result.table()
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert data["summary"]["wild"]["online"] == [None] * 4 and data["diverged"]["plain"] == {}
    figure = result.plot()
    figure.savefig(tmp_path / "plot.png", dpi=30)
    assert [text.get_text() for text in figure.legends[0].get_texts()][1::3] == [
        odd,
        "wild (diverged)",
    ]


def test_a_bad_batch_that_the_optimizer_skips_is_no_divergence():
    stream = np.where(np.arange(12)[:, None, None] == 4, np.nan, TARGETS)
    result = compare(
        {"bare": optax.sgd(0.1), "safe": optax.apply_if_finite(optax.sgd(0.1), 3)}, stream=stream
    )
    assert result.diverged == {"bare": {0: 5, 1: 5}, "safe": {}} and "up to 1 of" in result.table()
    expected = by_hand(0, 0.1, np.delete(TARGETS, 4, 0))[1].mean()
    assert result.summary["safe"]["online"][0] == pytest.approx(expected, rel=1e-4)


def test_replay_and_keywords_reach_the_transformation():
    def update(grads, state, params, *, scale, **_):
        return -scale * grads, state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    result = compare(
        {"plain": tx, "replay": tx}, replay={"replay": 50}, extra=lambda y: {"scale": 0.5}
    )
    expected = by_hand(0, 0.5, TARGETS)[1].mean()
    assert result.summary["plain"]["online"][0] == pytest.approx(expected, rel=1e-4)
    plain, replayed = (result.held_out[name]["first"][:, -1] for name in ("plain", "replay"))
    assert (replayed < 0.6 * plain).all()


def test_replayed_is_the_number_of_old_examples_in_a_batch():
    options = {
        "init": lambda key: jnp.zeros(()),
        "loss": lambda w, y: -w * len(y),  # So a step adds the number of examples to w.
        "score": lambda w, y: w,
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


@pytest.mark.slow
def test_it_resumes_to_the_same_bits_and_refuses_another_run(tmp_path, capsys):
    def broken():
        yield from TARGETS[:8]
        raise KeyboardInterrupt

    def run(rate=0.1, **options):
        tx = lambda key: cbopt.plastic(cbopt.adam(rate), key=key)  # noqa: E731
        return compare({"a": tx}, replay={"a": 9}, **options).to_dict()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cbopt.comparison.runner._SECONDS_BETWEEN_SAVES", 0)
        patch.setattr("cbopt.comparison.runner._WORK_PER_SAVE", 0)
        run(stream=broken(), checkpoint=tmp_path)
    assert run(checkpoint=tmp_path) == run() == run(checkpoint=tmp_path)
    assert "Resuming after step 5/12" in capsys.readouterr().err
    for change, words in [
        ({"rate": 0.2}, "transformation of 'a'"),
        ({"init": lambda key: 2 * init(key)}, "transformation of 'a'"),
        ({"stream": TARGETS[::-1]}, "another stream"),
        ({"stream": TARGETS[:5]}, "another stream"),
        ({"seeds": 3}, "seeds was"),
    ]:
        with pytest.raises(ValueError, match=words):
            run(checkpoint=tmp_path, **change)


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


@pytest.mark.slow
@pytest.mark.parametrize("library", [in_linen, in_nnx, in_equinox])
def test_models_train_and_keep_their_state(library, tmp_path):
    init, loss, mean = library()
    key = jax.random.key(0)
    alone = lambda model, x: jax.tree.leaves(loss(model, x, *[key][: library is in_linen]))[0]  # noqa: E731
    units = cbopt.find_units(alone, init(key), TARGETS[0])
    tx = lambda key: cbopt.continual_backprop(optax.adamw(0.05, weight_decay=1.0), units, key=key)  # noqa: E731
    options = {"init": init, "loss": loss, "units": units, "held_out": {"x": TARGETS[-1]}}
    curve = compare({"tx": tx}, **options).held_out["tx"]["x"]
    assert (curve[:, -1] < curve[:, 0] / 2).all()
    expected = sum(x.mean() / 2**age for age, x in enumerate(TARGETS[::-1], 1))
    for _ in range(2):  # The second call restores.
        result = compare({"tx": tx}, **options, score=mean, checkpoint=tmp_path)
        np.testing.assert_allclose(result.summary["tx"]["held_out"], expected, rtol=1e-5)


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
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        compare(**options)
