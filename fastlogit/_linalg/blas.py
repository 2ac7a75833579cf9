"""Dense products by BLAS, within fastlogit's thread count.

BLAS's threads spin for milliseconds after a call, and would delay fastlogit's. So BLAS is limited
to one thread during a call, and a large product is partitioned into slices of rows instead.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogit import _threads
from fastlogit._config import RuntimeConfig
from fastlogit._linalg.thread_limit import SingleThreadLimit

MAX_THREADS = 32  # OpenBLAS has buffers for a limited number of callers
MAX_SERIAL_WORK = 1 << 16  # multiply-adds; up to this, no BLAS starts a thread
WORK_PER_THREAD = 1 << 22  # multiply-adds that amortize the start of a Python thread


def limit_to_one_thread() -> contextlib.AbstractContextManager[None]:
    """Limit BLAS to one thread for the calls that this thread makes in a `with` block."""
    return SingleThreadLimit()


class _SliceScheduler:
    """Threads take slices from a queue, and add their results to `total` in slice order.

    `concurrent.futures` is not used, because it rejects tasks after the main thread has exited.
    """

    def __init__(self, function: Callable, slices: list[slice], total: np.ndarray | None) -> None:
        self._function = function
        self._total = total
        self._pending = iter(slices)
        self._lock = threading.RLock()  # entered directly, so that Ctrl-C cannot leave it held
        self._progress = threading.Condition(self._lock)
        self._accumulated_rows = 0
        self._errors: list[BaseException] = []

    def _take_slice(self) -> slice | None:
        with self._lock:  # without the GIL, a shared iterator can yield an item twice
            return None if self._errors else next(self._pending, None)

    def _accumulate(self, rows: slice, result: np.ndarray) -> None:
        if self._total is not None:
            with self._lock:
                self._progress.wait_for(
                    lambda: self._accumulated_rows == rows.start or self._errors
                )
                self._total += result
                self._accumulated_rows = rows.stop
                self._progress.notify_all()

    def _process_slices(self) -> None:
        with np.errstate(invalid="ignore", over="ignore"):  # callers check the result
            while rows := self._take_slice():
                self._accumulate(rows, self._function(rows))

    def _cancel(self, error: BaseException) -> None:
        with self._lock:
            self._errors.append(error)
            self._progress.notify_all()

    def _run_worker(self) -> None:
        try:
            with (
                limit_to_one_thread()
            ):  # MKL and OpenMP builds of OpenBLAS have a limit for each thread
                self._process_slices()
        except BaseException as error:
            self._cancel(error)

    def run(self, context: _threads.ThreadContext) -> None:
        _, thread_count = context
        workers = []
        try:
            with contextlib.suppress(RuntimeError):  # if the system refuses a thread, use fewer
                for _ in range(thread_count - 1):
                    worker = threading.Thread(target=self._run_worker)
                    worker.start()
                    workers.append(worker)
            self._process_slices()
        except BaseException as error:
            self._cancel(error)
        for worker in workers:
            worker.join()
        if self._errors:
            raise self._errors[0]


def _run_on_python_threads(
    thread_count: int, kernel: Callable[..., _threads.ResultT], args: tuple[Any, ...]
) -> _threads.ResultT:
    return kernel((0, thread_count), *args)


def map_row_slices(
    config: RuntimeConfig,
    function: Callable[[slice], Any],
    n_rows: int,
    step: int,
    work: int,
    total: np.ndarray | None = None,
) -> None:
    """Call `function` on each slice of `step` rows, and add its results to `total` if given."""
    slices = [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
    thread_count = min(
        config.choose_partition_count(work), len(slices), work // WORK_PER_THREAD, MAX_THREADS
    )
    with limit_to_one_thread() if work > MAX_SERIAL_WORK else contextlib.nullcontext():
        _threads.run_on_pool(
            _run_on_python_threads, thread_count, work, _SliceScheduler(function, slices, total).run
        )
