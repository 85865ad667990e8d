"""The optimizers: one file for each rule, and a driver that they share."""

from cbopt.kernels import cpu_kernels
from cbopt.optimizers.adafactor import adafactor
from cbopt.optimizers.adagrad import adagrad
from cbopt.optimizers.adam import adam, adamw
from cbopt.optimizers.adan import adan
from cbopt.optimizers.lamb import lamb
from cbopt.optimizers.lion import lion
from cbopt.optimizers.rmsprop import rmsprop
from cbopt.optimizers.sgd import sgd

__all__ = [
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adan",
    "cpu_kernels",
    "lamb",
    "lion",
    "rmsprop",
    "sgd",
]
