"""The decorators that all Numba code uses.

Compiled code works on raw pointers, as the C kernels do. That avoids reference counts and
negative-index checks, and one compilation serves writable and read-only arrays alike.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlogit._jit.intrinsics import BYTE_POINTER, INT64, allocate_stack_float64
from fastlogit._jit.numba_internals import (
    CompiledCallee,
    jit_callee,
    jit_entry_point,
    register_result_type,
)
from fastlogit._threads import KernelResult, ResultT, ThreadContext

FunctionT = TypeVar("FunctionT", bound=Callable)

MAX_TASKS = 256
# Each task stores its result in float64 slots: three totals, then the status.
_SLOT_COUNT = 4
_STATUS_SLOT = 3
_TASK_RESULTS_SIZE = _SLOT_COUNT * MAX_TASKS

TASK_TYPE = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, INT64])
"""void task(void *arguments, int64_t task_index)"""
_LAUNCH_TYPE = ir.FunctionType(ir.VoidType(), [TASK_TYPE.as_pointer(), BYTE_POINTER, INT64, INT64])
"""void launch(task, void *arguments, int64_t task_count, int64_t thread_count)"""


def inline(function: FunctionT) -> FunctionT:
    """Compile a small function that only compiled code calls, and always inline it."""
    return jit_callee(function, force_inline=True)


def subroutine(function: FunctionT) -> FunctionT:
    """Compile a larger function that only compiled code calls."""
    return jit_callee(function, force_inline=False)


def _decay_type(numba_type: Any) -> Any:
    """Replace each array type with a pointer type, inside tuples too."""
    if isinstance(numba_type, types.Array):
        return types.CPointer(numba_type.dtype)
    if isinstance(numba_type, types.BaseTuple):
        tuple_class = getattr(numba_type, "instance_class", None)
        return types.BaseTuple.from_types(list(map(_decay_type, numba_type)), tuple_class)
    return numba_type


def _decay_value(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Convert `value` to `_decay_type(numba_type)`. An empty array becomes a null pointer."""
    if isinstance(numba_type, types.Array):
        array = context.make_array(numba_type)(context, builder, value)
        is_empty = cgutils.is_null(builder, array.nitems)
        return builder.select(is_empty, array.data.type(None), array.data)
    if isinstance(numba_type, types.BaseTuple):
        members = _decay_members(context, builder, numba_type, value)
        return context.make_tuple(builder, _decay_type(numba_type), members)
    return value


def _decay_members(context: Any, builder: Any, tuple_type: Any, value: Any) -> list[Any]:
    members = cgutils.unpack_tuple(builder, value, len(tuple_type))
    return [
        _decay_value(context, builder, member_type, member)
        for member_type, member in zip(tuple_type, members, strict=True)
    ]


def _compile_serial(function: Callable, release_gil: bool) -> Any:
    body = subroutine(function)

    @intrinsic
    def call_body(typing_context: Any, args: Any) -> Any:
        callee = CompiledCallee(body, _decay_type(args))
        # Numba runs Python code to convert one, and crashes if Ctrl-C interrupts that.
        if isinstance(callee.return_type, types.BaseNamedTuple):
            raise TypeError(f"serial kernel {function.__name__} must not return a NamedTuple")

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            arguments = _decay_members(context, builder, args, values[0])
            return callee.emit_call(context, builder, arguments)

        return callee.return_type(args), emit

    def run_serial(*args: Any) -> Any:
        return call_body(args)

    return jit_entry_point(run_serial, function, release_gil)


def serial_kernel(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Compile `function` for positional calls from Python, which run without the GIL.

    Arrays arrive as pointers, and empty ones as null.
    """
    return _compile_serial(function, release_gil=True)


def gil_kernel(function: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Like `serial_kernel`, but holds the GIL, so `function` may call Python's C API."""
    return _compile_serial(function, release_gil=False)


def _assign_slots(result_class: Any) -> list[int]:
    """Return the slot of each field of a NamedTuple class."""
    totals = [field for field in result_class._fields if field != "status"]
    if len(totals) > _STATUS_SLOT:
        raise TypeError(f"result_class may have {_STATUS_SLOT} fields besides status, got {totals}")
    return [
        _STATUS_SLOT if field == "status" else totals.index(field) for field in result_class._fields
    ]


def _emit_task(
    context: Any, module: Any, callee: CompiledCallee, struct_type: Any, slots: list[int]
) -> Any:
    """Emit a function of TASK_TYPE that calls `callee` on one range and stores its result."""
    task = ir.Function(module, TASK_TYPE, module.get_unique_name("task"))
    task.linkage = "internal"
    task.attributes.add("noinline")
    builder = ir.IRBuilder(task.append_basic_block())
    struct_pointer, task_index = task.args
    struct = builder.load(builder.bitcast(struct_pointer, struct_type.as_pointer()))
    size, range_size, task_results, *args = cgutils.unpack_tuple(builder, struct, len(struct_type))
    start = builder.mul(task_index, range_size)
    stop = builder.add(start, range_size)
    stop = builder.select(builder.icmp_signed("<", stop, size), stop, size)
    result = callee.emit_call(context, builder, [start, stop, *args])
    field_types = callee.return_type if isinstance(callee.return_type, types.BaseTuple) else ()
    slot_values = [context.get_constant(types.float64, 0)] * _SLOT_COUNT
    for index, field_type in enumerate(field_types):
        field = builder.extract_value(result, index)
        slot_values[slots[index]] = context.cast(builder, field, field_type, types.float64)
    destination = builder.gep(task_results, [builder.mul(task_index, INT64(_SLOT_COUNT))])
    for slot, value in enumerate(slot_values):
        builder.store(value, builder.gep(destination, [INT64(slot)]))
    builder.ret_void()
    return task


def _define_launch(body: Any, slots: list[int]) -> Any:
    """Return an intrinsic that runs all tasks of `body` and fills `task_results`."""

    @intrinsic
    def launch(
        typing_context: Any,
        thread_context: Any,
        task_count: Any,
        size: Any,
        range_size: Any,
        task_results: Any,
        args: Any,
    ) -> Any:
        callee = CompiledCallee(body, [types.int64, types.int64, *_decay_type(args)])

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            thread_context_value, task_count_value, *header, args_value = values
            arguments = _decay_members(context, builder, args, args_value)
            struct = cgutils.make_anonymous_struct(builder, [*header, *arguments])
            pointer = builder.bitcast(cgutils.alloca_once_value(builder, struct), BYTE_POINTER)
            task = _emit_task(context, builder.module, callee, struct.type, slots)
            address, thread_count = cgutils.unpack_tuple(builder, thread_context_value, 2)
            with builder.if_else(cgutils.is_null(builder, address)) as (serial, parallel):
                with serial, cgutils.for_range(builder, task_count_value) as loop:
                    builder.call(task, [pointer, loop.index])
                with parallel:
                    native_launch = builder.inttoptr(address, _LAUNCH_TYPE.as_pointer())
                    builder.call(native_launch, [task, pointer, task_count_value, thread_count])

        integers = [types.int64] * 3
        return types.void(thread_context, *integers, task_results, args), emit

    return launch


def _define_pack_result(result_class: type, slots: list[int]) -> Any:
    """Return an intrinsic that builds a `result_class` from a tuple of all slots."""
    field_types = [types.int64 if slot == _STATUS_SLOT else types.float64 for slot in slots]
    result_type = register_result_type(result_class, field_types)

    @intrinsic
    def pack_result(typing_context: Any, slot_values: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            fields = [builder.extract_value(values[0], slot) for slot in slots]
            return context.make_tuple(builder, result_type, fields)

        return result_type(slot_values), emit

    return pack_result


@overload
def parallel_kernel(function: Callable, /) -> Callable[..., KernelResult]: ...
@overload
def parallel_kernel(
    *, result_class: type[ResultT]
) -> Callable[[Callable], Callable[..., ResultT]]: ...
def parallel_kernel(
    function: Callable | None = None, /, *, result_class: Any = KernelResult
) -> Any:
    """Turn `function(start, stop, *args)` into `kernel(thread_context, size, grain_size, *args)`.

    The kernel splits range(size) into at most MAX_TASKS ranges, each a multiple of `grain_size`
    long, and runs them without the GIL. Arrays arrive as pointers, and empty ones as null.
    `function` returns None, or a tuple of the leading fields of `result_class`, a NamedTuple. The
    kernel ORs the field `status` and sums the others in float64. The ranges depend only on `size`
    and `grain_size`, so the sums are bitwise identical at any thread count.
    """
    if function is None:
        return functools.partial(parallel_kernel, result_class=result_class)
    slots = _assign_slots(result_class)
    launch = _define_launch(subroutine(function), slots)
    pack_result = _define_pack_result(result_class, slots)

    def run_parallel(thread_context: ThreadContext, size: int, grain_size: int, *args: Any) -> Any:
        range_size = grain_size * (max(size - 1, 0) // (grain_size * MAX_TASKS) + 1)
        task_count = (size + range_size - 1) // range_size
        task_results = allocate_stack_float64(_TASK_RESULTS_SIZE)
        launch(thread_context, task_count, size, range_size, task_results, args)
        total = 0.0
        second_total = 0.0
        third_total = 0.0
        status = 0
        for offset in range(0, _SLOT_COUNT * task_count, _SLOT_COUNT):
            total += task_results[offset]
            second_total += task_results[offset + 1]
            third_total += task_results[offset + 2]
            status |= int(task_results[offset + _STATUS_SLOT])
        return pack_result((total, second_total, third_total, status))

    return jit_entry_point(run_parallel, function, release_gil=True)
