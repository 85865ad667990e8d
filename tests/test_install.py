"""The package installs in every usual way, and runs outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.sweep
ROOT = Path(__file__).resolve().parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip may be given. `build` makes the wheel from the sdist, as a release would."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory, sources):
    """The commands of a new environment, which has only what the package asks for."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", sources["wheel"])
    return folder / "bin"


def test_each_source_runs_the_demo(sources, scripts, tmp_path):
    without_compiler = ("sdist", {"CXX": str(tmp_path / "missing")}, "off")
    compile_error = ("sdist", {"CXXFLAGS": "-DRunTasks=1"}, "off")
    usual = ((name, {}, "on") for name in sources)
    for source, variables, kernels in [*usual, without_compiler, compile_error]:
        reinstall = ["install", "--no-deps", "--no-cache-dir", "--force-reinstall"]
        run(scripts / "pip", *reinstall, sources[source], env=os.environ | variables)
        tiny = ["--seeds", "2", "--tasks", "2", "--examples", "64"]
        shown = run(scripts / "cbopt", "demo", *tiny, cwd=tmp_path)
        assert f"CPU kernels: {kernels}" in shown.stderr, source
        assert "continual_backprop" in shown.stdout, source
        (tmp_path / "cbopt-results/regression.png").unlink()
        assert list(scripts.parent.glob("lib/*/site-packages/cbopt/py.typed")), source
