"""`lifelong`, the optimizer with no learning rate."""
