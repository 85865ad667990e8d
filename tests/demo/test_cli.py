import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from cbopt.comparison import checkpoints
from cbopt.demo import cli, methods

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TINY = ["--seeds", "2", "--tasks", "3", "--examples", "64"]


def demo(*options):
    return cli.main(["demo", *map(str, options)])


def numbers(path):
    found = json.loads(path.read_text())["methods"]
    return {label: {k: np.array(v) for k, v in curves.items()} for label, curves in found.items()}


@pytest.mark.optimised
def test_continual_backprop_keeps_learning_the_regression(tmp_path, capsys):
    assert demo("--seeds", 8, "--tasks", 30, "--out", tmp_path) == 0
    plain, cured = numbers(tmp_path / "regression.json").values()
    assert plain["metric"].shape == (8, 30)
    assert cured["metric"][:, -10:].mean() < 0.8 * plain["metric"][:, -10:].mean()
    assert cured["dead_share"][:, -10:].mean() < 0.5 * plain["dead_share"][:, -10:].mean()
    shown = capsys.readouterr()
    assert f"{plain['metric'][:, -3:].mean():.2f} ± " in shown.out
    assert "task 30/30" in shown.err
    assert (tmp_path / "regression.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.sweep
def test_every_method_runs_and_makes_a_difference(tmp_path):
    sooner = {
        "continual_backprop": ":replacement_rate=0.1,maturity_steps=2",
        "redo": ":replace_every=4,threshold=0.5",
        "selective_reinit": ":every=4,fraction=0.2",
        "clip_weights": ":kappa=1",
        "snr": ":threshold=0.999",
    }
    labels = [name + sooner.get(name, "") for name in methods.NAMES]
    assert (
        demo("--seeds", 4, "--tasks", 3, "--examples", 200, "--out", tmp_path, "--methods", *labels)
        == 0
    )
    results = numbers(tmp_path / "regression.json")
    # So short a run is healthy, and these two leave its weights alone.
    assert all(results.pop(name)["total_pull"].max() == 0 for name in ("rewind", "plastic"))
    ends = {curves["weight_magnitude"][:, -1].sum() for curves in results.values()}
    assert len(ends) == len(labels) - 2


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_numbers(tmp_path, capsys):
    options = ["--seeds", "2", "--tasks", "8", "--examples", "2000"]
    options += ["--methods", "continual_backprop:replacement_rate=0.001", "backprop"]
    saves = tmp_path / "saves"
    resumable = [*options, "--checkpoint", saves, "--out", tmp_path / "resumed"]
    process = subprocess.Popen([sys.executable, "-m", "cbopt", "demo", *resumable])
    while process.poll() is None and not (saves / "1").exists():
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -9
    (saves / "15.orbax-checkpoint-tmp").mkdir()  # as a kill in the middle of a save leaves it

    assert demo(*resumable) == 0
    assert "Resuming after" in capsys.readouterr().err
    assert demo(*options, "--out", tmp_path / "whole") == 0
    resumed, whole = (
        (tmp_path / run / "regression.json").read_text() for run in ("resumed", "whole")
    )
    assert resumed == whole

    assert demo(*resumable, "--seeds", 3) == 2
    assert "seeds was 2, now 3" in capsys.readouterr().err


@pytest.mark.slow
def test_a_diverged_run_says_so(tmp_path, capsys):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "d.npz", x_train=rng.random((64, 3, 3)), y_train=rng.integers(0, 4, 64))
    options = ["--optimizer", "sgd", "--learning-rate", 1e30, "--methods", "backprop"]
    assert demo("permuted", "--data", tmp_path, *TINY, *options, "--out", tmp_path) == 0
    shown = capsys.readouterr()
    assert shown.out.count("| diverged") == 5 and "diverged" in shown.err
    assert set(numbers(tmp_path / "permuted.json")["backprop"]["metric"].ravel()) == {None}


def test_an_output_that_cannot_be_written_fails_before_training(tmp_path, capsys):
    (tmp_path / "regression.png").mkdir()  # Unlike a permission, this also stops root.
    assert demo(*TINY, "--out", tmp_path) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "regression.png" in line and not (tmp_path / "regression.json").exists()


def test_a_comparison_of_an_earlier_release_is_not_called_damaged(tmp_path):
    with checkpoints.open_checkpoints(tmp_path, {}) as manager:
        manager.save(1, args=ocp.args.StandardSave({"curves": np.ones(3)}))
        with pytest.raises(ValueError, match="finish it with that release"):
            checkpoints.restore(manager, 1, [np.ones(3)])


def test_a_checkpoint_with_a_changed_byte_is_refused(tmp_path):
    tree = {"curves": np.random.default_rng(0).integers(0, 256, 4000, np.uint8)}
    with checkpoints.open_checkpoints(tmp_path, {}) as manager:
        checkpoints.save(manager, 1, tree)
        np.testing.assert_array_equal(
            checkpoints.restore(manager, 1, tree)["curves"], tree["curves"]
        )
    part = tree["curves"][2000:2016].tobytes()  # Random bytes are stored as they are.
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes().replace(part, bytes([part[0] ^ 1]) + part[1:]))
    with (
        checkpoints.open_checkpoints(tmp_path, {}) as manager,
        pytest.raises(ValueError, match="damaged checkpoint"),
    ):
        checkpoints.restore(manager, 1, tree)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("permuted", "needs --data"),
        ("permuted --data nowhere", "nowhere: no such file"),
        ("long-languages", "needs --data"),
        ("long-languages --data .", "three or more languages"),
        ("--weight-decay -1", "weight_decay must be"),
        ("permuted --flip all", "--flip does not apply"),
        ("--data .", "cbopt demo permuted"),
        ("--seeds 0", "--seeds must be from 1"),
        ("--batch-size 7", "multiple of --batch-size"),
        ("--learning-rate -1", "learning_rate must be"),
        ("--methods cbp", "choose from backprop"),
        ("--methods redo redo", "twice"),
        ("--methods redo:tau=1", "threshold"),
        ("--methods redo:threshold=high", "threshold must be"),
        ("--methods continual_backprop:track_weights=no", "track_weights must be"),
        ("--checkpoint .", "holds other files"),
        ("--out file", "file"),
        ("--seeds 1000000000", "GB of memory"),
        ("--tasks 1000000000 --seeds 1000", "GB of memory"),
        ("--examples 1000000000", "GB of memory"),
        ("dqn --width 1000000000", "GB of memory"),
    ],
)
def test_a_bad_option_gets_one_line(options, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert demo(*options.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.optimised
def test_continual_backprop_keeps_learning_permuted_fashion_mnist(tmp_path):
    # Rounding differs between CPUs and training magnifies it, so three seeds would be too few.
    assert demo("permuted", "--data", FASHION_MNIST, "--seeds", 6, "--out", tmp_path) == 0
    plain, cured = numbers(tmp_path / "permuted.json").values()
    assert plain["metric"][:, -5:].mean() < plain["metric"][:, :5].mean() - 2
    assert cured["metric"][:, -5:].mean() >= plain["metric"][:, -5:].mean() + 1.5
    assert cured["dead_share"][:, -5:].mean() < 0.08
