"""Pointer casts, a vector comparison and Python's C API, where an object is an int64 address."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastlogit._jit.intrinsics import call_llvm_function, define_intrinsic

EDGE_BLOCK_SIZE = 16
int64: Any = np.int64  # the cast to the type that kernels annotate as `int`

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()


@intrinsic
def cast_pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """Convert an address or a pointer to a pointer to `dtype`, such as `np.uint8`."""
    pointer_type = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(args[0], context.get_value_type(pointer_type))

    return pointer_type(address, dtype), emit


@intrinsic
def count_edges_up_to(typing_context: Any, edges: Any, value: Any) -> Any:
    """Count which of the first EDGE_BLOCK_SIZE `edges` are at most `value`."""

    def emit(builder: Any, pointer: Any, scalar: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), EDGE_BLOCK_SIZE)
        first = builder.insert_element(vector(None), scalar, _INT32(0))
        values = builder.shuffle_vector(first, first, ir.VectorType(_INT32, EDGE_BLOCK_SIZE)(None))
        block = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=8)
        mask = builder.bitcast(builder.fcmp_ordered("<=", block, values), ir.IntType(vector.count))
        return builder.ctpop(builder.zext(mask, _INT64))

    return define_intrinsic(types.int64(edges, types.float64), emit)


def _bind_function(name: str, result_type: Any, llvm_result_type: Any) -> Any:
    """Bind a function of an object and any number of pointers or integers. It needs the GIL."""

    @intrinsic
    def call(typing_context: Any, address: Any, *others: Any) -> Any:
        def emit(builder: Any, value: Any, packed: Any) -> Any:
            unpacked = [builder.extract_value(packed, index) for index in range(len(others))]
            arguments = [builder.inttoptr(value, _BYTE_POINTER), *unpacked]
            result = call_llvm_function(builder, name, llvm_result_type, arguments)
            return builder.ptrtoint(result, _INT64) if result.type == _BYTE_POINTER else result

        signature = result_type(types.int64, types.StarArgTuple.from_types(others))
        return define_intrinsic(signature, emit)

    return call


get_tuple_item = _bind_function("PyTuple_GetItem", types.int64, _BYTE_POINTER)
get_utf8_address = _bind_function("PyUnicode_AsUTF8AndSize", types.int64, _BYTE_POINTER)
get_integer = _bind_function("PyLong_AsLongLongAndOverflow", types.int64, _INT64)
get_float = _bind_function("PyFloat_AsDouble", types.float64, ir.DoubleType())


@intrinsic
def clear_error(typing_context: Any) -> Any:
    def emit(builder: Any) -> None:
        call_llvm_function(builder, "PyErr_Clear", ir.VoidType(), [])

    return define_intrinsic(types.void(), emit)
