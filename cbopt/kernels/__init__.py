"""The C++ CPU kernels, and the choice between them and jax.numpy."""

from cbopt.kernels.library import cpu_kernels
from cbopt.kernels.route import for_tree, in_order, run, squared_norm, suits

__all__ = ["cpu_kernels", "for_tree", "in_order", "run", "squared_norm", "suits"]
