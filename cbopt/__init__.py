"""Continual backprop and single-pass optimizers for JAX, as optax transformations."""

from cbopt.optimizers import *  # noqa: F403
from cbopt.stepping import step as step
from cbopt.units import *  # noqa: F403
