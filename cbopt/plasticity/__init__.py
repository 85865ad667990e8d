"""Cures for loss of plasticity: `methods`, and the `pipeline` that runs any nest of them."""

from cbopt.plasticity import released_paths  # noqa: F401
