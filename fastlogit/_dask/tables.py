"""Dask DataFrames of raw columns, which an encoder turns into sparse blocks on the workers."""

import math
import uuid
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from fastlogit._dask.block import annotate_errors
from fastlogit._dask.frames import convert_frames, is_dask_frame
from fastlogit._dask.task_config import TaskConfig
from fastlogit._tables.conversion import get_column_names
from fastlogit._tables.encoding import encode_to_csr
from fastlogit._tables.plan import create_plan
from fastlogit._tables.schema import Schema, check_columns

MAX_SAMPLED_PARTITIONS = 64


def _check_table(X: Any) -> None:
    if not is_dask_frame(X) or X.ndim != 2:
        raise TypeError(f"a lazy X must be a Dask DataFrame, got {type(X).__name__}")


def _take_evenly_spaced(partition: Any, max_rows: int) -> Any:
    row_count = min(max_rows, len(partition))
    return partition.iloc[np.arange(row_count) * len(partition) // max(1, row_count)]


def draw_table_sample(frame: Any, max_rows: int) -> Any:
    """Return up to `max_rows` evenly spaced rows of evenly spaced partitions, in memory."""
    _check_table(frame)
    count = min(frame.npartitions, MAX_SAMPLED_PARTITIONS)
    indices = (np.arange(count) * frame.npartitions // count).tolist()
    sample = frame.partitions[indices].map_partitions(
        _take_evenly_spaced, max_rows // count, meta=frame._meta, enforce_metadata=False
    )
    return sample.compute()


class PartitionEncoder:
    """Encodes with the backend of the caller and a task's share of the threads."""

    def __init__(self, schema: Schema, partition_count: int) -> None:
        self._schema = schema
        self._config = TaskConfig.from_active_config()
        self._partition_count = partition_count

    def __call__(self, partition: Any) -> Any:
        with self._config.activate(self._partition_count):
            return encode_to_csr(create_plan(self._schema), partition)


def _encode_partition(encoder: PartitionEncoder, index: int, partition: Any) -> Any:
    with annotate_errors(f"partition {index} of X"):
        return encoder(partition)


class EncodedTable(da.Array):
    """A Dask array with a CSR block for each partition of `frame`.

    A fit converts `frame` together with its labels, which keeps their rows paired.
    """

    frame: Any
    encoder: PartitionEncoder
    encoded_name: str


def encode_lazily(frame: Any, schema: Schema) -> EncodedTable:
    """Only the columns of `schema` are read."""
    _check_table(frame)
    labels = dict(zip(get_column_names(frame._meta), frame.columns, strict=True))
    check_columns(list(labels), schema.column_names, "X")
    frame = frame[[labels[name] for name in schema.column_names]]
    partitions = convert_frames({"X": frame})["X"]
    partition_count = partitions.numblocks[0]
    encoder = PartitionEncoder(schema, partition_count)
    name = f"fastlogit-encode-{uuid.uuid4().hex}"
    tasks = {}
    for index in range(partition_count):
        key = name, index, 0
        partition = TaskRef((partitions.name, index, 0))
        tasks[key] = Task(key, _encode_partition, encoder, index, partition)
    graph = HighLevelGraph.from_collections(name, tasks, [partitions])
    chunks = (math.nan,) * partition_count, (schema.n_features,)
    table = EncodedTable(graph, name, chunks, meta=sp.csr_array((0, 0)))
    table.frame = frame
    table.encoder = encoder
    table.encoded_name = name
    return table


def is_encoded_table(X: Any) -> bool:
    """Not after an assignment to its elements, which replaces its graph and name."""
    return isinstance(X, EncodedTable) and X.name == X.encoded_name
