"""Blocks that are read again in each round, for data that is larger than the cluster's memory."""

from collections.abc import Sequence
from typing import Any

import dask
from dask.optimization import cull
from dask.sizeof import sizeof
from dask.task_spec import DataNode

from fastlogit._dask.block import Block
from fastlogit._validation.scalars import check_non_negative

MEMORY_FRACTION_KEY = "fastlogit.memory-fraction"
DEFAULT_MEMORY_FRACTION = 0.3  # a fit adds up to as much again, and Dask spills from 0.6 on
MEASURED_BLOCK_COUNT = 3
MAX_HANDLE_BYTES = 1 << 16


class StreamedBlock:
    """The tasks that compute one block. A map task runs them itself, and then drops the block."""

    def __init__(self, tasks: dict, key: Any) -> None:
        self._tasks = tasks
        self._key = key

    def load(self) -> Block:
        return dask.core.get(self._tasks, [self._key])[0]


def load_block(block: Block | StreamedBlock) -> Block:
    return block.load() if isinstance(block, StreamedBlock) else block


def measure_block(block: StreamedBlock) -> int:
    return block.load().__sizeof__()


def _is_handle(node: Any) -> bool:
    """Whether it is a small constant, such as an open Zarr or HDF5 array, that blocks can copy."""
    if dask.core.istask(node):
        return False
    return sizeof(node.value if isinstance(node, DataNode) else node) <= MAX_HANDLE_BYTES


def split_graph(tasks: dict, keys: Sequence[Any]) -> list[StreamedBlock] | None:
    """None if blocks share a task, as after a shuffle, which each of them would have to repeat."""
    used_keys: set[Any] = set()
    blocks = []
    for key in keys:
        own_tasks, _ = cull(tasks, [key])
        if not all(_is_handle(tasks[shared]) for shared in used_keys.intersection(own_tasks)):
            return None
        used_keys.update(own_tasks)
        blocks.append(StreamedBlock(own_tasks, key))
    return blocks


def select_measured_blocks(blocks: list[StreamedBlock]) -> list[StreamedBlock]:
    count = min(len(blocks), MEASURED_BLOCK_COUNT)
    return [blocks[(2 * k + 1) * len(blocks) // (2 * count)] for k in range(count)]


def get_memory_fraction() -> float:
    fraction = dask.config.get(MEMORY_FRACTION_KEY, DEFAULT_MEMORY_FRACTION)
    return check_non_negative(fraction, f"the Dask setting {MEMORY_FRACTION_KEY}")
