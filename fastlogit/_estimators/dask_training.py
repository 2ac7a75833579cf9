"""Builds an estimator's data term from Dask collections.

A block may lack some classes. Each block therefore reports its distinct labels with their total
weights, and the estimator validates those as a small weighted training set.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastlogit._dask.block import Block
from fastlogit._dask.data_term import DaskDataTerm
from fastlogit._dask.dataset import DistributedDataset
from fastlogit._dask.frames import make_zero_rows
from fastlogit._estimators.base import BaseClassifier
from fastlogit._functions import targets
from fastlogit._matrices.dataset import Rows, compute_class_totals, get_logit_count
from fastlogit._objectives.data_term import LocalDataTerm, ProblemSize
from fastlogit._validation import checks

SMALL_BLOCK_ROWS = 1 << 14  # a smaller block can have mostly distinct labels by chance


class _DataSummary(NamedTuple):
    n_rows: int
    nnz: int
    sparse_block_count: int
    block_lengths: list[tuple[int, int]]  # the index and the row count of each block
    labels: list[np.ndarray]  # the distinct labels of each block that has rows
    label_weights: list[np.ndarray]  # the total weight of each


def _duplicate_rows(values: np.ndarray) -> np.ndarray:
    """Avoids scikit-learn's warning that mostly distinct labels may be a regression target."""
    return np.tile(values, 2)


def _summarize_block(block: Block) -> _DataSummary:
    X = block.data.X
    n_rows = X.shape[0]
    y = targets.validate_labels(block.data.y)
    checks.check_shape(y, (n_rows,), "y", "the rows of X")
    weight = targets.validate_sample_weight(block.data.sample_weight, n_rows)
    sparse_block_count = 1 if checks.is_sparse(X) else 0
    lengths = [(block.index, n_rows)]
    if not n_rows:
        return _DataSummary(n_rows, X.size, sparse_block_count, lengths, [], [])
    labels = targets.find_classes(_duplicate_rows(y) if n_rows < SMALL_BLOCK_ROWS else y)
    if len(labels) == 1:
        totals = np.array([weight.sum() if weight.size else n_rows], np.float64)
    else:
        totals = compute_class_totals(targets.encode_labels(y, labels), weight, len(labels))
    if targets.has_soft_labels(y):
        # A soft label of weight 0, which is an error if another block has labels outside [0, 1].
        labels = np.append(labels, 0.5)
        totals = np.append(totals, 0)
    return _DataSummary(n_rows, X.size, sparse_block_count, lengths, [labels], [totals])


def build_rows(encoder: BaseClassifier, block: Block) -> Rows:
    X, y, sample_weight, offset = block.data
    rows = encoder._create_dataset(X, targets.validate_labels(y), sample_weight, offset)
    return encoder._apply_class_weights(rows)


def _build_local_term(encoder: BaseClassifier, block: Block) -> LocalDataTerm:
    return LocalDataTerm(build_rows(encoder, block), len(encoder.classes_))


class LabelSummary(NamedTuple):
    encoder: BaseClassifier  # for `build_rows`
    size: ProblemSize
    class_totals: np.ndarray
    block_lengths: np.ndarray


def read_labels(
    model: BaseClassifier, dataset: DistributedDataset, X: Any, offset: Any, reset: bool
) -> LabelSummary:
    """With `reset`, set the features and classes of `model`. Otherwise they must match."""
    summary = dataset.map_reduce(_summarize_block)
    if not summary.n_rows:
        raise ValueError("X has no rows, so there is nothing to fit")
    labels = _duplicate_rows(np.concatenate(summary.labels))
    label_weights = _duplicate_rows(np.concatenate(summary.label_weights)) / 2
    summary_rows = model._validate_training_data(
        make_zero_rows(X, len(labels)),
        labels,
        label_weights,
        None if offset is None else 0.0,
        reset,
    )
    classes = model.classes_
    n_classes = len(classes)

    encoder = BaseClassifier()  # the workers need only these two attributes
    encoder.classes_ = classes
    encoder.class_weight = model.class_weight
    if isinstance(model.class_weight, str):  # balanced over all rows, not within each block
        encoded_labels = targets.encode_labels(labels, classes)
        totals = compute_class_totals(encoded_labels, label_weights, n_classes)
        class_weights = targets.compute_balanced_weights(totals)
        encoder.class_weight = dict(zip(classes.tolist(), class_weights.tolist(), strict=True))
    size = ProblemSize(
        n_rows=summary.n_rows,
        n_columns=dataset.n_columns,
        n_logits=get_logit_count(n_classes),
        nnz=summary.nnz,
        is_dense=summary.sparse_block_count == 0,
    )
    class_totals = compute_class_totals(summary_rows.y, summary_rows.weight, n_classes)
    block_lengths = np.array([length for _, length in sorted(summary.block_lengths)])
    return LabelSummary(encoder, size, class_totals, block_lengths)


def build_dask_data_term(
    model: BaseClassifier, X: Any, y: Any, sample_weight: Any, offset: Any
) -> tuple[DaskDataTerm, np.ndarray]:
    """Set the features and classes of `model`, and return the data term and the class totals."""
    if y is None:
        targets.validate_labels(y)  # raises
    dataset = DistributedDataset(X, y, sample_weight, offset)
    labels = read_labels(model, dataset, X, offset, reset=True)
    build_local_term = functools.partial(_build_local_term, labels.encoder)
    return DaskDataTerm(dataset, build_local_term, labels.size), labels.class_totals
