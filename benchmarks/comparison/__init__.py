"""The parts of `benchmarks.compare_methods`."""
