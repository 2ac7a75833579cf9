"""Stochastic training's `ShardedRows` over blocks on workers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogit._dask.block import Block
from fastlogit._dask.data_term import DaskDataTerm
from fastlogit._dask.dataset import DistributedDataset
from fastlogit._matrices.dataset import Rows
from fastlogit._objectives.data_term import LocalDataTerm, ProblemSize
from fastlogit._sgd.distributed.shard import Shard, ShardAccumulator

RowBuilder = Callable[[Block], Rows]


def _get_shard(build_rows: RowBuilder, block: Block) -> Shard | None:
    """None for a block with no rows."""
    if block.shard is None and block.data.X.shape[0]:
        block.shard = Shard(build_rows(block), block.index)
    return block.shard


class _BlockAccumulator:
    def __init__(
        self, build_rows: RowBuilder, create: Callable[..., ShardAccumulator], *args: Any
    ) -> None:
        self._build_rows = build_rows
        self._accumulator = create(*args)

    def add(self, block: Block) -> None:
        shard = _get_shard(self._build_rows, block)
        if shard is not None and shard.row_count:
            self._accumulator.add(shard)

    def get_result(self) -> Any:
        return self._accumulator.get_result()


def _build_local_term(
    build_rows: RowBuilder, features: np.ndarray, n_classes: int, block: Block
) -> LocalDataTerm:
    """With a column for each of `features`. Only rows of weight 0 can have others."""
    rows = build_rows(block)
    return LocalDataTerm(rows._replace(X=_select_columns(rows.X, features)), n_classes)


def _select_columns(X: Any, features: np.ndarray) -> Any:
    """Unlike indexing a sparse matrix, this takes no memory in proportion to its width."""
    if features.size == X.shape[1]:
        return X
    if isinstance(X, np.ndarray):
        return X.take(features, axis=1)
    indices = X.indices[: X.nnz]
    columns = features.searchsorted(indices).clip(max=features.size - 1).astype(indices.dtype)
    values = np.where(features[columns] == indices, X.data[: X.nnz], 0)
    return type(X)((values, columns, X.indptr), shape=(X.shape[0], features.size))


class DaskShards:
    def __init__(
        self, dataset: DistributedDataset, build_rows: RowBuilder, size: ProblemSize
    ) -> None:
        self.task_count = dataset.map_task_count
        self.is_streamed = dataset.is_streamed
        self._dataset = dataset
        self._build_rows = build_rows
        self._size = size

    def accumulate(self, create: Callable[..., ShardAccumulator], *args: Any) -> Any:
        return self._dataset.accumulate(_BlockAccumulator, self._build_rows, create, *args)

    def create_data_term(self, features: np.ndarray) -> DaskDataTerm:
        n_classes = max(2, self._size.n_logits)
        build = functools.partial(_build_local_term, self._build_rows, features, n_classes)
        return DaskDataTerm(self._dataset, build, self._size._replace(n_columns=features.size))
