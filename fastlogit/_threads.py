"""Thread counts, work partitioning, and access to the thread pool.

Every parallel pass is a set of indexed tasks handed to a native `launch` function: the C
extension's pool, or Numba's `prange`. Neither is reentrant, so `run_on_pool` admits one caller and
runs the others serially. Results are bitwise identical either way.
"""

import functools
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import threadpoolctl

ResultT = TypeVar("ResultT")

ThreadContext = tuple[int, int]
"""The address of a native `launch(task, arguments, task_count, thread_count)`, and a thread count.

It is a plain tuple because Numba dispatches on those faster than on named ones.
"""
SERIAL: ThreadContext = (0, 1)

MAX_THREADS = 1024
# The unit of work is the cost of reading one matrix entry.
WORK_PER_THREAD = 40_000  # below this, waking a thread gains nothing
ROW_WORK = 4  # the loss of one row


class KernelResult(NamedTuple):
    """The reductions of a parallel kernel. Each kernel documents its totals; unused ones are 0."""

    total: float
    second_total: float
    third_total: float
    status: int  # a bit mask


make_kernel_result: Callable[[tuple[float, float, float, int]], KernelResult] = functools.partial(
    tuple.__new__, KernelResult
)
"""`KernelResult._make` without a Python frame, for calls that take about a microsecond."""


class Pool(Protocol):
    def __call__(
        self, thread_count: int, kernel: Callable[..., ResultT], args: tuple, /
    ) -> ResultT:
        """Return `kernel(thread_context, *args)`, run on at most `thread_count` threads."""


_pool_lock = threading.Lock()


class ForkSafeLock:
    """A reentrant module-level lock that is free in a forked child, where its holder is gone."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()


def run_on_pool(
    pool: Pool, thread_count: int, work: int, kernel: Callable[..., ResultT], *args: Any
) -> ResultT:
    """Call `kernel(thread_context, *args)` on as many threads as `work` can keep busy."""
    thread_count = min(thread_count, work // WORK_PER_THREAD)
    if thread_count < 2 or _pool_lock.locked():
        return kernel(SERIAL, *args)
    with _pool_lock:
        return pool(thread_count, kernel, args)


def partition_evenly(size: int, partition_count: int) -> np.ndarray:
    """Return the `partition_count + 1` bounds that split range(size) into equal ranges."""
    return np.arange(partition_count + 1) * size // partition_count


def partition_by_nnz(indptr: np.ndarray, partition_count: int) -> np.ndarray:
    """Return the bounds of `partition_count` ranges of CSR rows with about equal work."""
    n_rows = len(indptr) - 1
    if partition_count == 1:
        return np.array([0, n_rows])
    candidates = partition_evenly(n_rows, min(n_rows, 16 * partition_count) or 1)
    # The running maximum keeps the bounds ordered even if `indptr` is corrupt.
    cumulative_work = np.maximum.accumulate(indptr[candidates] + ROW_WORK * candidates)
    targets = partition_evenly(cumulative_work[-1], partition_count)
    bounds = candidates[np.searchsorted(cumulative_work, targets).clip(0, len(candidates) - 1)]
    bounds[0] = 0
    bounds[-1] = n_rows
    return bounds


def _read_text_or_empty(path: Path) -> str:
    """/proc is absent on most systems, and a sandbox may list it but forbid reading."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def read_cgroup_cpu_limit(mount_point: Path, membership_file: Path) -> int:
    """Return the lowest CPU quota of the listed control groups and their ancestors."""
    limit = MAX_THREADS
    for line in _read_text_or_empty(membership_file).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            directory = mount_point / controllers / ancestor
            text = " ".join(_read_text_or_empty(directory / name) for name in file_names)
            try:
                quota, period = map(int, text.split())
            except ValueError:  # no such group in this namespace, or a quota of "max"
                continue
            if quota > 0:
                limit = min(limit, math.ceil(quota / period))
    return limit


def parse_omp_num_threads(value: str) -> int:
    """Return the thread count of the outermost level, or MAX_THREADS if there is no valid one."""
    outermost = value.split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) > 0 else MAX_THREADS


_thread_limit = min(
    parse_omp_num_threads(os.environ.get("OMP_NUM_THREADS", "")),
    read_cgroup_cpu_limit(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")),
)


def get_default_thread_count() -> int:
    """Return the CPU count that affinity, cgroups, OMP_NUM_THREADS and threadpoolctl allow."""
    if hasattr(os, "sched_getaffinity"):
        return min(_thread_limit, len(os.sched_getaffinity(0)))
    return min(_thread_limit, os.cpu_count() or 1)


class _ThreadpoolController(threadpoolctl.LibController):
    """Lets `threadpool_limits` cap the default thread count.

    threadpoolctl finds a pool through a loaded shared library. The C extension may be absent or not
    yet loaded, so this controller matches NumPy's library instead.
    """

    user_api = "fastlogit"
    internal_api = "fastlogit"
    filename_prefixes = ("_multiarray_umath",)
    check_symbols = ("PyInit__multiarray_umath",)

    def get_num_threads(self) -> int:
        return get_default_thread_count()

    def set_num_threads(self, num_threads: int) -> None:
        global _thread_limit
        _thread_limit = max(1, num_threads)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_ThreadpoolController)

_PF_FORKNOEXEC = 0x40  # Linux's process flag for a fork with no exec since


def _was_forked_before_import() -> bool:
    fields_after_name = _read_text_or_empty(Path("/proc/self/stat")).rpartition(")")[2].split()
    return bool(fields_after_name and int(fields_after_name[6]) & _PF_FORKNOEXEC)


is_forked_child = _was_forked_before_import()
"""In a forked child, GNU OpenMP, which Numba may run on, hangs if the parent had started it."""


def _reset_after_fork() -> None:
    global _pool_lock, is_forked_child
    _pool_lock = threading.Lock()
    is_forked_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
