"""`cbopt demo`: the suite's problems by name. Its interface is the command line."""
