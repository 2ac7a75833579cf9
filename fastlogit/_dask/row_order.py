"""Checks that Dask arrays have the same row order, from the operations in their graphs.

Dask optimizes each conversion of a DataFrame separately, so two selections from one DataFrame can
get separate shuffles, or different partitions as input to a merge or a sample.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.base import tokenize
from dask.core import flatten
from dask.task_spec import Alias, DataNode
from dask.utils import apply, key_split

from fastlogit._dask.graphs import unfuse_tasks
from fastlogit._dask.schedulers import wait_for_futures

PAIRING_ADVICE = (
    "Select them from one Dask DataFrame and pass them without to_dask_array(), as in "
    "fit(frame[columns], frame['label']). To persist, call frame.persist() before selecting"
)


class _Operation(NamedTuple):
    name: str
    is_deterministic: bool = True  # whether the same input partitions always give the same order


# Dask's functions that determine the row order. A disk shuffle keeps rows in order of arrival.
_REORDERING_FUNCTIONS = {
    "collect": _Operation("shuffle", is_deterministic=False),
    "shuffle_unpack": _Operation("shuffle"),
    "merge_unpack": _Operation("merge"),
    "SimpleShuffle._shuffle_group": _Operation("shuffle"),
    "SortValuesBlockwise.operation": _Operation("sort"),
    "merge_chunk": _Operation("merge"),
    "_merge_chunk_wrapper": _Operation("merge"),
    "sample": _Operation("sample"),
    "pd_split": _Operation("random split"),
}
_CONVERTED_ARRAY_NAME = re.compile(r"(.+-)?values-[0-9a-f]{32}")  # from `to_dask_array()`


class Reordering(NamedTuple):
    operation: str
    is_deterministic: bool
    task_count: int
    token: str  # equal tokens mean equal row orders


class Lineage(NamedTuple):
    """What determines the row order of an array."""

    lazy: frozenset[Reordering] = frozenset()  # run when the array is computed
    persisted: frozenset[Reordering] = frozenset()  # ran before, and their order is fixed
    futures: frozenset[Any] = frozenset()  # whose own lineage only the scheduler has


def _get_name(key: Any) -> str:
    return key[0] if isinstance(key, tuple) else key


def _classify_task(task: Any) -> _Operation | None:
    function = getattr(task, "func", None)
    if function is apply:
        function = task.args[0]
    if not str(getattr(function, "__module__", "")).startswith(("dask.", "distributed.")):
        return None
    return _REORDERING_FUNCTIONS.get(getattr(function, "__qualname__", ""))


def _find_row_sources(graph: Mapping, keys: Iterable[Any]) -> dict[str, dict[Any, Any]]:
    """Return the tasks that the rows of `keys` pass through, grouped by name.

    A value that is broadcast to all partitions, such as a mean, has no effect on the row order.
    """
    task_counts = Counter(map(_get_name, graph))
    use_counts = Counter(
        (_get_name(key), dependency)
        for key, task in graph.items()
        for dependency in task.dependencies
    )
    sources: dict[str, dict[Any, Any]] = defaultdict(dict)
    stack = list(keys)
    while stack:
        key = stack.pop()
        name = _get_name(key)
        if key not in graph or key in sources.get(name, ()):
            continue
        task = sources[name][key] = graph[key]
        partitioned = [k for k in task.dependencies if use_counts[name, k] < task_counts[name]]
        stack.extend(partitioned if partitioned and not _classify_task(task) else task.dependencies)
    return sources


def _is_lookup_join(tasks: Mapping) -> bool:
    """A left or inner join with one right partition keeps the order of the left rows."""
    task = next(iter(tasks.values()))
    return (
        task.func.__name__ == "merge_chunk"
        and task.kwargs["how"] in ("left", "inner", "leftsemi")
        and len({task.args[1].key for task in tasks.values()}) == 1
    )


def _find_reorderings(sources: Mapping[str, Mapping]) -> frozenset[Reordering]:
    reorderings = set()
    for name, tasks in sources.items():
        operation = _classify_task(next(iter(tasks.values())))
        if operation and not _is_lookup_join(tasks):
            reorderings.add(Reordering(*operation, len(tasks), name))
    return frozenset(reorderings)


def _tokenize_row_order(name: str, partitions: list[Any]) -> str:
    """An index identifies rows if it is unique and was not reset, as a merge does."""
    indexes = [partition.index for partition in partitions]
    was_reset = all(np.array_equal(index, np.arange(len(index))) for index in indexes)
    if was_reset or not all(index.is_unique for index in indexes):
        return name
    return tokenize(indexes)


def _find_local_results(sources: Mapping[str, Mapping]) -> frozenset[Reordering]:
    """A DataFrame that was persisted without a cluster has lost its graph, and its lineage."""
    tokens = set()
    for name, tasks in sources.items():
        task = next(iter(tasks.values()))
        if isinstance(getattr(task, "value", None), np.ndarray) and _CONVERTED_ARRAY_NAME.fullmatch(
            str(name)
        ):
            tokens.add(name)
        elif isinstance(task, Alias) and key_split(task.target) == key_split(name):
            targets = sources.get(_get_name(task.target), {})
            values = [getattr(targets[key], "value", None) for key in sorted(targets)]
            if values and all(hasattr(value, "iloc") for value in values):
                tokens.add(_tokenize_row_order(_get_name(task.target), values))
    return frozenset(Reordering("persist()", False, 0, token) for token in tokens)


def trace_lineage(array: da.Array) -> Lineage:
    """`array` must have no fused DataFrame tasks."""
    graph = dict(array.dask)
    futures = {key: task for key, task in graph.items() if hasattr(type(task), "client")}
    tasks = convert_legacy_graph(graph) | {key: DataNode(key, None) for key in futures}
    sources = _find_row_sources(tasks, flatten(array.__dask_keys__()))
    return Lineage(
        _find_reorderings(sources),
        _find_local_results(sources),
        frozenset(
            future for key, future in futures.items() if key in sources.get(_get_name(key), ())
        ),
    )


def _trace_on_scheduler(keys: list[Any], dask_scheduler: Any) -> frozenset[Reordering]:
    tasks = {}
    stack = [dask_scheduler.tasks[key] for key in keys]
    while stack:
        state = stack.pop()
        if state.key not in tasks and state.run_spec is not None:
            tasks[state.key] = state.run_spec
            stack.extend(state.dependencies)
    return _find_reorderings(_find_row_sources(unfuse_tasks(tasks), keys))


def _resolve_futures(lineage: Lineage) -> Lineage:
    if not lineage.futures:
        return lineage
    futures = list(lineage.futures)
    wait_for_futures(futures)  # until then the scheduler may not have received their graph
    keys = [future.key for future in futures]
    persisted = futures[0].client.run_on_scheduler(_trace_on_scheduler, keys)
    return lineage._replace(persisted=lineage.persisted | persisted)


def _have_same_chunks(first: da.Array, second: da.Array) -> bool:
    """Unknown lengths pass here, and are compared when the blocks are computed."""
    if np.isnan(first.shape[0] + second.shape[0]):
        return first.numblocks[0] == second.numblocks[0]
    return first.chunks[0] == second.chunks[0]


def _count_operations(steps: frozenset[Reordering]) -> Counter:
    """A deterministic shuffle is stable, so its result does not depend on its input partitions."""
    return Counter(
        (step.operation, 0 if step.operation == "shuffle" else step.task_count) for step in steps
    )


def _are_equivalent(
    left: frozenset[Reordering], right: frozenset[Reordering], first: Any, second: Any
) -> bool:
    """Whether steps `left` of array `first` give the row order of steps `right` of `second`."""
    unshared = left ^ right
    if not all(step.is_deterministic for step in unshared):
        return False
    if isinstance(first, da.Array) and isinstance(second, da.Array):
        same_operations = _count_operations(left) == _count_operations(right)
        return not unshared or (same_operations and _have_same_chunks(first, second))
    # An in-memory array came from a separate query plan, and the plan of a merge or a sort
    # depends on the selected columns.
    return not any(step.operation in ("merge", "sort") for step in unshared)


def check_same_row_order(arrays: Mapping[str, Any]) -> None:
    """`arrays` maps parameter names to unfused Dask arrays and to arrays in memory."""
    lineages = {
        name: trace_lineage(array) if isinstance(array, da.Array) else Lineage()
        for name, array in arrays.items()
    }
    if len({lineage.futures for lineage in lineages.values() if lineage.futures}) > 1:
        lineages = {name: _resolve_futures(lineage) for name, lineage in lineages.items()}
    for (first_name, first), (second_name, second) in itertools.combinations(lineages.items(), 2):
        comparisons = [(first.lazy, second.lazy)]
        # Data with a shorter lineage may have been computed from the persisted rows.
        if not (first.persisted <= second.persisted or second.persisted <= first.persisted):
            comparisons.append((first.persisted, second.persisted))
        for left, right in comparisons:
            if not _are_equivalent(left, right, arrays[first_name], arrays[second_name]):
                operations = " and ".join(sorted({step.operation for step in left ^ right}))
                raise ValueError(
                    f"{first_name} and {second_name} may have different row orders, because they "
                    f"do not come from the same {operations}. {PAIRING_ADVICE}"
                )
