"""The tasks of a map-reduce round: apply a function to blocks, and sum the results.

A result is a float64 array, a tuple of results, which is summed field by field, or any other
object that supports `+`. Lists are therefore concatenated.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from fastlogit._dask.bitmap_vector import BitmapVector
from fastlogit._dask.block import Block, CacheMiss, annotate_errors
from fastlogit._dask.streaming import StreamedBlock, load_block
from fastlogit._dask.task_config import TaskConfig, get_current_worker
from fastlogit._linalg.vectors import add_scaled


@dataclass
class MapTask:
    """`function(block, *args)` must return new arrays, because they are summed in place.

    If `is_accumulator`, `function(*args)` creates an object with `add(block)` and `get_result()`.
    """

    function: Callable
    args: tuple[Any, ...]
    config: TaskConfig
    is_accumulator: bool

    def __sizeof__(self) -> int:
        return sizeof(self.args)


@dataclass
class PartialResult:
    value: Any  # None after a `CacheMiss`
    ran_on_other_worker: bool  # than the one that the task was assigned to

    def __sizeof__(self) -> int:
        return sizeof(self.value)


def _map_items(function: Callable, first: Any, *others: Any) -> Any:
    """`map` that returns the type of `first`, which is a list, a tuple or a named tuple."""
    return getattr(first, "_make", type(first))(map(function, first, *others))


def _decompress(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return _map_items(_decompress, value)
    return value.to_array() if isinstance(value, BitmapVector) else value


def _compress(value: Any) -> Any:
    if isinstance(value, tuple):
        return _map_items(_compress, value)
    return BitmapVector(value) if isinstance(value, np.ndarray) else value


def _accumulate(total: Any, term: Any) -> Any:
    if isinstance(term, tuple):
        return _map_items(_accumulate, total, term)
    if isinstance(term, BitmapVector):
        return term.add_to(total)
    if isinstance(term, np.ndarray):
        return add_scaled(total, 1.0, term, out=total)
    return total + term


def _sum_in_order(terms: Iterable[Any]) -> Any:
    """Compressed terms, which other tasks returned, are not modified."""
    iterator = iter(terms)
    return functools.reduce(_accumulate, iterator, _decompress(next(iterator)))


def sum_results(results: Sequence[PartialResult]) -> PartialResult:
    """The arrays of the sum are not compressed."""
    is_complete = all(result.value is not None for result in results)
    return PartialResult(
        _sum_in_order(result.value for result in results) if is_complete else None,
        any(result.ran_on_other_worker for result in results),
    )


def broadcast_task(task: MapTask) -> MapTask:
    """Keeps a copy of `task` on a worker, from which other workers fetch it."""
    return task


def map_blocks(
    task: MapTask, assigned_worker: str, concurrent_tasks: int, *blocks: Block | StreamedBlock
) -> PartialResult:
    args = _decompress(task.args)
    ran_on_other_worker = bool(assigned_worker) and get_current_worker().address != assigned_worker

    def call_on_block(stored: Block | StreamedBlock, function: Callable, *own_args: Any) -> Any:
        block = load_block(stored)
        with block.lock, annotate_errors(block.name):
            return function(block, *own_args)

    try:
        with task.config.activate(concurrent_tasks):
            if task.is_accumulator:
                accumulator = task.function(*args)
                for block in blocks:
                    call_on_block(block, accumulator.add)
                total = accumulator.get_result()
            else:
                total = _sum_in_order(
                    call_on_block(block, task.function, *args) for block in blocks
                )
            value = _compress(total)
    except CacheMiss:
        value = None
    return PartialResult(value, ran_on_other_worker)


def reduce_results(*results: PartialResult) -> PartialResult:
    total = sum_results(results)
    return PartialResult(_compress(total.value), total.ran_on_other_worker)
