"""Measurements at real dimensions. Run each as `python -m benchmarks.NAME`."""
