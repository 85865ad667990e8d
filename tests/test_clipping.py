"""Clipping by each tensor's norm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbopt


def clip(grads, max_norm):
    tx = cbopt.clip_by_tensor_norm(max_norm)
    return tx.update(grads, tx.init(grads))[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_each_tensor_on_its_own(dtype):
    grads = [jnp.array(x, dtype) for x in ([[384], [512]], [3, -4], [0, 0], [])]
    clipped = clip(grads, 10.0)
    assert [x.tolist() for x in clipped] == [[[6], [8]], [3, -4], [0, 0], []]
    assert {x.dtype.name for x in clipped} == {dtype}


def test_integers_none_and_nan_pass():
    integers, none, nan = clip([jnp.array([100]), None, jnp.array([np.nan])], 1.0)
    assert integers == 100 and none is None and np.isnan(nan)


def test_the_threshold_is_differentiable_beside_a_zero_gradient():
    total = jax.grad(lambda c, g: sum(x.sum() for x in clip(g, c)), argnums=(0, 1))
    slope, (_, at_zero) = total(1.0, [jnp.array([3.0, 4.0]), jnp.zeros(1)])
    assert slope == pytest.approx(1.4) and at_zero == 1


def test_the_threshold_is_validated():
    with pytest.raises(ValueError, match="max_norm must be positive and finite; got 0"):
        cbopt.clip_by_tensor_norm(0)
