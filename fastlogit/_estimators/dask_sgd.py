"""Builds a stochastic estimator's training loop from Dask collections."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlogit._dask.block import Block, BlockData
from fastlogit._dask.dataset import DistributedDataset
from fastlogit._dask.shards import DaskShards
from fastlogit._estimators.base import BaseClassifier
from fastlogit._estimators.dask_training import build_rows, read_labels
from fastlogit._estimators.stochastic import (
    StochasticClassifier,
    _attribute_errors_to_validation_data,
)
from fastlogit._functions import targets
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd.distributed.loop import DistributedLoop, ShardedValidation
from fastlogit._sgd.options import Options
from fastlogit._sgd.sources import compute_recency_weights
from fastlogit._sgd.stopping import StoppingRule
from fastlogit._validation.dask_input import is_dask


def _build_recent_rows(
    encoder: BaseClassifier, half_life: float, later_row_counts: np.ndarray, block: Block
) -> Rows:
    """`later_row_counts` has the number of rows that follow each block."""
    rows = build_rows(encoder, block)
    ages = later_row_counts[block.index] + np.arange(rows.y.size)[::-1]
    recency = compute_recency_weights(ages, half_life)
    return rows._replace(weight=rows.weight * recency if rows.weight.size else recency)


@contextlib.contextmanager
def _open_shards(
    model: BaseClassifier, data: BlockData, reset: bool, half_life: float | None
) -> Iterator[DaskShards]:
    if data.y is None:
        targets.validate_labels(data.y)  # raises
    # A traceback keeps the data set alive, so an error or Ctrl-C must release its blocks.
    with contextlib.closing(DistributedDataset(*data, may_stream=True)) as dataset:
        labels = read_labels(model, dataset, data.X, data.offset, reset)
        build = functools.partial(build_rows, labels.encoder)
        if half_life is not None:
            later_row_counts = labels.size.n_rows - labels.block_lengths.cumsum()
            arguments = labels.encoder, half_life, later_row_counts
            build = functools.partial(_build_recent_rows, *arguments)
        yield DaskShards(dataset, build, labels.size)


@contextlib.contextmanager
def open_distributed_loop(
    model: StochasticClassifier,
    data: tuple,
    validation_data: Any,
    options: Options,
    stopping: StoppingRule,
    resume: bool,
) -> Iterator[DistributedLoop]:
    """Unless `resume`, this sets the features and classes of `model`."""
    with contextlib.ExitStack() as stack:
        training = _open_shards(model, BlockData(*data), not resume, options.half_life)
        shards = stack.enter_context(training)
        state = model._prepare_state(options, resume, copy_table=True)
        validation: Any = None
        is_sequence = isinstance(validation_data, tuple | list) and 2 <= len(validation_data) <= 4
        if is_sequence and is_dask(validation_data[0]):
            held_out = BlockData(*(*validation_data, None, None)[:4])
            with _attribute_errors_to_validation_data():
                held_out_shards = stack.enter_context(_open_shards(model, held_out, False, None))
                validation = ShardedValidation(held_out_shards, state.model)
        elif validation_data is not None:
            validation = model._read_validation(validation_data)
        yield DistributedLoop(state, shards, stopping, validation)
