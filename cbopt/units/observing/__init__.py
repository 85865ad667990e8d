"""Observing units: `replay` runs the program and takes `taps` where outgoing weights are used."""
