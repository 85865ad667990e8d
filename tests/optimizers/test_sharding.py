"""Runs sharded.py in a process with two CPU devices."""

import os
import pathlib
import subprocess
import sys

import pytest

QUICK = "adamw or never_gathered or lifelong_with_inputs"


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(QUICK, marks=pytest.mark.slow),
        pytest.param(f"not ({QUICK})", marks=pytest.mark.sweep),
    ],
)
def test_on_two_devices(selection):
    checks = pathlib.Path(__file__).with_name("sharded.py")
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "CBOPT_CPU_KERNELS": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", selection, str(checks)]
    result = subprocess.run(command, env=os.environ | devices, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
