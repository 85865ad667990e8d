"""`load_pickle`: reads a pickle that names classes which have since moved or changed."""

import collections
import functools
import pickle
from typing import IO, Any

from cbopt.adoption.releases import LAYOUTS, MOVED


def load_pickle(file: IO[bytes]) -> Any:
    """`pickle.load`, for a file that holds states of any release. Pass those to `adopt_state`.

    A pickle names each state's class, and some of those in 0.1 and 0.2 have moved or changed. As
    with any pickle, load only files that you trust.

    Args:
        file: a file that is open for reading bytes.

    Examples:
        >>> import cbopt, io, pickle, jax.numpy as jnp
        >>> tx, params = cbopt.adam(0.1), jnp.ones(2)
        >>> saved = cbopt.load_pickle(io.BytesIO(pickle.dumps(tx.init(params))))
        >>> cbopt.adopt_state(tx, params, saved).mu.tolist()
        [0.0, 0.0]
    """
    return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = MOVED.get((module, name)) or super().find_class(module, name)
        if not any(layout.state_type is found for layout in LAYOUTS):
            return found
        # A pickle calls the class's `__new__` with the fields that it had then.
        return type(name, (), {"__new__": lambda _, *values: _state(found, *values)})


def _state(today: Any, *values: Any) -> Any:
    for layout in LAYOUTS:
        if layout.state_type is today and len(values) == len(layout.fields):
            return _earlier_type(today, layout.fields)(*values)
    return today(*values)


@functools.cache
def _earlier_type(today: type, fields: tuple[str, ...]) -> type:
    """A record with the old names, which knows the class that has taken its place."""
    members = {"successor": today, "__reduce__": lambda self: (_state, (today, *self))}
    record = collections.namedtuple("record", fields)  # type: ignore[misc]
    return type(f"Earlier{today.__name__}", (record,), members)
