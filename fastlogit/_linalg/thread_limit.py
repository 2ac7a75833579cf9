"""A BLAS thread limit that is safe under concurrent callers, forks and KeyboardInterrupt.

The thread count is process-wide in OpenBLAS with pthreads, and per thread in MKL and in OpenBLAS
with OpenMP. One rule serves both without a lock: a thread limits, and later restores, exactly the
libraries in which it reads a count above 1. So it never restores another caller's limit.
"""

import functools
import io
import os
from collections.abc import Generator
from typing import Any, NamedTuple

import threadpoolctl


class _SavedCount(NamedTuple):
    library: threadpoolctl.LibController
    thread_count: int


_active_limits: dict[int, list[_SavedCount]] = {}  # of all threads, for a forked child to lift


@functools.cache
def _find_libraries() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  (it may load a BLAS of its own)

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _set_count(library: threadpoolctl.LibController, thread_count: int) -> None:
    # From threadpoolctl 3.8, OpenBLAS's public setter takes a lock that an interrupt or a fork can
    # leave held, and does nothing in any thread but the first that called it.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(thread_count)


def _read_setting(library: threadpoolctl.LibController, thread_count: int) -> int:
    """Return the argument of `set_num_threads` that restores the current `thread_count`."""
    if library.internal_api == "mkl":
        # The setter returns the previous per-thread count, 0 if the global one applied. Restoring
        # `thread_count` instead would make this thread ignore later changes of the global one.
        return library.set_num_threads(thread_count)
    return thread_count


def _restore_counts(saved_counts: list[_SavedCount]) -> None:
    for library, thread_count in saved_counts:
        if library.num_threads == 1:  # otherwise the host has set a count since
            _set_count(library, thread_count)
    _active_limits.pop(id(saved_counts), None)


def _hold_limit() -> Generator[None, None, None]:
    saved_counts: list[_SavedCount] = []
    try:
        _active_limits[id(saved_counts)] = saved_counts
        for library in _find_libraries().lib_controllers:
            thread_count = library.num_threads or 1
            if thread_count > 1:
                saved_counts.append(_SavedCount(library, _read_setting(library, thread_count)))
                _set_count(library, 1)
        yield
    finally:
        try:
            _restore_counts(saved_counts)
        except BaseException:  # a KeyboardInterrupt between two libraries
            _restore_counts(saved_counts)
            raise


class SingleThreadLimit(io.IOBase):
    """A single-use context manager that limits BLAS to one thread.

    A pending KeyboardInterrupt is raised on entry to an `__exit__` written in Python, before it
    can restore anything. That of `IOBase` is native and calls `close`, which here is native too,
    so the first bytecode to run is inside the `try` of `_hold_limit`.
    """

    def __init__(self) -> None:
        self._limit = _hold_limit()
        self.close = self._limit.close  # type: ignore[method-assign]

    def __enter__(self) -> Any:
        try:
            next(self._limit)
        except BaseException:
            self.close()
            raise


def _lift_inherited_limits() -> None:
    """The threads that would restore a process-wide count do not exist in a forked child."""
    for saved_counts in list(_active_limits.values()):
        _restore_counts(saved_counts)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lift_inherited_limits)
