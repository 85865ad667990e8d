"""Continual backprop and single-pass optimizers for JAX, as optax transformations."""

from cbopt import diagnostics, extend, fused, schedules
from cbopt._core.matrices import Matrix
from cbopt.accumulation import accumulate
from cbopt.adoption.adopt import adopt_state
from cbopt.adoption.pickles import load_pickle
from cbopt.averaging import average, evaluation_params
from cbopt.clipping import clip_by_tensor_norm
from cbopt.comparison.compare import compare
from cbopt.health.probe import probe
from cbopt.health.result import Health
from cbopt.kernels import cpu_kernels
from cbopt.optimizers.adafactor import adafactor
from cbopt.optimizers.adagrad import adagrad
from cbopt.optimizers.adam import adam, adamw
from cbopt.optimizers.adan import adan
from cbopt.optimizers.groups import by_path
from cbopt.optimizers.lamb import lamb
from cbopt.optimizers.lbfgs import lbfgs
from cbopt.optimizers.lifelong.optimizer import lifelong
from cbopt.optimizers.lion import lion
from cbopt.optimizers.muon import muon
from cbopt.optimizers.rmsprop import rmsprop
from cbopt.optimizers.sgd import sgd
from cbopt.plasticity.chain import chain
from cbopt.plasticity.check.check import check
from cbopt.plasticity.keep_params import keep_params
from cbopt.plasticity.methods.clip_weights import clip_weights
from cbopt.plasticity.methods.consolidate import consolidate
from cbopt.plasticity.methods.continual_backprop import continual_backprop
from cbopt.plasticity.methods.l2_init import l2_init
from cbopt.plasticity.methods.normalize_and_project import normalize_and_project
from cbopt.plasticity.methods.plastic import plastic
from cbopt.plasticity.methods.redo import redo
from cbopt.plasticity.methods.regularize_spectrum import regularize_spectrum
from cbopt.plasticity.methods.reset_layers import reset_layers
from cbopt.plasticity.methods.rewind import rewind
from cbopt.plasticity.methods.selective_reinit import selective_reinit
from cbopt.plasticity.methods.shrink_and_perturb import shrink_and_perturb
from cbopt.plasticity.methods.snr import snr
from cbopt.plasticity.methods.trac import trac
from cbopt.plasticity.replacement.repeating import repeat_reset
from cbopt.plasticity.replacement.reporting import report
from cbopt.plasticity.reset_units import reset_units
from cbopt.replay import reservoir
from cbopt.standardizing import standardizer
from cbopt.training_step import step
from cbopt.units.declare import Axis, Units
from cbopt.units.finding.find import find_units
from cbopt.units.finding.matrices import find_matrices
from cbopt.units.finding.result import FoundUnits
from cbopt.units.observing.observe import observe
from cbopt.units.stats import ActivationStats, activation_stats

__all__ = [
    "ActivationStats",
    "Axis",
    "FoundUnits",
    "Health",
    "Matrix",
    "Units",
    "accumulate",
    "activation_stats",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adan",
    "adopt_state",
    "average",
    "by_path",
    "chain",
    "check",
    "clip_by_tensor_norm",
    "clip_weights",
    "compare",
    "consolidate",
    "continual_backprop",
    "cpu_kernels",
    "diagnostics",
    "evaluation_params",
    "extend",
    "find_matrices",
    "find_units",
    "fused",
    "keep_params",
    "l2_init",
    "lamb",
    "lbfgs",
    "lifelong",
    "lion",
    "load_pickle",
    "muon",
    "normalize_and_project",
    "observe",
    "plastic",
    "probe",
    "redo",
    "regularize_spectrum",
    "repeat_reset",
    "report",
    "reservoir",
    "reset_layers",
    "reset_units",
    "rewind",
    "rmsprop",
    "schedules",
    "selective_reinit",
    "sgd",
    "shrink_and_perturb",
    "snr",
    "standardizer",
    "step",
    "trac",
]
