"""How weights are written: the draft of a step, fresh values, and the entries of a unit."""
