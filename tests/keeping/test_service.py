"""The example of a model in service learns, and resumes to the same bits after `kill -9`."""

import subprocess
import sys

import chex
import orbax.checkpoint as ocp
import pytest

from tests.processes import ROOT


@pytest.mark.sweep
def test_it_resumes_after_a_kill(tmp_path):
    def command(name, steps=1000):
        options = "--steps", str(steps), "--checkpoint", tmp_path / name
        return [sys.executable, ROOT / "examples/service.py", *options]

    with subprocess.Popen(command("killed", 10**6), stdout=subprocess.PIPE) as service:
        for _ in range(2):  # The first checkpoint is then whole, and the second under way.
            service.stdout.readline()
        service.kill()
    resumed, whole = (
        subprocess.check_output(command(name), text=True).splitlines()
        for name in ("killed", "whole")
    )
    assert 0 < len(resumed) < len(whole) and resumed == whole[-len(resumed) :]
    assert float(whole[-1].split()[-1]) < 20  # The noise alone gives 8.
    with ocp.StandardCheckpointer() as checkpointer:
        saved = (checkpointer.restore(tmp_path / x / "1000/default") for x in ("killed", "whole"))
        chex.assert_trees_all_equal(*saved)
