"""Applies the caller's backend and thread limit inside tasks."""

import sys
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

from fastlogit import _threads
from fastlogit._config import config_context, get_active_config


def get_current_worker() -> Any:
    """Return the `distributed` worker that runs this task, or None."""
    try:
        return sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return None


class TaskConfig(NamedTuple):
    backend: str
    max_threads: int | None

    @classmethod
    def from_active_config(cls) -> Self:
        config = get_active_config()
        return cls(config.backend, config.requested_thread_count)

    def activate(self, concurrent_tasks: int) -> AbstractContextManager:
        """The threads of the worker, or of this process, are divided among `concurrent_tasks`."""
        worker = get_current_worker()
        if worker is None:
            process_threads = self.max_threads or _threads.get_default_thread_count()
            return config_context(self.backend, max(1, process_threads // concurrent_tasks))
        worker_config = get_active_config()
        # Dask sets OMP_NUM_THREADS=1 in its workers, so the default thread count does not apply.
        thread_limits = [
            max(1, worker.state.nthreads // concurrent_tasks),
            self.max_threads,
            worker_config.requested_thread_count,
        ]
        backend = worker_config.backend if self.backend == "auto" else self.backend
        return config_context(backend, min(filter(None, thread_limits)))
