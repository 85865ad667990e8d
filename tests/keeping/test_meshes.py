"""Runs `on_meshes.py` in a process that has four devices."""

import pytest

from tests.processes import run_on_devices


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param("explicit and not compare", marks=pytest.mark.slow),
        pytest.param("compare or not explicit", marks=pytest.mark.sweep),
    ],
)
def test_on_meshes(cases):
    run_on_devices(4, "tests/keeping/on_meshes.py", "-k", cases)
