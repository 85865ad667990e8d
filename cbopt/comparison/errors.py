"""The error that `cbopt demo` shows as one line."""


class InputError(ValueError):
    """A fault in the user's files or options."""
