"""Low-level operations that Numba does not expose: pointers, stack buffers, FMA and vectors."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

Pointer: TypeAlias = Any
"""A pointer to the elements of an array: `pointer[index]` has no bounds check."""

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
BYTE_POINTER = ir.IntType(8).as_pointer()
_FLOAT64_POINTER = types.CPointer(types.float64)
_CACHE_LINE_BYTES = 64


def call_llvm_function(builder: Any, name: str, return_type: Any, args: list, **flags: Any) -> Any:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, **flags)


def define_intrinsic(signature: Any, emit: Callable) -> tuple[Any, Callable]:
    """Return what `@intrinsic` expects, for an `emit(builder, *values)` that needs no context."""
    return signature, lambda context, builder, _, values: emit(builder, *values)


def _define_stack_allocation(dtype: Any, size: Any, *other_argument_types: Any) -> Any:
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        buffer = cgutils.alloca_once(builder, context.get_data_type(dtype), size.literal_value)
        buffer.align = _CACHE_LINE_BYTES
        return buffer

    return types.CPointer(dtype)(size, *other_argument_types), emit


@intrinsic(prefer_literal=True)
def allocate_stack_float64(typing_context: Any, size: Any) -> Any:
    """Return an uninitialized buffer in the caller's stack frame. `size` must be a constant."""
    return _define_stack_allocation(types.float64, size)


@intrinsic(prefer_literal=True)
def allocate_stack_int64(typing_context: Any, size: Any) -> Any:
    return _define_stack_allocation(types.int64, size)


@intrinsic(prefer_literal=True)
def allocate_stack_int32(typing_context: Any, size: Any) -> Any:
    return _define_stack_allocation(types.int32, size)


@intrinsic(prefer_literal=True)
def allocate_stack_like(typing_context: Any, size: Any, pointer: Any) -> Any:
    return _define_stack_allocation(pointer.dtype, size, pointer)


@intrinsic
def is_not_null(typing_context: Any, pointer: Any) -> Any:
    """Return False for the pointer of an empty array."""
    return define_intrinsic(types.boolean(pointer), cgutils.is_not_null)


@intrinsic
def is_same_pointer(typing_context: Any, first: Any, second: Any) -> Any:
    signature = types.boolean(first, first)
    return define_intrinsic(signature, lambda builder, a, b: builder.icmp_unsigned("==", a, b))


@intrinsic
def null_pointer(typing_context: Any) -> Any:
    """Return a null pointer to float64."""
    return define_intrinsic(_FLOAT64_POINTER(), lambda _: ir.DoubleType().as_pointer()(None))


@intrinsic
def offset_pointer(typing_context: Any, pointer: Any, offset: Any) -> Any:
    """Return pointer + offset, as in C, except that null stays null."""

    def emit(builder: Any, base: Any, count: Any) -> Any:
        return builder.select(cgutils.is_null(builder, base), base, builder.gep(base, [count]))

    return define_intrinsic(pointer(pointer, types.int64), emit)


@intrinsic
def null_unless(typing_context: Any, condition: Any, pointer: Any) -> Any:
    def emit(builder: Any, is_kept: Any, base: Any) -> Any:
        return builder.select(is_kept, base, base.type(None))

    return define_intrinsic(pointer(types.boolean, pointer), emit)


@intrinsic
def prefetch(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Prefetch pointer[index], which may lie outside the array. A pointer of None is ignored."""

    def emit(builder: Any, base: Any, offset: Any) -> None:
        if pointer != types.none:
            address = builder.bitcast(builder.gep(base, [offset]), BYTE_POINTER)
            hints = [INT32(0), INT32(2), INT32(1)]  # for reading, moderate locality, data cache
            call_llvm_function(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *hints])

    return define_intrinsic(types.void(pointer, types.int64), emit)


@intrinsic
def get_itemsize(typing_context: Any, pointer: Any) -> Any:
    return define_intrinsic(types.int64(pointer), lambda *_: INT64(pointer.dtype.bitwidth // 8))


@intrinsic
def load_value_or_one(typing_context: Any, values: Any, index: Any) -> Any:
    """Return values[index] as a float64, or 1 if `values` is None."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if values == types.none:
            return context.get_constant(types.float64, 1)
        loaded = context.unpack_value(builder, values.dtype, builder.gep(args[0], [args[1]]))
        return context.cast(builder, loaded, values.dtype, types.float64)

    return types.float64(values, types.int64), emit


@intrinsic
def cast_like(typing_context: Any, reference: Any, value: Any) -> Any:
    """Cast `value` to the type of `reference`. A bare constant would promote float32 to float64."""
    return define_intrinsic(reference(reference, reference), lambda builder, _, cast: cast)


@intrinsic
def select_by_precision(
    typing_context: Any, reference: Any, if_float32: Any, if_float64: Any
) -> Any:
    """Return one of two constants, in the type of `reference`."""

    def emit(builder: Any, _: Any, single: Any, double: Any) -> Any:
        return double if reference.bitwidth == 64 else single

    return define_intrinsic(reference(reference, reference, reference), emit)


def _emit_muladd(builder: Any, a: Any, b: Any, c: Any) -> Any:
    suffix = {"float": "f32", "double": "f64"}.get(str(a.type), f"v{LANE_COUNT}f64")
    return call_llvm_function(builder, f"llvm.fmuladd.{suffix}", a.type, [a, b, c])


@intrinsic
def muladd(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c in the type of `a`, fused if the CPU has FMA."""
    return define_intrinsic(a(a, a, a), _emit_muladd)


@intrinsic
def add_reassociable(typing_context: Any, total: Any, term: Any) -> Any:
    """Add in float64, and allow LLVM to vectorize the reduction."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        return builder.fadd(a, b, flags=("reassoc", "nsz"))

    return define_intrinsic(types.float64(types.float64, types.float64), emit)


@intrinsic
def evaluate_polynomial(
    typing_context: Any, x: Any, float32_coefficients: Any, float64_coefficients: Any
) -> Any:
    """Use the coefficients, lowest power first, that match the precision of `x`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        point, single, double = args
        selected = cgutils.unpack_tuple(builder, double if x.bitwidth == 64 else single)
        coefficients = [context.cast(builder, value, types.float64, x) for value in selected]
        square = builder.fmul(point, point)

        def emit_horner(terms: list) -> Any:
            total = terms[-1]
            for term in reversed(terms[:-1]):
                total = _emit_muladd(builder, total, square, term)
            return total

        # Two independent Horner chains halve the latency.
        odd_part = emit_horner(coefficients[1::2])
        even_part = emit_horner(coefficients[0::2])
        return _emit_muladd(builder, odd_part, point, even_part)

    return x(x, float32_coefficients, float64_coefficients), emit


@intrinsic
def to_bits(typing_context: Any, x: Any) -> Any:
    """Reinterpret a float as the signed integer of the same width."""

    def emit(builder: Any, value: Any) -> Any:
        return builder.bitcast(value, ir.IntType(x.bitwidth))

    return define_intrinsic(types.Integer.from_bitwidth(x.bitwidth)(x), emit)


@intrinsic
def from_bits(typing_context: Any, reference: Any, bits: Any) -> Any:
    """Reinterpret an integer as a float of the type of `reference`."""
    signature = reference(reference, types.Integer.from_bitwidth(reference.bitwidth))
    return define_intrinsic(signature, lambda builder, x, value: builder.bitcast(value, x.type))


# Explicit float64 vectors, for loops that LLVM vectorizes poorly. It splits them to fit any CPU.
LANE_COUNT = 8
LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)


class _VectorType(types.Type):
    pass


VECTOR_TYPE = _VectorType("fastlogit.vector")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, LLVM_VECTOR)
)


def emit_broadcast(builder: Any, scalar: Any, lane_count: int = LANE_COUNT) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, lane_count)(None))


def _emit_vector_address(builder: Any, base: Any, index: Any, element_type: Any) -> Any:
    vector_pointer = ir.VectorType(element_type, LANE_COUNT).as_pointer()
    return builder.bitcast(builder.gep(base, [index]), vector_pointer)


@intrinsic
def load_vector(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Load LANE_COUNT elements of a float32 or float64 array, as float64."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element_type = context.get_data_type(pointer.dtype)
        address = _emit_vector_address(builder, args[0], args[1], element_type)
        loaded = builder.load(address, align=4)
        return loaded if pointer.dtype == types.float64 else builder.fpext(loaded, LLVM_VECTOR)

    return VECTOR_TYPE(pointer, types.int64), emit


@intrinsic
def store_vector(typing_context: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(builder: Any, base: Any, offset: Any, value: Any) -> None:
        builder.store(value, _emit_vector_address(builder, base, offset, ir.DoubleType()), align=8)

    return define_intrinsic(types.void(_FLOAT64_POINTER, types.int64, VECTOR_TYPE), emit)


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return define_intrinsic(VECTOR_TYPE(types.float64), emit_broadcast)


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANE_COUNT}f64"
        zero = ir.DoubleType()(-0.0)
        return call_llvm_function(builder, name, zero.type, [zero, value], fastmath=("reassoc",))

    return define_intrinsic(types.float64(VECTOR_TYPE), emit)
