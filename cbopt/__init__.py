"""Continual backprop and single-pass optimizers for JAX, as optax transformations."""

from cbopt.optimizers import *  # noqa: F403
from cbopt.plasticity.continual_backprop import continual_backprop as continual_backprop
from cbopt.plasticity.redo import redo as redo
from cbopt.plasticity.repeating import repeat_reset as repeat_reset
from cbopt.plasticity.reporting import report as report
from cbopt.plasticity.clip_weights import clip_weights as clip_weights
from cbopt.plasticity.l2_init import l2_init as l2_init
from cbopt.plasticity.selective_reinit import selective_reinit as selective_reinit
from cbopt.plasticity.shrink_and_perturb import shrink_and_perturb as shrink_and_perturb
from cbopt import diagnostics as diagnostics
from cbopt.stepping import step as step
from cbopt.units import *  # noqa: F403
