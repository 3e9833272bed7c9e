"""Predicts what fits a machine, and how fast it runs."""
