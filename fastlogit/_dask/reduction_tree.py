"""The task graph of one round: a broadcast down a tree of workers, and a reduction back up."""

from collections.abc import Callable
from typing import Any

from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef

from fastlogit._dask.tasks import MapTask, broadcast_task, map_blocks, reduce_results

FAN_OUT = 4
MAX_INLINE_BYTES = 1 << 16  # a `MapTask` up to this size is embedded in every task that needs it

BlockGroup = list[list[Any]]  # one worker's blocks, as a list for each of its map tasks


def _split_into_subtrees(group_indices: range) -> list[range]:
    size = 1
    while size * FAN_OUT < len(group_indices):
        size *= FAN_OUT
    return [group_indices[start : start + size] for start in range(0, len(group_indices), size)]


class ReductionTree:
    """The client is the root: it sums the results of `output_keys`."""

    def __init__(
        self,
        map_task: MapTask,
        groups: list[BlockGroup],
        group_workers: list[str],
        make_key: Callable[[str], Any],
    ) -> None:
        self._groups = groups
        self._group_workers = group_workers
        self._make_key = make_key
        self._needs_broadcast = sizeof(map_task) > MAX_INLINE_BYTES
        self.tasks: dict[Any, Task] = {}
        self.assigned_workers: dict[Any, str] = {}
        self.output_keys = [
            self._add_subtree(group_indices, map_task, parent_worker=None).key
            for group_indices in _split_into_subtrees(range(len(groups)))
        ]

    def _add_task(self, worker: str, function: Callable, *args: Any) -> TaskRef:
        key = self._make_key(function.__name__)
        self.tasks[key] = Task(key, function, *args)
        self.assigned_workers[key] = worker
        return TaskRef(key)

    def _add_subtree(
        self, group_indices: range, map_task: MapTask | TaskRef, parent_worker: str | None
    ) -> TaskRef:
        """The worker of the first group is the root of the subtree."""
        worker = self._group_workers[group_indices[0]]
        group = self._groups[group_indices[0]]
        has_several_consumers = len(group_indices) > 1 or len(group) > 1
        if self._needs_broadcast and worker != parent_worker and has_several_consumers:
            map_task = self._add_task(worker, broadcast_task, map_task)
        if len(group_indices) == 1:
            children = [
                self._add_task(worker, map_blocks, map_task, worker, len(group), *blocks)
                for blocks in group
            ]
        else:
            children = [
                self._add_subtree(subtree, map_task, worker)
                for subtree in _split_into_subtrees(group_indices)
            ]
        if len(children) == 1:
            return children[0]
        return self._add_task(worker, reduce_results, *children)
