"""`compare`, and the runner that it shares with the suite and the demo."""
