"""Accuracy on public data sets."""
