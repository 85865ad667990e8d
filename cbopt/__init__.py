"""Continual backprop and single-pass optimizers for JAX, as optax transformations."""

from cbopt.optimizers import *  # noqa: F403
from cbopt.plasticity.continual_backprop import continual_backprop as continual_backprop
from cbopt.plasticity.redo import redo as redo
from cbopt.plasticity.repeating import repeat_reset as repeat_reset
from cbopt.plasticity.reporting import report as report
from cbopt.stepping import step as step
from cbopt.units import *  # noqa: F403
