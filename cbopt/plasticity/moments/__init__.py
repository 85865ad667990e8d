"""How the state of an optimizer follows when weights are rewritten."""
