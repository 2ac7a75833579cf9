"""Shared by all Numba code: decorators, the compile cache, intrinsics and scalar math."""

import numba

if numba.config.DISABLE_JIT:
    raise ImportError(
        "NUMBA_DISABLE_JIT is set, but fastlogit's Numba code works on pointers and cannot run as "
        "Python. Unset it; only the array functions, on the C or NumPy backend, work without Numba."
    )
