"""Whether what was learnt has become wrong, from the output layer's slope h = Σ g·(θ − θ₀)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

# The steps that the trend, the usual size and the swing look back over.
FEW_STEPS, ROUND, _MEMORY = 4, 100, 1000
# In usual sizes. One batch, however wild, then moves the trend by 1.
_LARGEST = 4.0


class Slope(NamedTuple):
    """Running averages of h. All but the first two are in its usual sizes.

    Attributes:
        readings: the steps so far that gave one.
        usual: its root mean square.
        score: the latest reading.
        trend: the mean of the latest few.
        swing: how far the trend has recently gone below zero.
    """

    readings: jax.Array
    usual: jax.Array
    score: jax.Array
    trend: jax.Array
    swing: jax.Array

    @classmethod
    def unread(cls) -> "Slope":
        return cls(jnp.zeros((), jnp.int32), *(jnp.zeros((), jnp.float32) for _ in range(4)))

    @property
    def evidence(self) -> jax.Array:
        """A change in the data swings h one way. Noise and a critic's targets swing it both."""
        return jnp.maximum(jnp.minimum(self.score, self.trend), 0) / jnp.maximum(self.swing, 1)

    def after(self, slope: jax.Array) -> "Slope":
        """A slope that is zero or not finite says nothing, and spoils no average."""
        readings = optax.safe_increment(self.readings)
        usual = jnp.where(self.usual > 0, self.usual, jnp.abs(slope))
        is_usable = jnp.isfinite(slope) & (slope != 0)
        score = jnp.clip(slope / usual, -_LARGEST, _LARGEST)
        # As a product, so that no square of a slope can overflow.
        usual *= jnp.sqrt(1 + (score**2 - 1) / jnp.minimum(readings, ROUND).astype(score.dtype))
        score = jnp.where(readings > ROUND, score, 0)
        trend = self.trend + (score - self.trend) / FEW_STEPS
        swing = jnp.maximum(self.swing * (1 - 1 / _MEMORY), -trend)
        new = Slope(readings, usual, score, trend, swing)
        return optax.tree.where(is_usable, new, self._replace(score=jnp.zeros_like(score)))
