"""A model as a jaxpr: what finding units and observing them have in common."""
