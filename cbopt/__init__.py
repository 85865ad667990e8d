"""Continual backprop and single-pass optimizers for JAX, as optax transformations."""

from cbopt import diagnostics, fused, schedules
from cbopt._core.stepping import step
from cbopt.clipping import clip_by_tensor_norm
from cbopt.kernels import cpu_kernels
from cbopt.optimizers.adafactor import adafactor
from cbopt.optimizers.adagrad import adagrad
from cbopt.optimizers.adam import adam, adamw
from cbopt.optimizers.adan import adan
from cbopt.optimizers.groups import by_path
from cbopt.optimizers.lamb import lamb
from cbopt.optimizers.lbfgs import lbfgs
from cbopt.optimizers.lion import lion
from cbopt.optimizers.muon import muon
from cbopt.optimizers.rmsprop import rmsprop
from cbopt.optimizers.sgd import sgd
from cbopt.plasticity.clip_weights import clip_weights
from cbopt.plasticity.continual_backprop import continual_backprop
from cbopt.plasticity.l2_init import l2_init
from cbopt.plasticity.redo import redo
from cbopt.plasticity.repeating import repeat_reset
from cbopt.plasticity.reporting import report
from cbopt.plasticity.selective_reinit import selective_reinit
from cbopt.plasticity.shrink_and_perturb import shrink_and_perturb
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
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adan",
    "by_path",
    "clip_by_tensor_norm",
    "clip_weights",
    "continual_backprop",
    "cpu_kernels",
    "diagnostics",
    "find_units",
    "fused",
    "l2_init",
    "lamb",
    "lbfgs",
    "lion",
    "muon",
    "observe",
    "redo",
    "repeat_reset",
    "report",
    "rmsprop",
    "schedules",
    "selective_reinit",
    "sgd",
    "shrink_and_perturb",
    "step",
]
