"""Python's call stack, which alone shows what optax has around a transformation.

This is the only file that reads it. What it shows may refuse a pipeline, or choose between two
orders of work that give the same bits. No value and no shape may depend on it.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any


def optax_calls() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and the variables of each of optax's wrappers that is running, innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_code.co_qualname.partition(".")[0], dict(frame.f_locals)
