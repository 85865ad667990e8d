"""JAX fixes its devices at start-up, so these tests start processes."""

import os
import socket
import subprocess
import sys

import chex
import numpy as np
import pytest

from tests.plasticity.sharded_training import REPLICATED, make_mesh, method, train_on_mesh
from tests.processes import ROOT, run_on_devices

# One case of each test. The others repeat them for more methods and meshes.
USUAL = (
    "(split_units_under_jit and Explicit and default and update) or (under_shard_map and default)"
    " or data_parallel or not_merged or need or (adopted and Explicit) or (each_device and vmap)"
    " or shapes0 or shape1"
)


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(USUAL, marks=pytest.mark.slow),
        pytest.param(f"not ({USUAL})", marks=pytest.mark.sweep),
    ],
)
def test_eight_devices(selection):
    run_on_devices(8, "tests/plasticity/eight_devices.py", "-k", selection)


@pytest.mark.slow
def test_two_processes_agree_with_one_device(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.plasticity.sharded_training", address]
    files = [tmp_path / f"{rank}.npz" for rank in range(2)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen([*command, str(rank), file], cwd=ROOT, env=environment)
        for rank, file in enumerate(files)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    params, masks = train_on_mesh(method(), make_mesh((1, 1)), REPLICATED)
    for file in files:
        result = dict(np.load(file))
        np.testing.assert_array_equal(result.pop("masks"), masks)
        chex.assert_trees_all_close(result, params, atol=1e-5)
