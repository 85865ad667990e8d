"""What it takes to write a new method, or to tell cbopt what an optimizer's state means."""

from cbopt._core.leaves import Adjustment
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step

__all__ = ["Adjustment", "Method", "Step", "register_state", "wrap"]
