"""On real images and a real model, `lifelong` is never far behind an AdamW that was tuned."""

import argparse
import os
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks.lifelong import candidates, problems
from benchmarks.lifelong.study import Study
from cbopt.suite import catalogue

ROOT = Path(__file__).resolve().parents[2]
GERMAN = ROOT / "build/languages/de.txt"
IMAGES = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@pytest.mark.optimised
@pytest.mark.skipif(not IMAGES.exists(), reason="needs Fashion-MNIST")
@pytest.mark.parametrize("work", ["repeated epochs", "a CNN at batch 256"])
def test_it_is_within_a_twentieth_of_tuned_adamw(work, tmp_path):
    if work == "repeated epochs":
        loaded = catalogue.load("warm-start", IMAGES, {}, str)
    else:
        settings = {"batch_size": 256, "examples": 25_600, "tasks": 6}
        loaded = catalogue.load("steady-images", IMAGES, settings, str)
        loaded = problems.as_problem(loaded, "cnn", problems.SteadyConvolutions)
    study = Study(loaded, tmp_path, seeds=3, start=0.5)
    build, numbers = study.tuned(candidates.ADAMW)
    assert study.scores(candidates.lifelong).mean() > 0.95 * study.scores(build, **numbers).mean()


@pytest.mark.others
@pytest.mark.skipif(not GERMAN.exists(), reason="needs `make build/languages`")
def test_it_does_not_wreck_a_pretrained_model(monkeypatch, tmp_path):
    """The example as the manual runs it."""
    licences, german = tmp_path / "licences.txt", tmp_path / "german.txt"
    names = ("GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3")
    licences.write_bytes(
        b"".join(Path("/usr/share/common-licenses", x).read_bytes() for x in names)
    )
    german.write_text(GERMAN.read_bytes()[:400_000].decode(errors="ignore"), "utf-8")

    def losses(run, *options):
        arguments = [argparse.__file__, licences, german, "--seeds", 1, "--runs", run, *options]
        monkeypatch.setattr(sys, "argv", ["pretrained.py", *map(str, arguments)])
        summary = runpy.run_path(str(ROOT / "examples/pretrained.py"))["result"].summary[run]
        return summary["online"].mean(), summary["held_out"].mean()

    rivals = zip(*(losses("plain", "--rate", rate) for rate in (3e-5, 1e-4, 3e-4)), strict=True)
    for own, theirs in zip(losses("lifelong"), rivals, strict=True):
        assert own < 1.02 * min(theirs)
