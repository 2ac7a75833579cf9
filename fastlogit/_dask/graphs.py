"""Rewrites of Dask task graphs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
from dask._task_spec import _execute_subgraph
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, Task

Annotations = dict[Any, dict[str, Any]]  # by task key


def _is_fused_by_partition(task: Any) -> bool:
    """Fused array operations do not count: their inner keys are the same in every block."""
    if not isinstance(task, Task) or task.func is not _execute_subgraph:
        return False
    _, output_key, input_keys, *_ = task.args
    return isinstance(output_key, tuple) and task.dependencies == set(input_keys)


def unfuse_tasks(tasks: Mapping) -> dict:
    """Replace each fused task with the tasks inside it, under their original keys."""
    unfused = dict(tasks)
    for key, task in tasks.items():
        if _is_fused_by_partition(task):
            inner_tasks, output_key, *_ = task.args
            unfused[key] = Alias(key, output_key)
            unfused.update(unfuse_tasks(inner_tasks))
    return unfused


def unfuse_array(array: da.Array) -> da.Array:
    """Undo the fusion of `to_dask_array()`, which gives each array a copy of the shared tasks.

    Two copies of a task that is not deterministic would return different rows.
    """
    layers = dict(array.dask.layers)
    for name, layer in layers.items():
        if isinstance(layer, MaterializedLayer):
            layers[name] = MaterializedLayer(unfuse_tasks(layer.mapping))
            layers[name].annotations = layer.annotations
    graph = HighLevelGraph(layers, array.dask.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=array)


def materialize_graph(arrays: Sequence[da.Array]) -> tuple[dict, Annotations]:
    """Return the tasks that compute all `arrays` together, and those tasks' annotations."""
    graph = HighLevelGraph.merge(*(array.dask for array in arrays))
    keys = [array.__dask_keys__() for array in arrays]
    if not any(layer.annotations for layer in graph.layers.values()):
        return dict(da.optimize(graph, keys)), {}
    # Fusion would rename the annotated tasks, so the graph is only culled.
    tasks = dict(graph.cull(keys))
    annotations: Annotations = defaultdict(dict)
    for layer in graph.layers.values():
        for name, value in (layer.annotations or {}).items():
            for key in tasks.keys() & layer.keys():
                annotations[key][name] = value(key) if callable(value) else value
    return tasks, dict(annotations)
