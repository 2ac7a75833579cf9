"""Runs tasks on Numba's threads.

All kernels share the one `prange` below, so each is compiled once for serial and parallel use.
"""

import functools
import multiprocessing
import threading
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlogit._jit import numba_internals
from fastlogit._jit.decorators import TASK_TYPE
from fastlogit._threads import SERIAL, ResultT

_FENV_WORDS = 16  # 64-bit words reserved for a `fenv_t`, which takes at most 4 on x86-64 and Arm
_fegetenv = types.ExternalFunction("fegetenv", types.intc(types.intp))
_fesetenv = types.ExternalFunction("fesetenv", types.intc(types.intp))


@intrinsic
def _allocate_fenv(typing_context: Any) -> Any:
    """Return the address of an uninitialized `fenv_t` in the caller's stack frame."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        buffer = cgutils.alloca_once(builder, context.get_data_type(types.int64), _FENV_WORDS)
        return builder.ptrtoint(buffer, cgutils.intp_t)

    return types.intp(), emit


@intrinsic
def _call_task(typing_context: Any, task: Any, arguments: Any, task_index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        task_address, arguments_address, index = values
        function = builder.inttoptr(task_address, TASK_TYPE.as_pointer())
        builder.call(function, [builder.inttoptr(arguments_address, TASK_TYPE.args[0]), index])

    return types.void(types.int64, types.int64, types.int64), emit


@numba.njit
def _run_task_range(task: int, arguments: int, start: int, stop: int, caller_fenv: int) -> None:
    """Run tasks in the caller's floating-point mode. The host shares this thread, so restore it."""
    worker_fenv = _allocate_fenv()
    _fegetenv(worker_fenv)
    _fesetenv(caller_fenv)
    for task_index in range(start, stop):
        _call_task(task, arguments, task_index)
    _fesetenv(worker_fenv)


@numba.njit(parallel=True)
def _run_in_parallel(
    task: int, arguments: int, task_count: int, range_count: int, caller_fenv: int
) -> None:
    for index in numba.prange(range_count):
        start = task_count * numba.int64(index) // range_count
        stop = task_count * (numba.int64(index) + 1) // range_count
        _run_task_range(task, arguments, start, stop, caller_fenv)


def _launch_tasks(task: int, arguments: int, task_count: int, thread_count: int) -> None:
    if task_count == 1:
        _call_task(task, arguments, 0)
    else:
        caller_fenv = _allocate_fenv()
        _fegetenv(caller_fenv)
        _run_in_parallel(task, arguments, task_count, min(thread_count, task_count), caller_fenv)


@functools.cache
def _compile_launch() -> Any:
    return numba_internals.compile_callback(_launch_tasks, [types.int64] * 4)


@functools.cache
def _will_select_tbb() -> bool:
    layer = str(numba.config.THREADING_LAYER).lower()
    if layer == "default":
        layer = numba.config.THREADING_LAYER_PRIORITY[0]
    return layer not in ("omp", "workqueue") and numba_internals.is_tbb_available()


def _start_threading_layer() -> bool:
    """Start Numba's threads without side effects on the host, or return False if impossible."""
    if numba_internals.is_threading_layer_started():
        return True
    uses_tbb = _will_select_tbb()
    # Numba shuts TBB down for a fork only if the thread that started it forks. After any other
    # fork, the child hangs in its first parallel function.
    if uses_tbb and threading.current_thread() is not threading.main_thread():
        return False
    start_method = multiprocessing.get_start_method(allow_none=True)
    if uses_tbb:
        numba.get_num_threads()
    else:
        # The omp layer sets the OpenMP thread count, PyTorch's too, of the thread that starts it.
        starter = threading.Thread(target=numba.get_num_threads)
        starter.start()
        starter.join()
    if start_method is None:
        multiprocessing.set_start_method(None, force=True)
    return True


def run_on_numba_threads(thread_count: int, kernel: Callable[..., ResultT], args: tuple) -> ResultT:
    """Implement `_threads.Pool`."""
    if not _start_threading_layer():
        return kernel(SERIAL, *args)
    thread_count = min(thread_count, numba.config.NUMBA_NUM_THREADS)
    original_thread_count = numba.get_num_threads()
    try:
        numba.set_num_threads(thread_count)
        return kernel((_compile_launch().address, thread_count), *args)
    finally:
        numba.set_num_threads(original_thread_count)
