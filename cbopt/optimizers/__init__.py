"""The optimizers: one file for each rule, and a driver that they share."""
