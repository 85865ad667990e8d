"""Keeps each unit's signals, and its utility, up to date."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt.plasticity.replacement import readings
from cbopt.plasticity.replacement.records import Measure, Signals
from cbopt.plasticity.replacement.typical import typical
from cbopt.plasticity.replacement.utilities import (
    ACTIVATION_SIGNALS,
    AVERAGED_SIGNALS,
    WEIGHT_SIGNALS,
    Utility,
)
from cbopt.units.stats import ActivationStats

_SPIKE = 5


@dataclasses.dataclass(frozen=True)
class Tracker:
    """The running averages behind a utility.

    A group's signals hold those averages, their total weight `mass` (1 - decay^readings, which
    corrects their bias), and the latest value of each signal that is read only when due.

    `damps_spikes` is for methods that compare units with their group's mean: beside the units that
    one wild batch has hit, all the others would look useless.
    """

    utility: Utility
    decay: ArrayLike
    track_weights: bool
    bias_correction: bool
    damps_spikes: bool = False

    @property
    def needs_activations(self) -> bool:
        return bool(self.utility.reads(ACTIVATION_SIGNALS))

    @property
    def reads_tensors(self) -> bool:
        """Whether a reading passes over weights or gradients."""
        return self._averages_utility or not set(self._averaged) <= set(ACTIVATION_SIGNALS)

    @property
    def _averages_utility(self) -> bool:
        return self.track_weights and bool(self.utility.reads(WEIGHT_SIGNALS))

    @property
    def _averaged(self) -> tuple[str, ...]:
        names = ("utility",) if self._averages_utility else self.utility.reads(AVERAGED_SIGNALS)
        needs_mean = "deviation" in self.utility.signals and "mean" not in names
        return ("mean", *names) if needs_mean else names

    @property
    def _read_when_due(self) -> tuple[str, ...]:
        return self.utility.reads(("noise",) + (() if self._averages_utility else WEIGHT_SIGNALS))

    def init(self, shape: tuple[int, ...], measure: Measure) -> Signals:
        averages = {name: jnp.zeros(shape, jnp.float32) for name in ("mass", *self._averaged)}
        return self.refresh(averages, measure)

    def check(self, signals: Signals) -> None:
        expected = {"mass", *self._averaged, *self._read_when_due}
        if set(signals) != expected:
            raise ValueError(
                f"The state tracks the signals {sorted(signals)}, but this utility needs "
                f"{sorted(expected)}. After a change of utility or track_weights, carry it over "
                "with cbopt.adopt_state(tx, params, state)."
            )

    def refresh(self, signals: Signals, measure: Measure) -> Signals:
        return signals | {name: measure(name) for name in self._read_when_due}

    def forget(self, signals: Signals, units: jax.Array) -> Signals:
        cleared = ("mass", "outgoing", *self._averaged)
        return {k: jnp.where(units, 0, v) if k in cleared else v for k, v in signals.items()}

    def read(
        self,
        signals: Signals,
        stats: ActivationStats | None,
        measure: Measure,
        sampled: jax.Array | bool,
        existed: jax.Array,
    ) -> Signals:
        """Takes one reading into the averages.

        A unit skips it if it is not finite, or if it is a reading of the unit's predecessor.
        """
        if not self._averaged:
            return signals
        reading = self._reading(signals, stats, measure)
        valid = functools.reduce(jnp.logical_and, map(jnp.isfinite, reading.values()), existed)
        valid &= sampled
        if self.damps_spikes:
            reading, valid = self._damped(signals, reading, valid)
        return signals | {
            name: jnp.where(valid, self._blend(signals[name], value), signals[name])
            for name, value in {**reading, "mass": jnp.float32(1)}.items()
        }

    def utility_of(self, signals: Signals) -> jax.Array:
        averages = {
            name: self._corrected(signals[name], signals["mass"]) for name in self._averaged
        }
        return averages["utility"] if self._averages_utility else self.utility(signals | averages)

    def is_known(self, signals: Signals) -> jax.Array | bool:
        """Which units have a utility. With no reading yet, the corrected average is 0/0."""
        return signals["mass"] > 0 if self._averaged and self.bias_correction else True

    def _reading(
        self, signals: Signals, stats: ActivationStats | None, measure: Measure
    ) -> Mapping[str, jax.Array]:
        def now(name: str) -> jax.Array:
            if name == "utility":
                return self.utility({name: now(name) for name in self.utility.signals})
            if stats is None or name not in ACTIVATION_SIGNALS:
                return signals[name] if name == "noise" else measure(name)
            if name != "deviation":
                return readings.activation_signal(name, stats)
            mean, mass = (
                self._blend(signals["mean"], now("mean")),
                self._blend(signals["mass"], 1.0),
            )
            return readings.deviation(stats, self._corrected(mean, mass))

        return {name: now(name) for name in self._averaged}

    def _damped(
        self, signals: Signals, reading: Mapping[str, jax.Array], valid: jax.Array
    ) -> tuple[Mapping[str, jax.Array], jax.Array]:
        """A reading far above its group's averages raises them all alike, so a lasting rise ends
        up accepted, and a passing one changes no unit's standing."""
        mass, known = signals["mass"], signals["mass"] > 0
        usual = {name: signals[name] / jnp.where(known, mass, 1) for name in reading}
        sizes = reading.keys() - {"mean", "active"}
        is_spike = jnp.zeros_like(valid)
        for name in sorted(sizes):
            level = typical(usual[name], known)
            is_spike |= (level > 0) & (typical(reading[name], valid) > _SPIKE * level)
        damped = {
            name: jnp.where(is_spike, usual[name] * (_SPIKE if name in sizes else 1), value)
            for name, value in reading.items()
        }
        return damped, valid & (known | ~is_spike)

    def _blend(self, average: jax.Array, value: ArrayLike) -> jax.Array:
        keep = jnp.asarray(self.decay, jnp.float32)
        return keep * average + (1 - keep) * value

    def _corrected(self, average: jax.Array, mass: jax.Array) -> jax.Array:
        return average / jnp.where(mass > 0, mass, 1) if self.bias_correction else average
