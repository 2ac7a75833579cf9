"""Timing, caching, tuning and reporting that all benchmarks share."""
