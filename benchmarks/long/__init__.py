"""The long problems: their runs, and the tables and the picture that follow."""
