"""Which units to replace: signals, utilities and budgets."""
