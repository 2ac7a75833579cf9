"""Three implementations of one kernel contract: C, Numba and the NumPy reference."""
