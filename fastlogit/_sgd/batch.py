"""A batch of rows as the kernels read it, which is in place unless X is very wide."""

from typing import Any, NamedTuple

import numpy as np

from fastlogit import _threads
from fastlogit._backends.contract import INVALID_STRUCTURE
from fastlogit._config import get_active_config
from fastlogit._matrices import inputs
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd import survey_kernels
from fastlogit._sgd.survey_kernels import CHUNK_BITS, CHUNK_SIZE, HAS_LARGE_VALUE

SURVEYED_ENTRIES = 1 << 19
MIN_SURVEYED_ROWS = 2048
MAX_SAMPLED_SQUARE_RATIO = 4096.0  # over the mean square; a larger value needs a full survey
MIN_SAMPLED_COUNT = 8  # a mean square from fewer values is shrunk toward that of all features
MAX_FLAGGED_FRACTION = 0.25
MAX_CONVERTED_ENTRIES = 1 << 20  # converting them costs less than compiling for other dtypes


class RowMatrix(NamedTuple):
    """`indices` and `indptr` are empty if the matrix is dense, and `values` if all are 1.

    With `value_flags`, only flagged chunks of `values` need to be read.
    """

    n_columns: int
    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    value_flags: np.ndarray


class Survey(NamedTuple):
    """Of the non-zeros in the rows that have weight. It may be estimated from a sample."""

    columns: np.ndarray
    counts: np.ndarray
    square_sums: np.ndarray  # without the largest
    max_squares: np.ndarray


def to_row_matrix(X: Any) -> RowMatrix:
    """For a C-contiguous float array, or a readable CSR matrix."""
    no_flags = np.empty(0, np.uint8)
    if isinstance(X, np.ndarray):
        values = X.ravel()
        indices = indptr = np.empty(0, np.int32)
    else:
        values = X.data
        indices = X.indices
        indptr = X.indptr
    if values.size <= MAX_CONVERTED_ENTRIES:
        values = values.astype(np.float64, copy=False)
        indices = indices.astype(np.int32, copy=False)
        indptr = indptr.astype(np.int32, copy=False)
    return RowMatrix(X.shape[1], values, indices, indptr, no_flags)


class Batch:
    """Its columns are the model's features, unless `features` lists them."""

    features: np.ndarray | None = None
    unsurveyed_mean_square: float | None = None  # for the columns that a sample missed

    def __init__(self, rows: Rows, width: int, has_factors: bool, required: np.ndarray) -> None:
        """`required` features have columns, and are in the survey, even if the rows lack them."""
        self._config = get_active_config()
        self.row_count = int(np.count_nonzero(rows.weight)) if rows.weight.size else rows.y.size
        X = rows.X
        if isinstance(X, np.ndarray):
            X = np.ascontiguousarray(inputs.as_kernel_array(X))
        else:
            X = inputs.as_canonical_csr(X) if has_factors else inputs.as_kernel_csr(X)
            inputs.check_indptr(X)
            if X.shape[1] * width > X.nnz // 2 + 4096:
                X, self.features = compact_features(X, required)
                required = self.find_columns(required)
        self.rows = rows._replace(X=X)
        self.matrix = to_row_matrix(X)
        with np.errstate(over="ignore"):
            if isinstance(X, np.ndarray):
                self.survey = _select_columns(self._survey_dense(), required)
            else:
                self.survey = self._survey_sparse(rows.X, required, may_sample=not has_factors)
            if not np.isfinite(self.survey.square_sums + self.survey.max_squares).all():
                inputs.raise_non_finite_error(rows.X)

    def get_features(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.features is None else self.features[columns]

    def find_columns(self, features: np.ndarray) -> np.ndarray:
        if self.features is None:
            return features.astype(np.intp)
        return self.features.searchsorted(features)

    def _survey_dense(self) -> np.ndarray:
        X = self.rows.X
        parts = max(1, min(self._config.choose_partition_count(X.size), len(X) // 16))
        sums = np.zeros((parts, 3, X.shape[1]))
        arguments = X.shape[1], X, _threads.partition_evenly(len(X), parts), self.rows.weight, sums
        self._config.run_kernel(X.size, survey_kernels.survey_dense, parts, 1, *arguments)
        return _merge_surveys(sums)

    def _scan_entries(self, original: Any) -> bool:
        """Validates the entries. Returns whether no value is far larger than the rest."""
        X = self.rows.X
        flags = np.empty(-(-X.nnz >> CHUNK_BITS), np.uint8)
        sample = X.data[: X.nnz : 1 + X.nnz // 1024].astype(np.float64)
        mean_square = float(np.median(sample * sample)) if X.nnz > SURVEYED_ENTRIES else 0.0
        limit = MAX_SAMPLED_SQUARE_RATIO * mean_square
        arguments = X.shape[1], X.data, X.indices, limit, flags
        flagged_count, square_sum, status = self._config.run_kernel(
            X.nnz // 2, survey_kernels.scan_entries, X.nnz, 64 * CHUNK_SIZE, *arguments
        )
        if status & INVALID_STRUCTURE:
            inputs.raise_structure_error(X)
        if not np.isfinite(square_sum):
            inputs.raise_non_finite_error(original)
        if not flagged_count:
            self.matrix = self.matrix._replace(values=np.empty(0))
        elif flagged_count < MAX_FLAGGED_FRACTION * flags.size:
            self.matrix = self.matrix._replace(value_flags=flags)
        unflagged_entries = (flags.size - flagged_count) * CHUNK_SIZE
        self._mean_square = (square_sum + unflagged_entries) / max(1, flags.size * CHUNK_SIZE)
        return not status & HAS_LARGE_VALUE

    def _survey_sparse(self, original: Any, required: np.ndarray, may_sample: bool) -> Survey:
        X = self.rows.X
        step = min(X.nnz // SURVEYED_ENTRIES, self.row_count // MIN_SURVEYED_ROWS)
        if not (self._scan_entries(original) and may_sample and step > 1):
            return _select_columns(self._survey_rows(X, self.rows.weight), required)
        # One row in `step`, at a hashed offset so that periodic data is not aliased.
        starts = np.arange(0, X.shape[0] - step + 1, step)
        sample = self.rows.select(starts + (starts * 2654435761 >> 12) % step)
        sample_X, columns = compact_features(sample.X, required.astype(np.int32))
        sums = self._survey_rows(sample_X, sample.weight)
        if not self.matrix.values.size:  # a rare binary feature needs no statistics
            sums[0, sums[0] < MIN_SAMPLED_COUNT] = 0
        survey = _select_columns(sums, columns.searchsorted(required))
        self.unsurveyed_mean_square = self._mean_square
        is_shrunk = survey.counts < MIN_SAMPLED_COUNT
        squares = survey.square_sums + survey.max_squares + is_shrunk * self._mean_square
        mean_squares = squares / (survey.counts + is_shrunk)
        sampled_rows = np.count_nonzero(sample.weight) if sample.weight.size else starts.size
        counts = survey.counts * (self.row_count / max(1, int(sampled_rows)))
        max_squares = np.minimum(counts, 1) * mean_squares
        square_sums = counts * mean_squares - max_squares
        return Survey(columns[survey.columns].astype(np.intp), counts, square_sums, max_squares)

    def _survey_rows(self, X: Any, weight: np.ndarray) -> np.ndarray:
        work = 2 * X.nnz
        parts = max(1, min(self._config.choose_partition_count(work), work // (8 * X.shape[1])))
        sums = np.zeros((parts, X.shape[1], 3))
        bounds = _threads.partition_by_nnz(X.indptr, parts)
        arguments = inputs.get_csr_arrays(X), bounds, weight, sums
        self._config.run_kernel(work, survey_kernels.survey_sparse, parts, 1, *arguments)
        return _merge_surveys(sums.transpose(0, 2, 1))


def _select_columns(sums: np.ndarray, required: np.ndarray) -> Survey:
    is_selected = sums[0] != 0
    is_selected[required] = True
    columns = np.flatnonzero(is_selected)
    return Survey(columns, *(row[columns] for row in sums))


def _merge_surveys(parts: np.ndarray) -> np.ndarray:
    total = parts[0]
    for part in parts[1:]:
        total[0] += part[0]
        total[1] += part[1] + np.minimum(total[2], part[2])
        np.maximum(total[2], part[2], out=total[2])
    return total
