"""Finding units: `interpreter` and its rules record a `Wiring`, and `grouping` reads groups off it.

Each product of a weight with data starts one *wire* for each of its output features. Wires that
meet entry by entry are one unit. A unit is safe if all its wires end in weights. `find` reads a
program in up to two ways (`Reading`), and keeps what the second adds to the first.
"""
