"""The schedules, against their formulas."""

import math

import jax
import numpy as np
import optax
import pytest

from cbopt import schedules

LAST_COUNT = np.iinfo(np.int32).max
COUNTS = [0, 1, 9, 10, 15, 20, 3999, 4000, 123_456_789, LAST_COUNT]
RAMP = optax.linear_schedule(1.0, 0.0, 128)  # A power of two, so that it ends at exactly 0.


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (schedules.noam(2.0), lambda k: 2 / 512**0.5 * min((k + 1) ** -0.5, (k + 1) / 4000**1.5)),
        (schedules.periodic_cosine(0.5, 10, 0.1), lambda k: 0.3 + 0.2 * math.cos(math.pi * k / 10)),
        (schedules.combine(RAMP, RAMP, 3.0), lambda k: 3 * max(0, 1 - k / 128) ** 2),
        (schedules.combine(RAMP, 3.0, reduction="sum"), lambda k: 3 + max(0, 1 - k / 128)),
        (schedules.combine(RAMP, 3.0, reduction="mean"), lambda k: 1.5 + max(0, 0.5 - k / 256)),
        (schedules.lr_coupled(0.1, RAMP, 0.5, power=2.0), lambda k: 0.4 * max(0, 1 - k / 128) ** 2),
    ],
)
def test_values(schedule, formula):
    expected = [formula(k) for k in COUNTS]
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(np.int32(COUNTS)), expected, rtol=1e-5)
    np.testing.assert_allclose([schedule(k) for k in COUNTS], expected, rtol=1e-5)


@pytest.mark.parametrize("group_scale", [0.5, RAMP])
def test_half_the_learning_rate_at_half_the_scale_gives_a_quarter(group_scale):
    assert schedules.lr_coupled(1.0, 5e-4, 1e-3, group_scale)(64) == 0.25


def test_coupling_at_and_below_zero():
    assert schedules.lr_coupled(0.5, RAMP, 1.0, power=0.0)(128) == 0.5
    assert schedules.lr_coupled(0.5, lambda _: -1.0, 1.0, lambda _: -1.0)(0) == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: schedules.noam(warmup_steps=0), "warmup_steps must be positive"),
        (lambda: schedules.periodic_cosine(0.1, 0), "decay_steps must be positive"),
        (lambda: schedules.combine(), "at least one"),
        (lambda: schedules.combine(RAMP, reduction="max"), "reduction must be"),
        (lambda: schedules.lr_coupled(0.1, RAMP, 0.0), "base_learning_rate must be positive"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
