"""LLVM intrinsics and C library calls that parsing needs and Numba does not provide."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlogit._jit.intrinsics import call_llvm_function, define_intrinsic

VECTOR_LENGTH = 64
"""The elements that `compare_equal` and `compare_less` read. LLVM splits them to fit any CPU."""

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_I128 = ir.IntType(128)


@intrinsic
def load_uint64(typing: Any, text: Any, position: Any) -> Any:
    """Eight bytes, the first in the lowest bits: Numba runs on little-endian CPUs only."""

    def emit(builder: Any, start: Any, index: Any) -> Any:
        return builder.load(
            builder.bitcast(builder.gep(start, [index]), _I64.as_pointer()), align=1
        )

    return define_intrinsic(types.uint64(text, types.int64), emit)


def _define_comparison(operator: str) -> Any:
    @intrinsic
    def compare(typing: Any, pointer: Any, position: Any, value: Any) -> Any:
        def emit(builder: Any, start: Any, index: Any, scalar: Any) -> Any:
            vector = ir.VectorType(scalar.type, VECTOR_LENGTH)
            address = builder.bitcast(builder.gep(start, [index]), vector.as_pointer())
            first = builder.insert_element(vector(None), scalar, _I32(0))
            broadcast = builder.shuffle_vector(
                first, first, ir.VectorType(_I32, VECTOR_LENGTH)(None)
            )
            mask = builder.icmp_signed(operator, builder.load(address, align=1), broadcast)
            return builder.bitcast(mask, _I64)

        return define_intrinsic(types.uint64(pointer, types.int64, pointer.dtype), emit)

    return compare


# Bit k of the result compares pointer[position + k] with the value.
compare_equal = _define_comparison("==")
compare_less = _define_comparison("<")


@intrinsic
def multiply_high(typing: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of a * b."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        product = builder.mul(builder.zext(x, _I128), builder.zext(y, _I128))
        return builder.trunc(builder.lshr(product, _I128(64)), _I64)

    return define_intrinsic(types.uint64(types.uint64, types.uint64), emit)


@intrinsic
def call_python_float(typing: Any, text: Any, position: Any) -> Any:
    """Parse the well-formed number at `position` as `float()` does, holding the GIL."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        python = context.get_python_api(builder)
        start = builder.gep(args[0], [args[1]])
        end = cgutils.alloca_once(builder, start.type)
        state = python.gil_ensure()
        no_overflow_error = python.get_null_object()
        value = call_llvm_function(
            builder, "PyOS_string_to_double", ir.DoubleType(), [start, end, no_overflow_error]
        )
        python.gil_release(state)
        return value

    return types.float64(text, types.int64), emit


@intrinsic
def pread(typing: Any, descriptor: Any, buffer: Any, count: Any, offset: Any) -> Any:
    signature = types.int64(types.int32, buffer, types.int64, types.int64)
    return define_intrinsic(
        signature, lambda builder, *args: call_llvm_function(builder, "pread", _I64, list(args))
    )
