"""Assigns blocks to workers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask.core import get_dependencies


def assign_blocks(
    sizes: Sequence[float], capacities: Mapping[Any, int], locations: Mapping[int, Sequence[Any]]
) -> dict[Any, list[int]]:
    """Return the block indices of each worker in `capacities` that gets any.

    Loads are proportional to capacities. A block that is already in memory stays at one of its
    `locations`, unless that would overload the worker.
    """
    size_per_capacity = sum(sizes) / sum(capacities.values())
    loads = dict.fromkeys(capacities, 0.0)
    block_workers = {}
    for index in sorted(locations, key=lambda index: (len(locations[index]), index)):
        for worker in sorted(loads.keys() & locations[index]):
            target_load = size_per_capacity * capacities[worker]
            if not loads[worker] or loads[worker] + sizes[index] / 2 <= target_load:
                block_workers[index] = worker
                loads[worker] += sizes[index]
                break
    for index, size in enumerate(sizes):
        if index not in block_workers:
            worker = min(loads, key=lambda worker: (loads[worker] + size) / capacities[worker])
            block_workers[index] = worker
            loads[worker] += size
    assignment: dict[Any, list[int]] = {worker: [] for worker in capacities}
    for index in range(len(sizes)):
        assignment[block_workers[index]].append(index)
    return {worker: indices for worker, indices in assignment.items() if indices}


class BlockInputs(NamedTuple):
    block_indices: dict[Any, int]  # for each task, the block that is nearest to it in the graph
    cross_block_keys: set[Any]  # the tasks that also need results from outside their own block


def _is_shuffle_barrier(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("shuffle-barrier-")


def find_block_inputs(graph: Mapping, block_keys: Sequence[Any]) -> BlockInputs:
    """A task that is equally near to several blocks, or that precedes a shuffle, is omitted."""
    block_indices = {key: index for index, key in enumerate(block_keys)}
    dependencies = {}
    shared_keys = set()
    frontier = list(block_keys)
    while frontier:
        consumers = defaultdict(set)
        for key in frontier:
            dependencies[key] = get_dependencies(graph, key) if key in graph else set()
            for dependency in dependencies[key]:
                if dependency not in block_indices and dependency not in shared_keys:
                    consumers[dependency].add(block_indices[key])
        frontier = []
        for key, indices in consumers.items():
            if len(indices) > 1 or _is_shuffle_barrier(key):
                shared_keys.add(key)
            else:
                block_indices[key] = indices.pop()
                frontier.append(key)
    cross_block_keys = {
        key
        for key, index in block_indices.items()
        if any(block_indices.get(dependency) != index for dependency in dependencies[key])
    }
    return BlockInputs(block_indices, cross_block_keys.difference(block_keys))


def reassign_groups(group_workers: Sequence[str], workers: Sequence[str]) -> list[str]:
    """Return each group's worker after `workers` has changed.

    A group moves only if its worker is gone, or is shared while another worker is idle.
    """
    group_counts = dict.fromkeys(workers, 0)
    new_workers = list(group_workers)
    movable_groups = []
    for group, worker in enumerate(group_workers):
        if group_counts.get(worker) == 0:
            group_counts[worker] = 1
        else:
            movable_groups.append(group)
    for group in movable_groups:
        least_loaded = min(group_counts, key=group_counts.__getitem__)
        if new_workers[group] not in group_counts or not group_counts[least_loaded]:
            new_workers[group] = least_loaded
        group_counts[new_workers[group]] += 1
    return new_workers
