"""`cbopt demo`: the paper's two problems. Its interface is the command line, not these modules."""


class DemoError(Exception):
    """A fault in the user's files or options. The command shows it as one line."""
