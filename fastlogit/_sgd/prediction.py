"""Logits from a training state."""

import functools
from typing import Any

import numpy as np

from fastlogit import _threads
from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._functions import logistic
from fastlogit._matrices import inputs, matrix_products
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows
from fastlogit._matrices.logits import compute_linear_logits
from fastlogit._sgd.batch import to_row_matrix
from fastlogit._sgd.defaults import MAX_LOGITS
from fastlogit._sgd.row_loops import SCRATCH_PADDING, compute_fm_logits
from fastlogit._sgd.training_state import Coefficients, TrainingState

LOOKUP_COST = 16  # of one entry's feature, in elements of a dense array


def to_dense(coefficients: Coefficients, n_features: int) -> np.ndarray:
    """A row for the intercept, then one for each feature."""
    features = coefficients.features
    if features.size == n_features and (features[1:] > features[:-1]).all():
        return coefficients.values
    dense = np.zeros((n_features + 1, coefficients.values.shape[1]))
    dense[0] = coefficients.values[0]
    dense[coefficients.features + 1] = coefficients.values[1:]
    return dense


def prefers_dense(X: Any, width: int) -> bool:
    """Whether building dense coefficients costs little beside predicting on X."""
    return isinstance(X, np.ndarray) or X.shape[1] * width <= LOOKUP_COST * X.nnz + 4096


def read_features(state: TrainingState, features: np.ndarray) -> np.ndarray:
    """A row for the intercept, then one for each of `features`."""
    table = state.get_table()
    slots = table.find(features)
    present = np.flatnonzero(slots)
    values = np.zeros((features.size + 1, state.width))
    values[np.append(0, present + 1)] = state.read(table, np.append(0, slots[present]))
    return values


def compute_logits(model: str, X: Any, values: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """`values` has a row for the intercept, then one for each column of X."""
    if model != "fm":
        return compute_linear_logits(X, values[1:].T, values[0], offset)
    settings = get_active_config()
    width = values.shape[1]
    if isinstance(X, np.ndarray):
        canonical = np.ascontiguousarray(inputs.as_kernel_array(X))
    else:
        canonical = inputs.as_canonical_csr(X)
    work = (canonical.size + _threads.ROW_WORK * X.shape[0]) * width
    # Rows differ in length, so threads get several ranges each; one thread gets one.
    bounds = _threads.partition_evenly(X.shape[0], 4 * settings.choose_partition_count(work) - 3)
    logits = np.empty(X.shape[0])
    scratch = np.empty(bounds.size * (width + SCRATCH_PADDING))
    arguments = to_row_matrix(canonical), bounds, width, values, scratch, logits
    settings.run_kernel(work, compute_fm_logits, bounds.size - 1, 1, *arguments)
    if not np.isfinite(logits).all() and np.isfinite(values).all():  # finite X can overflow too
        inputs.raise_non_finite_error(X)
    return logits + offset if offset.size else logits


class Predictor:
    """For a state that no other thread uses, and that does not change meanwhile."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state

    @functools.cached_property
    def coefficients(self) -> Coefficients:
        return self._state.get_coefficients()

    @functools.cached_property
    def _dense(self) -> np.ndarray:
        return to_dense(self.coefficients, self._state.n_features)

    def compute_logits(self, X: Any, offset: np.ndarray) -> np.ndarray:
        state = self._state
        if prefers_dense(X, state.width):
            return compute_logits(state.model, X, self._dense, offset)
        X, features = compact_features(X)
        return compute_logits(state.model, X, read_features(state, features), offset)

    def compute_summed_loss(self, rows: Rows) -> float:
        n_logits = self._state.n_logits
        if n_logits == 1:
            logits = self.compute_logits(rows.X, rows.offset)
            return logistic.evaluate_logistic(rows.y, logits, rows.weight, compute_sum=True).loss
        step = max(1, MAX_LOGITS // n_logits)
        loss = 0.0
        for start in range(0, rows.y.size, step):
            part = rows.select(slice(start, start + step)) if rows.y.size > step else rows
            logits = self.compute_logits(part.X, ABSENT)
            labels = part.y.astype(np.int64)
            loss += matrix_products.apply_softmax_in_place(
                get_active_config(), labels, logits, part.weight
            )
        return loss
