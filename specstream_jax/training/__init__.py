"""Training of speculative streams."""
