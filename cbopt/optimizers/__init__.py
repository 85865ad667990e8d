"""The optimizers: one driver, and one file for each rule."""
