"""Methods that keep a network able to learn, as wrappers around any optimizer."""
