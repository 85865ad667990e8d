"""The C++ CPU kernels, and the choice between them and jax.numpy."""

from cbopt.kernels.library import cpu_kernels, has_kernels
from cbopt.kernels.lifelong import lifelong_step
from cbopt.kernels.refusal import refusing
from cbopt.kernels.route import for_tree, run_all, squared_norm

__all__ = [
    "cpu_kernels",
    "for_tree",
    "has_kernels",
    "lifelong_step",
    "refusing",
    "run_all",
    "squared_norm",
]
