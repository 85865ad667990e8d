"""`adopt_state`: a saved state is read as parts, which are matched and then carried over."""
