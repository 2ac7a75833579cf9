"""An estimator's predictions and accuracy on a Dask collection, block by block."""

import copy
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, TaskRef
from sklearn.metrics import accuracy_score

from fastlogit._dask.arrays import RowBlocks
from fastlogit._dask.frames import make_zero_rows
from fastlogit._dask.task_config import TaskConfig
from fastlogit._functions import targets
from fastlogit._validation import checks


def _call_with_config(
    function: Callable, config: TaskConfig, block_count: int, block_name: str, *args: Any
) -> np.ndarray:
    with config.activate(block_count):
        return function(*args)


def _map_blocks(
    function: Callable, model: Any, rows: RowBlocks, lengths: tuple[Any, ...], meta: np.ndarray
) -> da.Array:
    """Concatenate `function(X, *per_row_values, model)` over the blocks.

    The results have `lengths` rows, and the dtype and row shape of `meta`.
    """
    token = uuid.uuid4().hex
    name = f"fastlogit-predict-{token}"
    model_key = f"fastlogit-model-{token}"
    model = copy.deepcopy(model)  # the original may be refitted before the result is computed
    vars(model).pop("feature_names_in_", None)  # the caller has checked them
    call = partial(_call_with_config, function, TaskConfig.from_active_config(), len(lengths))
    tasks: dict[Any, Any] = {model_key: DataNode(model_key, model)}
    for index in range(len(lengths)):
        key = (name, index, *[0] * (meta.ndim - 1))
        tasks[key] = rows.make_task(key, index, call, TaskRef(model_key))
    graph = HighLevelGraph.from_collections(name, tasks, rows.arrays)
    return da.Array(graph, name, (lengths, *((size,) for size in meta.shape[1:])), meta=meta)


def _infer_meta(model: Any, method: str, X: Any, offset: Any) -> np.ndarray:
    """Return the method's result for no rows. This raises if the model does not match X."""
    return getattr(model, method)(make_zero_rows(X, 1), offset=None if offset is None else 0.0)[:0]


def _predict_block(method: str, meta: np.ndarray, X: Any, offset: Any, model: Any) -> np.ndarray:
    return getattr(model, method)(X, offset=offset) if X.shape[0] else meta


def predict_lazily(model: Any, method: str, X: Any, *, offset: Any = None) -> da.Array:
    rows = RowBlocks(X, offset=offset)
    meta = _infer_meta(model, method, X, offset)
    return _map_blocks(partial(_predict_block, method, meta), model, rows, rows.lengths, meta)


class _AccuracySums(NamedTuple):
    """Whether 0 and 1 are class labels or soft labels depends on all blocks, so both are scored."""

    total_weight: float = 0.0
    correct_as_classes: float = 0.0
    correct_as_soft_labels: float = 0.0
    soft_label_blocks: int = 0
    class_label_blocks: int = 0  # whose labels cannot be soft labels


def _score_block(X: Any, y: Any, sample_weight: Any, offset: Any, model: Any) -> np.ndarray:
    """Return one row of `_AccuracySums`."""
    if not X.shape[0]:
        return np.array([_AccuracySums()])
    predictions = model.predict(X, offset=offset)
    y = targets.validate_labels(y)
    checks.check_shape(y, predictions.shape, "y", "the rows of X")
    weight = targets.validate_sample_weight(1.0 if sample_weight is None else sample_weight, y.size)
    if len(model.classes_) == 2 and targets.is_in_unit_interval(y):
        soft_accuracies = targets.compute_soft_accuracy(predictions == model.classes_[1], y)
        sums = _AccuracySums(
            total_weight=weight.sum(),
            correct_as_classes=(weight * (predictions == y)).sum(),
            correct_as_soft_labels=(weight * soft_accuracies).sum(),
            soft_label_blocks=1 if targets.has_soft_labels(y) else 0,
        )
    else:
        accuracy = accuracy_score(y, predictions, sample_weight=weight) if weight.any() else 0
        sums = _AccuracySums(weight.sum(), accuracy * weight.sum(), class_label_blocks=1)
    return np.array([sums])


def compute_accuracy(
    model: Any, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None
) -> float:
    rows = RowBlocks(X, y=y, sample_weight=sample_weight, offset=offset)
    _infer_meta(model, "predict", X, offset)
    meta = np.zeros((0, len(_AccuracySums._fields)))
    block_sums = _map_blocks(_score_block, model, rows, (1,) * len(rows.lengths), meta).compute()
    sums = _AccuracySums(*block_sums.sum(axis=0))
    if sums.soft_label_blocks and sums.class_label_blocks:
        raise ValueError("y mixes soft labels with labels outside [0, 1]")
    if not sums.total_weight:
        raise ValueError("X has no rows or sample_weight is all zero, so the accuracy is undefined")
    correct = sums.correct_as_soft_labels if sums.soft_label_blocks else sums.correct_as_classes
    return float(correct / sums.total_weight)
