"""Which of a test's cases run when."""

import pytest


def few(cases, count=1, rest=pytest.mark.sweep):
    """The first `count` cases run whenever the test does. The others get the mark `rest`."""
    cases = list(cases)
    later = (x if type(x) is tuple else (x,) for x in cases[count:])
    return [*cases[:count], *(pytest.param(*values, marks=rest) for values in later)]
