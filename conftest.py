"""Compiling is most of the tests' time, so by default XLA does not optimise, and keeps its work.

JAX reads these variables when it is imported, which is after this. Subprocesses inherit them.
"""

import gc
import importlib.metadata
import os


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="use the optimising compiler, as users do"
    )


def pytest_configure(config):
    gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage.
    if config.getoption("optimised"):
        return
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("jax"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones abort on this flag.
        os.environ["XLA_FLAGS"] = (
            f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
        )


def pytest_runtest_teardown(item, nextitem):
    # Each compiled program maps memory, and the sweeps' would pass Linux's limit on mappings.
    if item.get_closest_marker("sweep") and nextitem and nextitem.path != item.path:
        importlib.import_module("jax").clear_caches()
