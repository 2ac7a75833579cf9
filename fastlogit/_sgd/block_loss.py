"""The loss of a block's rows as a function of their logits, and of their frequent features."""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._functions import logistic
from fastlogit._jit.decorators import serial_kernel
from fastlogit._jit.intrinsics import Pointer, offset_pointer
from fastlogit._matrices import matrix_products, native
from fastlogit._sgd.batch import RowMatrix
from fastlogit._sgd.row_models import (
    PREFETCH_ROWS,
    ShuffledRows,
    get_entries,
    get_value,
    prefetch_row,
)
from fastlogit._sgd.whitening import Sample


class Evaluation(NamedTuple):
    """Arrays have a column for each logit."""

    loss: float
    logits: np.ndarray
    residuals: np.ndarray  # the weighted derivatives of the loss


class FrequentColumns(NamedTuple):
    columns: np.ndarray
    numbers: np.ndarray  # for each slot, 1 + its position in `columns`, or 0


class _Extraction(NamedTuple):
    pivots: np.ndarray
    data: np.ndarray
    columns: np.ndarray
    indptr: np.ndarray


@serial_kernel
def _extract_frequent(
    X: RowMatrix, rows: Pointer, row_count: int, numbers: Pointer, rank: int, out: _Extraction
) -> None:
    """The first `rank` frequent features go to a dense array, and the rest to a CSR matrix."""
    pivots, data, columns, indptr = out
    entry_count = 0
    for index in range(row_count):  # with no dependent stores, these cache misses overlap
        prefetch_row(X, rows[min(index + PREFETCH_ROWS, row_count - 1)])
        count, _, indices = get_entries(X, rows[index])
        for k in range(count):
            columns[entry_count + k] = numbers[indices[k] + 1] - 1
        entry_count += count
    size = entry_count = 0
    for index in range(row_count):
        count, values, _ = get_entries(X, rows[index])
        own = offset_pointer(pivots, index * (rank + 1))  # the last element collects non-pivots
        for k in range(count):
            position = columns[entry_count + k]
            if rank:
                own[position if 0 <= position < rank else rank] += get_value(values, k)
            data[size] = get_value(values, k)
            columns[size] = position - rank
            size += 1 if position >= rank else 0
        entry_count += count
        indptr[index + 1] = size


class BlockLoss:
    """Coefficients have a row for the intercept, then one for each frequent feature."""

    def __init__(
        self, rows: ShuffledRows, start: int, stop: int, frequent: FrequentColumns
    ) -> None:
        self._rows = rows
        self._selected = rows.order[start:stop]
        self._start = start
        self._frequent = frequent
        self.row_count = stop - start

    @functools.cached_property
    def y(self) -> np.ndarray:
        return self._rows.y.take(self._selected)

    @functools.cached_property
    def weight(self) -> np.ndarray:
        return self._rows.weight.take(self._selected) if self._rows.weight.size else ABSENT

    @functools.cached_property
    def _matrix(self) -> native.NativeMatrix:
        is_dense = not self._rows.X.indptr.size
        values = self.get_sample(slice(None), 0, has_dense_tail=is_dense).others
        return native.NativeMatrix(native.make_kernel_view(values))

    def evaluate(self, logits: np.ndarray) -> Evaluation:
        residuals = logits.copy()
        if logits.shape[1] > 1:
            labels = self.y.astype(np.int64)
            loss = matrix_products.apply_softmax_in_place(
                get_active_config(), labels, residuals, self.weight
            )
        else:
            inputs = self.y, logits.ravel(), self.weight
            loss = logistic.evaluate_logistic(
                *inputs, compute_sum=True, grad=residuals.ravel()
            ).loss
        return Evaluation(loss, logits, residuals)

    def compute_curvature(self, residuals: np.ndarray) -> np.ndarray:
        """The weighted second derivative with respect to each logit."""
        weight = self.weight[:, None] if self.weight.size else 1.0
        probabilities = residuals / weight
        if residuals.shape[1] > 1:
            probabilities[np.arange(self.row_count), self.y.astype(np.intp)] += 1
        else:
            probabilities[:, 0] += self.y
        return np.abs(weight * probabilities * (1 - probabilities))

    def matmul(self, coef: np.ndarray) -> np.ndarray:
        logits = np.zeros((self.row_count, coef.shape[1]))
        if len(coef) > 1 and coef.shape[1] > 1:
            matrix_products.matmul(get_active_config(), self._matrix, coef[1:], logits)
        elif len(coef) > 1:
            self._matrix.matvec(coef[1:].ravel(), logits.ravel())
        return logits + coef[0]

    def rmatmul(self, residuals: np.ndarray) -> np.ndarray:
        product = np.zeros((self._frequent.columns.size + 1, residuals.shape[1]))
        product[0] = np.einsum("ik->k", residuals)
        if len(product) > 1 and residuals.shape[1] > 1:
            matrix_products.rmatmul(get_active_config(), self._matrix, residuals, product[1:])
        elif len(product) > 1:
            self._matrix.rmatvec(residuals.ravel(), product[1:].ravel())
        return product

    def get_upcoming_sample(self, size: int, rank: int, has_dense_tail: bool) -> Sample:
        """Of up to `size` rows of the batch from this block's first on."""
        stop = min(self._start + size, self._rows.row_count)
        upcoming = BlockLoss(self._rows, self._start, stop, self._frequent)
        return upcoming.get_sample(slice(None), rank, has_dense_tail)

    def get_sample(self, selection: np.ndarray | slice, rank: int, has_dense_tail: bool) -> Sample:
        """Those rows' frequent features. Those after the first `rank` are sparse by default."""
        X = self._rows.X
        rows = self._selected[selection]
        columns = self._frequent.columns
        others: Any
        if not X.indptr.size:
            values = X.values.reshape(-1, X.n_columns).take(rows, axis=0)
            if not np.array_equal(columns, np.arange(X.n_columns)):
                values = values.take(columns, axis=1)
            pivots, others = np.hsplit(values.astype(np.float64, copy=False), [rank])
            is_sparse = others.size and not has_dense_tail
            return Sample(pivots, sp.csr_array(others) if is_sparse else others)
        capacity = int((X.indptr[rows + 1] - X.indptr[rows]).sum()) + 1
        pivots = np.zeros((rows.size, rank + 1))
        arrays = np.empty(capacity), np.empty(capacity, np.int32), np.zeros(rows.size + 1, np.int32)
        numbers = self._frequent.numbers
        _extract_frequent(X, rows, rows.size, numbers, rank, _Extraction(pivots, *arrays))
        if columns.size == rank:
            return Sample(pivots[:, :rank], np.empty((rows.size, 0)))
        others = sp.csr_array(arrays, shape=(rows.size, columns.size - rank))
        return Sample(pivots[:, :rank], others.toarray() if has_dense_tail else others)
