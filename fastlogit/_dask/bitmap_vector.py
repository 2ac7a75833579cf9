"""The wire format of vectors: a bitmap of the non-zero elements, and their values.

A worker's rows use only some columns of a wide model, and an L1 step changes only a few.
"""

import numpy as np
from numpy import uint64

from fastlogit._jit.bits import count_trailing_zeros
from fastlogit._jit.decorators import serial_kernel
from fastlogit._jit.intrinsics import Pointer, muladd

WORD_BITS = 64


@serial_kernel
def _compress(size: int, source: Pointer, bitmap: Pointer, values: Pointer) -> int:
    nnz = 0
    for start in range(0, size, WORD_BITS):
        word = uint64(0)
        for bit in range(min(WORD_BITS, size - start)):
            word |= uint64(source[start + bit] != 0) << uint64(bit)
        bitmap[start // WORD_BITS] = word
        while word:
            values[nnz] = source[start + np.int64(count_trailing_zeros(word))]
            nnz += 1
            word &= word - uint64(1)
    return nnz


@serial_kernel
def _add_scaled(
    word_count: int, bitmap: Pointer, values: Pointer, factor: float, out: Pointer
) -> None:
    value_index = 0
    for word_index in range(word_count):
        word = bitmap[word_index]
        while word:
            index = WORD_BITS * word_index + np.int64(count_trailing_zeros(word))
            out[index] = muladd(factor, values[value_index], out[index])
            value_index += 1
            word &= word - uint64(1)


class BitmapVector:
    """A compressed float64 copy of an array."""

    def __init__(self, array: np.ndarray) -> None:
        source = np.require(array, np.float64, ["C_CONTIGUOUS", "ALIGNED"]).ravel()
        self.shape = array.shape
        self._bitmap = np.empty(-(-source.size // WORD_BITS), uint64)
        values = np.empty(source.size)
        self._values = values[: _compress(source.size, source, self._bitmap, values)]

    def __sizeof__(self) -> int:
        return self._bitmap.nbytes + self._values.nbytes

    def add_to(self, out: np.ndarray, factor: float = 1.0) -> np.ndarray:
        """`out` must be float64 and C-contiguous, and have this shape."""
        _add_scaled(self._bitmap.size, self._bitmap, self._values, float(factor), out.ravel())
        return out

    def to_array(self) -> np.ndarray:
        return self.add_to(np.zeros(self.shape))
