"""What a reset writes: fresh weights, and the entries of a unit."""
