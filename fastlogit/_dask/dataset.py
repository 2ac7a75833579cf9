"""Persists a data set's blocks on the workers, and runs map-reduce rounds over them."""

import itertools
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from dask.task_spec import DataNode, Task

from fastlogit._dask import placement, streaming
from fastlogit._dask.arrays import RowBlocks
from fastlogit._dask.block import Block, CacheMiss
from fastlogit._dask.graphs import materialize_graph
from fastlogit._dask.reduction_tree import BlockGroup, ReductionTree
from fastlogit._dask.schedulers import ClusterScheduler, select_scheduler
from fastlogit._dask.task_config import TaskConfig
from fastlogit._dask.tasks import MapTask, sum_results

ResultT = TypeVar("ResultT")


class DistributedDataset:
    """A group is one worker's blocks, divided among at most one map task for each of its threads.

    The groups fix the order of every sum. They never change, but can move to another worker.
    """

    def __init__(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, may_stream: bool = False
    ) -> None:
        rows = RowBlocks(X, y=y, sample_weight=sample_weight, offset=offset)
        self.n_columns = rows.n_columns
        self._scheduler = select_scheduler(rows.X)
        self.is_on_cluster = isinstance(self._scheduler, ClusterScheduler)
        self._token = uuid.uuid4().hex
        self._key_counter = itertools.count()
        keys = [self._make_key("block") for _ in rows.lengths]
        tasks, annotations = materialize_graph(rows.arrays)
        tasks.update(
            {key: rows.make_task(key, index, Block, index) for index, key in enumerate(keys)}
        )

        locations = self._scheduler.locate_results(rows.X)
        inputs = placement.find_block_inputs(dict.fromkeys(locations) | tasks, keys)
        block_locations = {
            index: locations[key] for key, index in inputs.block_indices.items() if key in locations
        }
        sizes = rows.lengths if rows.lengths_known else [1] * len(keys)
        thread_counts = self._scheduler.get_thread_counts()
        assignment = placement.assign_blocks(sizes, thread_counts, block_locations)
        self._group_workers = sorted(assignment, key=assignment.__getitem__)

        # A block's inputs are computed on the block's worker, so that no rows are transferred.
        block_workers = {index: worker for worker in assignment for index in assignment[worker]}
        assigned_workers = {
            key: block_workers[index]
            for key, index in inputs.block_indices.items()
            if key not in inputs.cross_block_keys
        }
        streamed_blocks = None
        if may_stream and not (locations or annotations):
            streamed_blocks = self._plan_streaming(tasks, keys)
        self.is_streamed = streamed_blocks is not None
        if streamed_blocks is not None:
            tasks = {
                key: DataNode(key, block) for key, block in zip(keys, streamed_blocks, strict=True)
            }
        blocks = self._scheduler.persist(tasks, keys, assigned_workers, annotations)
        self._groups: list[BlockGroup] = []
        for worker in self._group_workers:
            indices = assignment[worker]
            threads = dict.fromkeys(range(thread_counts[worker]), 1)
            by_thread = placement.assign_blocks([sizes[index] for index in indices], threads, {})
            self._groups.append(
                [[blocks[indices[k]] for k in positions] for positions in by_thread.values()]
            )
        self.map_task_count = sum(map(len, self._groups))

    def _plan_streaming(self, tasks: dict, keys: list) -> list[streaming.StreamedBlock] | None:
        """None if the blocks fit in memory, or cannot be computed one at a time."""
        max_bytes = streaming.get_memory_fraction() * self._scheduler.get_memory_limit()
        blocks = streaming.split_graph(tasks, keys)
        if blocks is None:
            return None
        probes = {}
        assigned_workers = {}
        workers = itertools.cycle(self._group_workers)
        for block in streaming.select_measured_blocks(blocks):
            key = self._make_key("measure_block")
            probes[key] = Task(key, streaming.measure_block, block)
            assigned_workers[key] = next(workers)
        sizes = self._scheduler.compute(probes, list(probes), assigned_workers)
        return blocks if sum(sizes) / len(sizes) * len(blocks) > max_bytes else None

    def close(self) -> None:
        """Free the workers' memory now, and not when the last reference to this object goes."""
        self._groups = []
        self._scheduler.release()

    def _make_key(self, kind: str) -> tuple[str, int]:
        return f"fastlogit-{kind}-{self._token}", next(self._key_counter)

    def map_reduce(self, function: Callable[..., ResultT], *args: Any) -> ResultT:
        """Return the sum of `function(block, *args)`, which gets each `BitmapVector` as an array.

        A `CacheMiss` in any block is raised here.
        """
        config = TaskConfig.from_active_config()
        return self._run_round(MapTask(function, args, config, is_accumulator=False))

    def accumulate(self, create: Callable, *args: Any) -> Any:
        """Each map task adds its blocks to a `create(*args)`. Return the sum of their results."""
        config = TaskConfig.from_active_config()
        return self._run_round(MapTask(create, args, config, is_accumulator=True))

    def _run_round(self, map_task: MapTask) -> Any:
        tree = ReductionTree(map_task, self._groups, self._group_workers, self._make_key)
        total = sum_results(
            self._scheduler.compute(tree.tasks, tree.output_keys, tree.assigned_workers)
        )
        has_shared_worker = len(set(self._group_workers)) < len(self._group_workers)
        if total.ran_on_other_worker or has_shared_worker:
            workers = list(self._scheduler.get_thread_counts())
            self._group_workers = placement.reassign_groups(self._group_workers, workers)
        if total.value is None:
            raise CacheMiss
        return total.value
