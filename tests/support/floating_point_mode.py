"""Sets the calling thread's MXCSR bits, on x86-64 with glibc."""

import ctypes

FLUSH_TO_ZERO = 0x8040
ROUND_UP = 0x4000
_MXCSR_INDEX = 7  # in a `fenv_t`, as 32-bit words


def set_mode(mode):
    libm = ctypes.CDLL("libm.so.6")
    fenv = (ctypes.c_uint32 * 8)()
    libm.fegetenv(fenv)
    fenv[_MXCSR_INDEX] = fenv[_MXCSR_INDEX] & ~(FLUSH_TO_ZERO | ROUND_UP) | mode
    libm.fesetenv(fenv)
