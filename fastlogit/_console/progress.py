"""A progress bar with no side effects on the host program."""

import os
import sys
import threading
from typing import Any

from tqdm import auto, std

from fastlogit import _threads
from fastlogit._console.streams import BestEffortStream

# tqdm's thread lock is shared with the host's bars. If the process forked before this import, its
# owner may be a thread that no longer exists, which cannot be detected.
_thread_lock: Any = (
    threading.RLock() if _threads.is_forked_child else std.TqdmDefaultWriteLock.th_lock  # type: ignore[attr-defined]
)


class ProgressBar(auto.tqdm):
    """Even when disabled, tqdm's class starts a thread and fixes multiprocessing's start method."""

    monitor_interval = 0
    _lock = _thread_lock

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A standard error that is full or closed must not abort training."""
        kwargs["file"] = BestEffortStream(sys.stderr)
        super().__init__(*args, **kwargs)


def _reset_orphaned_lock() -> None:
    """Only the forking thread exists in a child, so no other owner would release the lock."""
    if _thread_lock.acquire(blocking=False):
        _thread_lock.release()
    else:
        _thread_lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_orphaned_lock)
