"""What is kept of earlier tasks: the figures of docs/keeping.md."""
