"""Which of a test's cases run when."""

from collections.abc import Mapping

import pytest


def few(cases, count=1, rest=pytest.mark.sweep):
    """The first `count` cases run whenever the test does. The others get the mark `rest`."""
    cases = list(cases)
    later = (x if type(x) is tuple else (x,) for x in cases[count:])
    return [*cases[:count], *(pytest.param(*values, marks=rest) for values in later)]


def chosen(names, *kept, rest=pytest.mark.sweep):
    """Likewise for the names that are `kept`."""
    return chosen_values({name: name for name in names}, *kept, rest=rest)


def chosen_values(cases: Mapping, *kept, rest=pytest.mark.sweep):
    """Likewise for the values of a dict, with its keys as their ids."""
    assert cases.keys() >= set(kept), f"Not all of {kept} are among {list(cases)}."
    return [
        pytest.param(*x if type(x) is tuple else (x,), id=name, marks=() if name in kept else rest)
        for name, x in cases.items()
    ]
