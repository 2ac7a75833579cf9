"""Runs tasks on a `distributed` cluster, or on the threads of this process."""

import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import TaskRef

from fastlogit._config import get_active_config
from fastlogit._dask.graphs import Annotations
from fastlogit._dask.task_config import get_current_worker
from fastlogit._threads import ForkSafeLock

AssignedWorkers = dict[Any, str]  # a worker's address for each task key

_dask_config = ForkSafeLock()


def _get_memory_limit(dask_worker: Any = None) -> int:
    from distributed.system import MEMORY_LIMIT

    return (dask_worker and dask_worker.memory_manager.memory_limit) or MEMORY_LIMIT


class LocalScheduler:
    """Treats this process as one worker, whose address is the empty string."""

    def __init__(self, dask_get: Callable) -> None:
        self._dask_get = dask_get
        self._is_synchronous = dask_get is dask.get

    def get_thread_counts(self) -> dict[str, int]:
        """Return the number of threads for each worker's address."""
        thread_count = get_active_config().thread_count
        dask_limit = 1 if self._is_synchronous else dask.config.get("num_workers", None)
        return {"": min(thread_count, dask_limit or thread_count)}

    def get_memory_limit(self) -> int:
        """Return the bytes that all workers together may use."""
        return _get_memory_limit()

    def release(self) -> None:
        """Drop all results."""

    def locate_results(self, array: Any) -> dict[Any, list[str]]:
        """Return the workers that store each persisted result in the graph of `array`."""
        return {}

    def persist(
        self, tasks: dict, keys: list, assigned_workers: AssignedWorkers, annotations: Annotations
    ) -> list[Any]:
        """Keep the results of `keys` in memory, and return a task argument for each."""
        return list(self._dask_get(tasks, keys))

    def compute(self, tasks: dict, keys: list, assigned_workers: AssignedWorkers) -> list[Any]:
        # Never the multiprocessing scheduler, which would serialize all the data in each round.
        dask_get = dask.get if len(tasks) == 1 or self._is_synchronous else dask.threaded.get
        return list(dask_get(tasks, keys))


def _release_worker_thread() -> AbstractContextManager:
    """A caller that is itself a task must secede while it waits, or its subtasks may deadlock."""
    from distributed import worker_client

    return worker_client() if get_current_worker() else nullcontext()


def wait_for_futures(futures: list[Any]) -> None:
    from distributed import wait

    with _release_worker_thread():
        wait(futures)


def _restricts_workers(annotations: dict[str, Any]) -> bool:
    return bool(annotations.get("workers") or annotations.get("resources"))


class ClusterScheduler:
    """Has the same methods as `LocalScheduler`."""

    def __init__(self, client: Any) -> None:
        from distributed import LocalCluster

        from fastlogit._dask.pinning import UnpinPlugin

        client.register_plugin(UnpinPlugin())
        self._client = client
        self._persisted_futures: list[Any] = []
        self._latest_futures: list[Any] = []
        self._gather_directly = client.direct_to_workers
        if self._gather_directly is None and isinstance(client.cluster, LocalCluster):
            self._gather_directly = True  # its workers are always reachable

    def get_thread_counts(self) -> dict[str, int]:
        while not (thread_counts := self._client.nthreads()):
            self._client.submit(int, pure=False).result()  # makes an adaptive cluster scale up
        return dict(sorted(thread_counts.items(), key=lambda item: (-item[1], item[0])))

    def get_memory_limit(self) -> int:
        limits = self._client.run(_get_memory_limit, on_error="ignore")  # a worker may be lost
        return sum(limits.values())

    def release(self) -> None:
        for future in self._latest_futures + self._persisted_futures:
            future.release()

    def locate_results(self, array: Any) -> dict[Any, list[str]]:
        from distributed import futures_of

        futures = futures_of(array)
        wait_for_futures(futures)
        return self._client.who_has(futures) if futures else {}

    def _submit_graph(
        self, tasks: dict, keys: list, assigned_workers: AssignedWorkers, annotations: Annotations
    ) -> list[Any]:
        """A task that the user has restricted to workers or resources is not pinned."""
        from fastlogit._dask.pinning import make_pin_annotations

        if _restricts_workers(dask.get_annotations()):
            assigned_workers = {}
        values_by_name: dict[str, dict[Any, Any]] = defaultdict(dict)
        for key in tasks:
            task_annotations = annotations.get(key, {})
            if key in assigned_workers and not _restricts_workers(task_annotations):
                task_annotations = task_annotations | make_pin_annotations(assigned_workers[key])
            for name, value in task_annotations.items():
                values_by_name[name][key] = value
        # Dask would hash a plain dict, including every vector in it.
        layer = MaterializedLayer(tasks)
        layer.annotations = {name: values.get for name, values in values_by_name.items()}
        graph = HighLevelGraph({"fastlogit": layer}, {"fastlogit": set()})
        return self._client.get(graph, keys, sync=False)

    def persist(
        self, tasks: dict, keys: list, assigned_workers: AssignedWorkers, annotations: Annotations
    ) -> list[Any]:
        self._persisted_futures = self._submit_graph(tasks, keys, assigned_workers, annotations)
        return [TaskRef(key) for key in keys]

    def compute(self, tasks: dict, keys: list, assigned_workers: AssignedWorkers) -> list[Any]:
        # Vectors are embedded in the graph, since Dask cannot recompute scattered data.
        no_warning = {"distributed.admin.large-graph-warning-threshold": sys.maxsize}
        with _dask_config.lock, dask.config.set(no_warning):
            futures = self._submit_graph(tasks, keys, assigned_workers, {})
        # This releases the previous round's futures. The client batches its messages, so an earlier
        # release would delay the submission above.
        self._latest_futures = futures
        try:
            with _release_worker_thread():
                return self._client.gather(futures, direct=self._gather_directly)
        except CancelledError as error:
            error.add_note("Dask cannot recompute scattered blocks, or any after Client.restart().")
            raise


def select_scheduler(array: Any) -> LocalScheduler | ClusterScheduler:
    """Return the scheduler that `array.compute()` would use."""
    dask_get = get_scheduler(collections=[array])
    client = getattr(dask_get, "__self__", None)
    return ClusterScheduler(client) if hasattr(client, "who_has") else LocalScheduler(dask_get)
