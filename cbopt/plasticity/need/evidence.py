"""Whether a task has ended, from the gradients alone, for `consolidate`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

# The readings that each running average spans.
_TREND, _SIZE, _SPREAD = 4, 100, 1000
_SETTLING_READINGS = 20
# In standard deviations: an ordinary score, the largest, and the largest that counts as usual.
_ORDINARY, _LARGEST, _USUAL = 2.0, 10.0, 4.0
_LARGEST_LOG_RATIO = 3.0
_AGREEMENT = 0.7


class Evidence(NamedTuple):
    """Running averages of the slope h = Σ g·θ, and of its size Σ|g·θ|.

    Pairs hold two views of h. Over the usual size, it says how wrong the network is. Over the
    batch's own size, it is blind to the scale of the loss, which therefore raises no alarm.

    Attributes:
        readings: the steps so far that gave one.
        log_size: the usual size's logarithm.
        spread: the root mean square of each view.
        score: each view in the latest reading, over its spread.
        trend: the mean of the latest few scores.
    """

    readings: jax.Array
    log_size: jax.Array
    spread: jax.Array
    score: jax.Array
    trend: jax.Array

    @property
    def strength(self) -> jax.Array:
        """How many times its usual size the slope is, now and of late."""
        lasting = jnp.minimum(self.score[..., 0], self.trend[..., 0])
        return jnp.where(self.trend[..., 1] > _AGREEMENT, jnp.maximum(lasting, 0), 0)


def no_evidence() -> Evidence:
    floats = (jnp.zeros(shape, jnp.float32) for shape in ((), 2, 2, 2))
    return Evidence(jnp.zeros((), jnp.int32), *floats)


def after_reading(old: Evidence, slope: jax.Array, size: jax.Array) -> Evidence:
    """A step whose gradient is zero or not finite says nothing, and spoils no average."""
    readings = optax.safe_increment(old.readings)

    def share(span: int) -> jax.Array:
        return 1 / jnp.minimum(readings, span).astype(jnp.float32)

    is_usable = jnp.isfinite(size) & (size > 0)
    size = jnp.where(is_usable, size, 1)
    usual = jnp.where(old.readings > 0, old.log_size, jnp.log(size))
    excess = jnp.clip(jnp.log(size) - usual, -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    views = slope / size * jnp.stack([jnp.exp(excess), jnp.ones_like(excess)])

    is_settled = (readings > _SETTLING_READINGS) & (old.spread > 0)
    score = jnp.where(is_settled, views / jnp.where(is_settled, old.spread, 1), 0)
    # One batch, however wild, counts as an ordinary one. It takes a second to confirm it.
    most = jnp.where(jnp.abs(old.score) >= _ORDINARY, _LARGEST, _ORDINARY).astype(jnp.float32)
    score = jnp.clip(score, -most, most)
    counted = jnp.where(is_settled, jnp.clip(score, -_USUAL, _USUAL) * old.spread, views)
    # A change in the data gives no large negative slopes, so these show that the scale has risen.
    is_rescaled = score[0] < -_USUAL
    new = Evidence(
        readings,
        usual + excess * jnp.where(is_rescaled, 1, share(_SIZE)),
        jnp.sqrt(old.spread**2 + (counted**2 - old.spread**2) * share(_SPREAD)),
        score,
        old.trend + (score - old.trend) / _TREND,
    )
    return optax.tree.where(is_usable, new, old._replace(score=jnp.zeros_like(old.score)))
