"""The stateless steps: boostr's cases, its rules in numpy, and its refusals."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbopt import fused
from cbopt.kernels import route

ADAMW = (1e-3, 0.9, 0.999, 1e-8, 0.01, 1e-3 * 0.001**0.5 / 0.1)


@pytest.fixture(params=["jax.numpy", "kernel"], autouse=True)
def by_each_route(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(route, "MIN_KERNEL_SIZE", 0)


def fresh(*values):
    """(param, grad, m, v) before the first step, with a gradient of a tenth of the parameter."""
    param = jnp.array(values)
    return param, param / 10, jnp.zeros_like(param), jnp.zeros_like(param)


def test_boostr_cases():
    param, m, v = fused.adamw_step(*fresh(1.0, 2.0, 3.0, 4.0), *ADAMW)
    assert param[0] < 1 and m[0] > 0 and v[0] > 0
    param, _ = fused.sgd_step(*fresh(1.0, 2.0)[:2], None, 0.1, 0.0, 0.0, 0.0, False)
    np.testing.assert_allclose(param, [0.99, 1.98], rtol=0, atol=1e-6)
    param, accum = fused.adagrad_step(*fresh(1.0, 2.0)[:3], 0.1, 1e-10, 0.0)
    np.testing.assert_allclose(param, [0.9, 1.9], rtol=0, atol=1e-4)
    assert accum[0] > 0


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_multi_tensor_equals_single_calls_exactly(wrap):
    groups = [fresh(1.0, 2.0), fresh(3.0, 4.0, 5.0)]
    singles = [wrap(fused.adamw_step)(*group, *ADAMW) for group in groups]
    chex.assert_trees_all_equal(wrap(fused.multi_tensor_adamw)(groups, *ADAMW), singles)
    assert fused.multi_tensor_adamw([], *ADAMW) == []


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_rules(dtype, tolerance):
    p, g, m, v = tensors = np.random.default_rng(0).uniform(0.1, 2, (4, 37)).astype(dtype)
    decayed, new_m, new_v = g + 0.2 * p, 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
    buffer, total = 0.9 * m + 0.7 * decayed, v + decayed**2

    def expect(actual, *expected):
        assert {x.dtype.name for x in actual} == {dtype}
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)

    with jax.enable_x64(True):
        adamw = 0.98 * p - 0.3 * new_m / (np.sqrt(new_v) + 0.01)
        expect(fused.adamw_step(*tensors, 0.1, 0.9, 0.99, 0.01, 0.2, 0.3), adamw, new_m, new_v)
        lamb = new_m / 0.4 / (np.sqrt(new_v / 0.3) + 0.01) + 0.2 * p
        expect(fused.lamb_step(*tensors, 0.9, 0.99, 0.01, 0.2, 0.4, 0.3), lamb, new_m, new_v)
        adagrad = p - 0.1 * decayed / (np.sqrt(total) + 0.01)
        expect(fused.adagrad_step(p, g, v, 0.1, 0.01, 0.2), adagrad, total)
        for sgd in (fused.sgd_step, jax.jit(fused.sgd_step, static_argnums=7)):
            expect(sgd(p, g, m, 0.1, 0.9, 0.3, 0.2, False), p - 0.1 * buffer, buffer)
            expect(
                sgd(p, g, m, 0.1, 0.9, 0.3, 0.2, True), p - 0.1 * (decayed + 0.9 * buffer), buffer
            )
            expect(sgd(p, g, None, 0.1, 0.9, 0.3, 0.2, True), p - 0.19 * decayed, decayed)
            expect(sgd(p, g, m, 0.1, 0.0, 0.3, 0.2, True), p - 0.1 * decayed, decayed)


CALLS = {
    "adamw_step": (4, lambda *x: fused.adamw_step(*x, *ADAMW)),
    "multi_tensor_adamw": (4, lambda *x: fused.multi_tensor_adamw([fresh(1.0), x], *ADAMW)),
    "sgd_step": (3, lambda *x: fused.sgd_step(*x, 0.1, 0.9, 0.0, 0.0, False)),
    "adagrad_step": (3, lambda *x: fused.adagrad_step(*x, 0.1, 1e-10, 0.0)),
    "lamb_step": (4, lambda *x: fused.lamb_step(*x, 0.9, 0.999, 1e-6, 0.0, 0.1, 0.001)),
}


@pytest.mark.parametrize("name", CALLS)
def test_refusals_name_the_operation(name):
    count, call = CALLS[name]
    good = [jnp.ones(2)] * count
    for i in range(1, count):
        with pytest.raises(ValueError, match=f"{name}: shape mismatch"):
            call(*good[:i], jnp.ones(1), *good[i + 1 :])
        with pytest.raises(ValueError, match=f"{name}: dtype mismatch"):
            call(*good[:i], jnp.ones(2, "float16"), *good[i + 1 :])
    for dtype in ("float16", "bfloat16", "int32"):
        with pytest.raises(ValueError, match=f"{name}: unsupported dtype {dtype}"):
            call(*(x.astype(dtype) for x in good))


def test_scalars_are_validated():
    with pytest.raises(ValueError, match="wd must be nonnegative"):
        fused.adagrad_step(*fresh(1.0)[:3], 0.1, 1e-10, -0.1)
