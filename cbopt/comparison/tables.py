"""Markdown tables that also read well as plain text."""

import re
from collections.abc import Sequence


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def escaped(text: str) -> str:
    """A user's words, as Markdown that shows them. Inside a word, `_` means nothing."""
    return re.sub(r"[\\|`*\[\]<>$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
