"""Kernels on several CPU devices."""

import pytest

import cbopt
from tests.processes import run_on_devices


@pytest.mark.slow
@pytest.mark.skipif(not cbopt.cpu_kernels(), reason="the CPU kernels are not in use")
def test_four_devices():
    run_on_devices(4, "tests/kernels/four_devices.py")
