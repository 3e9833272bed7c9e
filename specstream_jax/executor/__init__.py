"""Runs a model's passes, and owns all of its device state."""
