"""Turns Dask DataFrames and Series into arrays of their partitions, over one task graph."""

import math
import uuid
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.base import collections_to_expr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias

from fastlogit._dask.row_order import trace_lineage
from fastlogit._validation.frames import check_real_columns


def is_dask_frame(value: Any) -> bool:
    """Whether `value` is a Dask DataFrame, Series or Index."""
    return hasattr(value, "to_dask_array") and value.ndim > 0


def check_declared_dtypes(value: Any, name: str) -> None:
    """Check that a Dask or in-memory frame has real-valued columns. Any other value passes."""
    check_real_columns(value._meta if is_dask_frame(value) else value, name)


def make_zero_rows(X: Any, row_count: int) -> Any:
    """Return zeros in memory with the columns of X, for an estimator to validate."""
    if is_dask_frame(X):
        return type(X._meta)(np.zeros((row_count, len(X.columns))), columns=X.columns)
    return sp.csr_array((row_count, int(X.shape[1])))


def _wrap_partitions(frames: Mapping[str, Any], expressions: Any) -> dict[str, da.Array]:
    shared_name = f"fastlogit-frames-{uuid.uuid4().hex}"
    shared_tasks = expressions.__dask_graph__()
    arrays = {}
    for (parameter, frame), keys in zip(frames.items(), expressions.__dask_keys__(), strict=True):
        name = f"fastlogit-{parameter}-{uuid.uuid4().hex}"
        block_keys = [(name, index, *[0] * (frame.ndim - 1)) for index in range(len(keys))]
        aliases = {new: Alias(new, old) for new, old in zip(block_keys, keys, strict=True)}
        graph = HighLevelGraph(
            {shared_name: shared_tasks, name: aliases}, {shared_name: set(), name: {shared_name}}
        )
        chunks = ((math.nan,) * len(keys), *((width,) for width in frame._meta.shape[1:]))
        arrays[parameter] = da.Array(graph, name, chunks, meta=np.empty((0,) * frame.ndim))
    return arrays


def convert_frames(frames: Mapping[str, Any]) -> dict[str, da.Array]:
    """Return an array for each frame, whose blocks are its pandas partitions, unconverted.

    The frames are optimized together, so they share their reads and shuffles, and columns that
    none of them selects are not read. Partitions are not combined as `optimize()` would combine
    them, so block i is partition i.
    """
    expressions = collections_to_expr(list(frames.values()))
    arrays = _wrap_partitions(frames, expressions.simplify().lower_completely().simplify())
    if len({trace_lineage(array).lazy for array in arrays.values()}) > 1:
        # The optimizer can copy a shuffle, to push a different selection into each copy.
        return _wrap_partitions(frames, expressions.lower_completely())
    return arrays
