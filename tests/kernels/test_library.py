"""Loading the library, doing without it, and its independence of the number of threads."""

import functools
import os
import pickle
import subprocess
import sys
import uuid
import warnings

import jax
import pytest
from jax.experimental.serialize_executable import serialize

import cbopt
from cbopt.kernels import library

DIGEST = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, cbopt
cbopt.cpu_kernels(require=True)
rng = np.random.default_rng(0)
shapes = [(700, 900), (300_001,)]
params, grads = ([rng.standard_normal(s, np.float32) for s in shapes] for _ in range(2))
for tx in (cbopt.adamw(0.1), cbopt.lamb(0.1), cbopt.adafactor(0.1, clip_threshold=0.5)):
    stepped = jax.jit(lambda p, g: cbopt.step(tx, p, tx.init(p), g))(params, grads)
    print([hashlib.sha256(np.asarray(x)).hexdigest() for x in jax.tree.leaves(stepped)])
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not cbopt.cpu_kernels() or sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="needs the kernels, and cores to take away",
)
def test_one_thread_gives_the_same_bits_as_many():
    # XLA sizes its thread pool by the cores that the process may use.
    one, many = (subprocess.check_output([sys.executable, "-c", DIGEST, n]) for n in ("1", "64"))
    assert one == many and len(one.splitlines()) == 3


def test_the_switch(monkeypatch):
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    assert cbopt.cpu_kernels() is False
    with pytest.raises(RuntimeError, match="CBOPT_CPU_KERNELS is 0"):
        cbopt.cpu_kernels(require=True)
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "off")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        cbopt.cpu_kernels()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs JAX on the CPU")
@pytest.mark.parametrize(
    ("name", "reason"), [("absent", "not built"), ("loops.h", "failed to load")]
)
def test_a_missing_or_broken_library_falls_back_and_says_why(name, reason, monkeypatch):
    monkeypatch.delenv("CBOPT_CPU_KERNELS", raising=False)
    monkeypatch.setattr(library, "FILE_NAME", name)
    monkeypatch.setattr(library, "_register", functools.cache(library._register.__wrapped__))
    with pytest.raises(RuntimeError, match=reason):
        cbopt.cpu_kernels(require=True)
    tx, params = cbopt.lion(0.25), jax.numpy.ones(1 << 15)
    with pytest.warns(RuntimeWarning, match=reason):
        assert (cbopt.step(tx, params, tx.init(params), params)[0] == 0.75).all()
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    with warnings.catch_warnings(action="error"):
        cbopt.step(tx, params, tx.init(params), params)


LOAD = """
import pickle, sys
import jax, cbopt
from jax.experimental.serialize_executable import deserialize_and_load
saved, arguments = pickle.load(sys.stdin.buffer)
print(deserialize_and_load(*saved)(*arguments)[0].mean())
"""


@pytest.mark.skipif(not cbopt.cpu_kernels(), reason="the CPU kernels are not in use")
def test_a_compiled_step_loads_in_a_new_process():
    tx, params = cbopt.lion(0.25), jax.numpy.ones(1 << 15)
    arguments = params, tx.init(params), params
    step = functools.partial(cbopt.step, tx)
    # XLA cannot save a program that came from the compilation cache. A new name misses it.
    step.__name__ = f"step_{uuid.uuid4().hex}"
    compiled = jax.jit(step).lower(*arguments).compile()
    assert "cbopt_step" in compiled.as_text()
    saved = pickle.dumps((serialize(compiled), arguments))
    assert subprocess.check_output([sys.executable, "-c", LOAD], input=saved) == b"0.75\n"
