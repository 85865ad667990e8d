"""The optimizers: one file for each rule, and a driver that they share."""

from cbopt import fused, schedules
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

__all__ = [
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adan",
    "by_path",
    "clip_by_tensor_norm",
    "cpu_kernels",
    "fused",
    "lamb",
    "lbfgs",
    "lion",
    "muon",
    "rmsprop",
    "schedules",
    "sgd",
]
