"""Arithmetic on explicit vectors, so that one formula serves a scalar or LANE_COUNT values.

If any operand is a vector, the scalar operands are broadcast. Otherwise the result is a scalar.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastlogit._jit.intrinsics import (
    INT32,
    LANE_COUNT,
    LLVM_VECTOR,
    VECTOR_TYPE,
    call_llvm_function,
    emit_broadcast,
)

Vector: TypeAlias = Any
RECORD_SIZE = LANE_COUNT // 2  # float64 fields in a record
_FIELDS_TYPE = types.UniTuple(VECTOR_TYPE, RECORD_SIZE)


def _emit_shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(list(indices)))


def _define_lanewise(
    operand_types: Sequence[Any], emit: Callable, return_type: Any = None
) -> tuple[Any, Callable]:
    """Like `define_intrinsic`, but converts every operand to the return type."""
    if return_type is None:
        return_type = VECTOR_TYPE if VECTOR_TYPE in operand_types else types.float64

    def convert_operand(context: Any, builder: Any, operand_type: Any, value: Any) -> Any:
        if operand_type == VECTOR_TYPE:
            return value
        scalar = context.cast(builder, value, operand_type, types.float64)
        return emit_broadcast(builder, scalar) if return_type == VECTOR_TYPE else scalar

    def emit_converted(context: Any, builder: Any, _: Any, values: Any) -> Any:
        operands = zip(operand_types, values, strict=True)
        return emit(builder, *(convert_operand(context, builder, *pair) for pair in operands))

    return return_type(*operand_types), emit_converted


def _overload_operator(function: Callable, instruction: str) -> None:
    @intrinsic
    def apply_instruction(typing_context: Any, a: Any, b: Any) -> Any:
        return _define_lanewise((a, b), lambda builder, x, y: getattr(builder, instruction)(x, y))

    @overload(function, inline="never", jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba requires the lambda's exact signature
        return (lambda a, b: apply_instruction(a, b)) if VECTOR_TYPE in (a, b) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@intrinsic
def sqrt_lanes(typing_context: Any, x: Any) -> Any:
    name = f"llvm.sqrt.v{LANE_COUNT}f64" if x == VECTOR_TYPE else "llvm.sqrt.f64"

    def emit(builder: Any, value: Any) -> Any:
        return call_llvm_function(builder, name, value.type, [value])

    return _define_lanewise((x,), emit)


@intrinsic
def broadcast_like(typing_context: Any, reference: Any, x: Any) -> Any:
    """Return `x`, as a vector if `reference` is one."""
    return _define_lanewise((reference, x), lambda builder, _, value: value)


@intrinsic
def select_if_zero(typing_context: Any, x: Any, if_zero: Any, otherwise: Any) -> Any:
    def emit(builder: Any, value: Any, first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", value, value.type(None)), first, second)

    return _define_lanewise((x, if_zero, otherwise), emit)


@intrinsic
def clip_lanes(typing_context: Any, x: Any, minimum: Any, maximum: Any) -> Any:
    """Clip `x` to the range. NaN becomes `minimum`."""

    def emit(builder: Any, value: Any, lower: Any, upper: Any) -> Any:
        value = builder.select(builder.fcmp_ordered(">", value, lower), value, lower)
        return builder.select(builder.fcmp_ordered("<", value, upper), value, upper)

    return _define_lanewise((x, minimum, maximum), emit)


@intrinsic
def iota_lanes(typing_context: Any, start: Any) -> Any:
    """Return the vector (start, start + 1, ...)."""
    offsets = LLVM_VECTOR([float(lane) for lane in range(LANE_COUNT)])
    return _define_lanewise((start,), lambda builder, x: builder.fadd(x, offsets), VECTOR_TYPE)


def _transpose_records(builder: Any, vectors: list) -> list:
    """Transpose RECORD_SIZE vectors of RECORD_SIZE elements."""
    for bit in (1, 2):  # each round swaps one bit of the vector index and the element index
        low = [lane + RECORD_SIZE - bit if lane & bit else lane for lane in range(RECORD_SIZE)]
        high = [lane + bit for lane in low]
        for index in (index for index in range(RECORD_SIZE) if not index & bit):
            first = vectors[index]
            second = vectors[index + bit]
            vectors[index] = _emit_shuffle(builder, first, second, low)
            vectors[index + bit] = _emit_shuffle(builder, first, second, high)
    return vectors


def _get_record_pointers(builder: Any, base: Any, offsets: Any) -> list:
    record_pointer = ir.VectorType(ir.DoubleType(), RECORD_SIZE).as_pointer()
    return [
        builder.bitcast(builder.gep(base, [offset]), record_pointer)
        for offset in cgutils.unpack_tuple(builder, offsets)
    ]


@intrinsic
def gather_records(typing_context: Any, base: Any, offsets: Any) -> Any:
    """Load the LANE_COUNT records at `offsets`, and return one vector for each field."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointers = _get_record_pointers(builder, *args)
        records = [builder.load(pointer, align=8) for pointer in pointers]
        low_halves = _transpose_records(builder, records[:RECORD_SIZE])
        high_halves = _transpose_records(builder, records[RECORD_SIZE:])
        fields = [
            _emit_shuffle(builder, low, high, range(LANE_COUNT))
            for low, high in zip(low_halves, high_halves, strict=True)
        ]
        return context.make_tuple(builder, _FIELDS_TYPE, fields)

    return _FIELDS_TYPE(base, offsets), emit


@intrinsic
def scatter_records(typing_context: Any, base: Any, offsets: Any, fields: Any) -> Any:
    """The inverse of `gather_records`. Among equal offsets, the lowest lane is stored."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        vectors = cgutils.unpack_tuple(builder, args[2])
        records = []
        for start in (0, RECORD_SIZE):
            lanes = range(start, start + RECORD_SIZE)
            halves = [_emit_shuffle(builder, vector, vector, lanes) for vector in vectors]
            records += _transpose_records(builder, halves)
        pointers = _get_record_pointers(builder, *args[:2])
        for lane in reversed(range(LANE_COUNT)):
            builder.store(records[lane], pointers[lane], align=8)

    return types.void(base, offsets, fields), emit
