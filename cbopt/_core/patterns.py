"""Patterns that pick parameters by their path."""

import fnmatch
import re
from collections.abc import Sequence

from cbopt._core.paths import nearest

Pattern = str | re.Pattern[str]
"""A glob that must match a whole path, or a compiled expression that must occur in it."""


def as_tuple(patterns: Pattern | Sequence[Pattern]) -> tuple[Pattern, ...]:
    """One pattern or several, checked."""
    several = tuple(patterns) if isinstance(patterns, list | tuple) else (patterns,)
    checked = tuple(pattern for pattern in several if isinstance(pattern, str | re.Pattern))
    if checked != several:
        raise ValueError(
            "A path pattern must be a glob such as '*/bias', a compiled regular expression, or a "
            f"tuple of these; got {patterns!r}."
        )
    return checked


def matches(patterns: Sequence[Pattern], path: str) -> bool:
    """Whether any of `patterns` matches `path`."""
    return any(
        fnmatch.fnmatchcase(path, pattern) if isinstance(pattern, str) else pattern.search(path)
        for pattern in patterns
    )


def check_used(patterns: Sequence[Pattern], paths: Sequence[str]) -> None:
    """Raises a `ValueError` for a pattern that matches none of `paths`, if there are any."""
    for pattern in patterns:
        if paths and not any(matches([pattern], path) for path in paths):
            text = pattern if isinstance(pattern, str) else pattern.pattern
            raise ValueError(
                f"The pattern {text!r} matches no parameter; the nearest paths are "
                f"{nearest(text, paths)}. A glob must match the whole path, as '*/bias' does."
            )
