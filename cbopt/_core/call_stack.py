"""Python's call stack, which alone shows what optax has around a transformation."""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def optax_calls() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and the variables of each."""
    for frame in frames():
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_code.co_qualname, dict(frame.f_locals)
