"""Cures for loss of plasticity: `methods`, and the `pipeline` that runs any nest of them."""
