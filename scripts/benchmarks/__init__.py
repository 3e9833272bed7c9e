"""Measurements that docs/performance.md and docs/serving.md report."""
