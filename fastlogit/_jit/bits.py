"""Bit counts of 64-bit words, each one instruction on most CPUs."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlogit._jit.intrinsics import call_llvm_function, define_intrinsic


def _define_bit_count(name: str, *flags: Any) -> Any:
    @intrinsic
    def count_bits(typing: Any, word: Any) -> Any:
        def emit(builder: Any, bits: Any) -> Any:
            return call_llvm_function(builder, f"llvm.{name}.i64", ir.IntType(64), [bits, *flags])

        return define_intrinsic(types.int64(types.uint64), emit)

    return count_bits


count_ones = _define_bit_count("ctpop")
count_leading_zeros = _define_bit_count("ctlz", cgutils.false_bit)
count_trailing_zeros = _define_bit_count("cttz", cgutils.false_bit)
