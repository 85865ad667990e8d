"""Small problems on which to judge a cure for loss of plasticity. `import cbopt.suite` loads it."""

from cbopt.suite.running import PROBLEMS, run

__all__ = ["PROBLEMS", "run"]
