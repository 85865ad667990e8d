"""What it takes to write a new method, or to tell cbopt what an optimizer's state means."""

from cbopt._core.leaves import Adjustment
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step
from cbopt.plasticity.with_edits import with_edits

__all__ = ["Adjustment", "Edit", "Method", "Step", "register_state", "with_edits", "wrap"]
