"""Measurements that docs/performance.md reports, and a load test of the server."""
