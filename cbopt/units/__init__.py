"""Declaring, finding and observing units."""

from cbopt.units.declare import Axis, Units
from cbopt.units.stats import ActivationStats, activation_stats

__all__ = ["ActivationStats", "Axis", "Units", "activation_stats"]
