"""Declaring, finding and observing units."""

from cbopt.units.declare import Axis, Units
from cbopt.units.finding.find import find_units
from cbopt.units.finding.result import FoundUnits
from cbopt.units.observing.observe import observe
from cbopt.units.stats import ActivationStats, activation_stats

__all__ = [
    "ActivationStats",
    "Axis",
    "FoundUnits",
    "Units",
    "activation_stats",
    "find_units",
    "observe",
]
