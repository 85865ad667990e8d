"""With a checkpoint, `compare` goes on to the same bits, or refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.comparison import programs, runner
from tests.keeping.trials import SETS, TARGETS, compare, init, loss
from tests.marks import few
from tests.processes import ROOT

RAGGED = [y[: 4 - step % 3 // 2] for step, y in enumerate(TARGETS)]


def test_more_steps_or_a_longer_stream_go_on_from_where_it_ended(tmp_path, capsys):
    def run(**options):
        return compare({"slow": optax.sgd(0.1)}, delay=2, **options).to_dict()

    short = run(steps=7, checkpoint=tmp_path)
    assert short == run(steps=7, checkpoint=tmp_path) and short["steps"] == [0, 5, 7]
    assert run(stream=TARGETS[:10], checkpoint=tmp_path) == run(steps=10)
    assert run(stream=iter(TARGETS), checkpoint=tmp_path) == run()
    shown = capsys.readouterr().err
    assert "Resuming after step 7/10" in shown and "Resuming after step 10." in shown


@pytest.mark.slow
def test_an_interrupted_run_with_every_option_resumes_to_the_same_bits(
    tmp_path, capsys, monkeypatch
):
    def broken():
        yield from RAGGED[:8]
        raise KeyboardInterrupt

    def run(stream=RAGGED, **options):
        return compare(
            {"a": lambda key: cbopt.average(cbopt.reset_layers(cbopt.adam(0.1), key=key, every=4))},
            stream=stream,
            replay={"a": 9},
            delay=3,
            predict=lambda w, y: w + 0 * y,
            score=loss,
            fixed={"last": lambda last, y: last[-1]},
            held_out={"first": TARGETS[0]},
            **options,
        ).to_dict()

    monkeypatch.setattr(runner, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(runner, "_WORK_PER_SAVE", 0)
    with pytest.raises(KeyboardInterrupt):
        run(broken(), checkpoint=tmp_path)
    assert run(checkpoint=tmp_path) == run()
    assert "Resuming after step 5/12" in capsys.readouterr().err


def rates(*each):
    return optax.partition(dict(enumerate(map(optax.sgd, each))), (0, 1))


def in_a_pair(tx):
    return {
        "transformations": {"a": tx},
        "init": lambda key: (init(key), jnp.zeros(())),
        "loss": lambda pair, y: loss(pair[0] + pair[1], y),
    }


def with_table(entry):
    """A loss with a constant too large for a program's text to show in short."""
    table = np.zeros(10_000, "f4")
    table[5000] = entry
    return {"loss": lambda w, y: loss(w, y) * jnp.asarray(table)[5000 + (y[0, 0] > 9)]}


def only(tx):
    return {"transformations": {"a": tx}}


CHANGES = [
    (only(optax.sgd(0.1, 0.9)), only(optax.sgd(0.1, 0.9, nesterov=True))),
    (in_a_pair(rates(0.1, 0.01)), in_a_pair(rates(0.01, 0.1))),
    (in_a_pair(optax.adamw(0.1)), in_a_pair(optax.adamw(0.1, mask=(False, True)))),
    (with_table(1), with_table(2)),
    ({}, {"init": lambda key: 2 * init(key)}),
    ({}, {"loss": lambda w, y: 2 * loss(w, y) if len(y) == 1 else loss(w, y)}),  # when held out
]


@pytest.mark.parametrize(("old", "new"), few(CHANGES, 1, pytest.mark.slow))
def test_a_changed_program_is_refused(old, new, tmp_path):
    options = only(optax.sgd(0.1)) | {"checkpoint": tmp_path, "seeds": 1, "steps": 2}
    compare(**options | old)
    with pytest.raises(ValueError, match="transformation of 'a' was"):
        compare(**options | new)


@pytest.mark.slow
def test_a_loss_that_has_changed_for_a_later_shape_alone_is_refused(tmp_path):
    options = only(optax.sgd(0.1)) | {"checkpoint": tmp_path, "stream": RAGGED, "held_out": None}
    compare(**options)
    with pytest.raises(ValueError, match="treated some batches in another way"):
        compare(**options, loss=lambda w, y: 2 * loss(w, y) if len(y) == 3 else loss(w, y))


@pytest.mark.slow
def test_other_data_or_settings_are_refused(tmp_path):
    options = only(optax.sgd(0.1)) | {"checkpoint": tmp_path, "seeds": 1}
    compare(**options)
    recut = [*TARGETS[:10], *np.split(np.concatenate(TARGETS[10:]), [3])]
    for change, words in [
        ({"stream": TARGETS[::-1]}, "another stream"),
        ({"stream": TARGETS[:11]}, "a longer one"),
        ({"stream": recut}, "another stream"),
        ({"held_out": SETS | {"first": np.zeros((3, 2))}}, "checksum of held_out"),
        ({"seeds": 3}, "seeds was"),
        ({"delay": 1}, "delay was"),
    ]:
        with pytest.raises(ValueError, match=words):
            compare(**options | change)
    (tmp_path / "settings.json").write_text(json.dumps({"transformations": ["a"]}))
    with pytest.raises(ValueError, match="an earlier release"):
        compare(**options)


def test_programs_are_not_mistaken_for_each_other():
    x, y, called = jnp.ones(2), jnp.zeros(2), []
    assert programs.Program(lambda a, b: -a)(x, y).tolist() == [-1, -1]
    assert programs.Program(lambda a, b: {"b": -b})(x, y)["b"].tolist() == [0, 0]
    for name in "ab":
        note = lambda name=name: called.append(name)  # noqa: E731
        programs.Program(lambda x, note=note: jax.debug.callback(note) or x)(x)
        jax.effects_barrier()
    assert called == ["a", "b"]


@pytest.mark.sweep
def test_another_process_resumes_even_if_jax_keeps_constants_out_of_the_text(tmp_path):
    def run(entry, hash_seed):
        code = (
            "from tests.keeping.test_compare_resumes import *\n"
            "tx = lambda key: cbopt.plastic(cbopt.adam(0.1), key=key)\n"
            f"compare(**only(tx), **with_table({entry}), checkpoint={str(tmp_path)!r})"
        )
        settings = {"PYTHONHASHSEED": hash_seed, "JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, cwd=ROOT, env=os.environ | settings, capture_output=True
        ).stderr

    run(1, "1")
    assert b"Resuming after step 12" in run(1, "2") and b"another run" in run(2, "1")


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_does_not_become_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orbax.checkpoint.CheckpointManager", None)
    with pytest.raises(ValueError, match="this is a URL"):
        compare(checkpoint=url)
    assert not list(tmp_path.iterdir())
