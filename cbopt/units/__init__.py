"""Declaring, finding and observing units."""
