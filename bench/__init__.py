"""Benchmarks of fastlogit against its NumPy backend and other libraries: see README.md."""
