import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbopt.suite.regression import SlowBits
from cbopt.suite.vision import PermutedOnce

KEY = jax.random.key(0)


def test_one_slow_bit_flips_between_tasks():
    problem = SlowBits(200, 1, 5, "one", "paper")
    x, _ = jax.vmap(lambda index: problem.task(None, KEY, index))(jnp.arange(20))
    assert (x[:, :, :15] == x[:, :1, :15]).all()
    assert np.abs(np.diff(x[:, 0, :15], axis=0)).sum(1).tolist() == [1] * 19
    assert x[:, :, 15:].mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("target", "needed"), [("paper", (14, 15)), ("code", (14, 17))])
def test_a_target_unit_fires_when_enough_bits_match_its_signs(target, needed):
    signs = np.asarray(jax.random.rademacher(KEY, (23, 100)))
    x = np.random.default_rng(0).integers(0, 2, (500, 20))
    matches = ((2 * x - 1)[:, :, None] == signs[:20]).sum(1)
    # In the paper the bias is a 21st input that is always on, and 15 of the 21 must match.
    # In the authors' code a unit with a negative bias needs two more.
    fires = matches >= np.where(signs[20] > 0, *needed)
    found = SlowBits(500, 1, 5, "one", target).targets(KEY, jnp.asarray(x, jnp.float32))
    np.testing.assert_array_equal(found, fires @ signs[21] + signs[22, 0])


def test_a_task_permutes_the_pixels_of_distinct_images():
    data = (jnp.arange(50.0)[:, None] * 100 + jnp.arange(12), jnp.arange(50))
    (x, y), (other, _) = (PermutedOnce(30, 1, 4, 12, 50).task(data, KEY, index) for index in (0, 1))
    assert len(set(y.tolist())) == 30
    np.testing.assert_array_equal(np.sort(x, 1), data[0][y])
    assert (x % 100 == x[0] % 100).all()
    assert (x[0] % 100 != other[0] % 100).any()
