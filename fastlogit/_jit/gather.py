"""Loads and stores of a vector's lanes at separate offsets.

They compile to scalar instructions, which beat the gather instructions of most CPUs.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlogit._jit.intrinsics import INT32, LLVM_VECTOR, VECTOR_TYPE


@intrinsic
def gather_vector(typing_context: Any, base: Any, offsets: Any) -> Any:
    """Lane k is base[offsets[k]], as a float64."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = LLVM_VECTOR(None)
        for lane, offset in enumerate(cgutils.unpack_tuple(builder, args[1])):
            element = builder.load(builder.gep(args[0], [offset]))
            value = context.cast(builder, element, base.dtype, types.float64)
            vector = builder.insert_element(vector, value, INT32(lane))
        return vector

    return VECTOR_TYPE(base, offsets), emit


@intrinsic
def scatter_vector(typing_context: Any, base: Any, offsets: Any, vector: Any) -> Any:
    """The inverse of `gather_vector`. Among equal offsets, the lowest lane is stored."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        for lane, offset in reversed(list(enumerate(cgutils.unpack_tuple(builder, args[1])))):
            value = builder.extract_element(args[2], INT32(lane))
            element = context.cast(builder, value, types.float64, base.dtype)
            builder.store(element, builder.gep(args[0], [offset]))

    return types.void(base, offsets, VECTOR_TYPE), emit
