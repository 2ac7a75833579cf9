"""Matrices that the kernels read in the caller's storage format."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastlogit import _threads
from fastlogit._backends.contract import (
    ABSENT,
    INVALID_STRUCTURE,
    CsrStorage,
    DenseStorage,
    LinearPass,
)
from fastlogit._config import RuntimeConfig
from fastlogit._matrices import inputs
from fastlogit._matrices.base import (
    EMPTY_COEF,
    GradientRequest,
    Matrix,
    PassResult,
    choose_reproducible_partition_count,
    finish_pass,
)
from fastlogit._validation.checks import (
    FLOAT64,
    FLOAT_DTYPES,
    as_contiguous,
    get_result_dtype,
    is_error_status,
    is_sparse,
)

MAX_PARTITIONS = 256
MIN_INTERLEAVED_COLUMNS = 1 << 17  # with fewer, most coefficients stay in the L2 cache
CONVERSION_CHUNK_SIZE = 1 << 19  # entries: 4 MB of float64, which fits in the last-level cache
_PER_ROW_FIELDS = ("offset", "y", "row_weight", "logits", "residuals")  # of a LinearPass


@functools.lru_cache(64)
def get_single_partition(n_rows: int) -> np.ndarray:
    return np.array((0, n_rows))


class NativeMatrix(Matrix):
    """A dense or CSR matrix of floats."""

    def __init__(self, storage: DenseStorage | CsrStorage) -> None:
        self.storage = storage
        self.shape = (storage.n_rows, storage.n_columns)
        if isinstance(storage, CsrStorage):
            entry_work = storage.indices.size
        else:
            entry_work = storage.n_rows * storage.n_columns // 2
        self.work = entry_work + _threads.ROW_WORK * storage.n_rows

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.storage if isinstance(field, np.ndarray))

    @property
    def is_binary(self) -> bool:
        """Whether the storage omits the values because all are 1."""
        return not self.storage.values.size

    def as_array(self) -> np.ndarray:
        """Return a 2-D view of dense storage."""
        assert isinstance(self.storage, DenseStorage)
        return self.storage.as_array()

    def partition_rows(self, config: RuntimeConfig, has_gradient: bool) -> np.ndarray:
        """Return the partition bounds.

        Each partition has a private gradient, which must cost little relative to its rows.
        """
        n_rows, n_columns = self.shape
        if self.work < 2 * _threads.WORK_PER_THREAD:
            return get_single_partition(n_rows)
        count = min(MAX_PARTITIONS, self.work // _threads.WORK_PER_THREAD)
        if isinstance(self.storage, DenseStorage):
            min_rows = 1024 if self.storage.column_major else 32
            max_count = max(min(n_rows, 4), n_rows // min_rows)
            return _threads.partition_evenly(n_rows, min(count, max_count))
        if has_gradient and count * n_columns > self.work // 32:
            max_count = min(count, self.work // (16 * n_columns))
            if max_count >= 4:
                count = choose_reproducible_partition_count(config, max_count & ~1)
            else:
                thread_count = config.choose_partition_count(self.work)
                count = max(1, min(thread_count, self.work // n_columns))
        return _threads.partition_by_nnz(self.storage.indptr, count)

    def _should_interleave(self, partition_count: int) -> bool:
        """Whether the saved cache misses repay a copy of the coefficients for each partition."""
        n_columns = self.shape[1]
        return (
            n_columns >= MIN_INTERLEAVED_COLUMNS
            and isinstance(self.storage, CsrStorage)
            and self.storage.indices.size >= 0.75 * partition_count * n_columns
        )

    def run_fused_pass(
        self,
        config: RuntimeConfig,
        linear_pass: LinearPass,
        gradient: GradientRequest | None = None,
    ) -> PassResult:
        bounds = self.partition_rows(config, gradient is not None)
        partition_count = bounds.size - 1
        partials: np.ndarray
        if gradient and linear_pass.coef.size and self._should_interleave(partition_count):
            partials = np.empty((partition_count, self.shape[1], 2))
        else:
            partials = np.empty(partition_count * self.shape[1]) if gradient else ABSENT
            if linear_pass.coef.dtype != FLOAT64:
                linear_pass = LinearPass(linear_pass.coef.astype(np.float64), *linear_pass[1:])
        kernel = config.kernels.evaluate_linear_loss
        sums = config.run_kernel(self.work, kernel, self.storage, bounds, linear_pass, partials)
        return finish_pass(config, sums.loss, sums.residual_sum, sums.status, partials, gradient)


class TransposedMatrix(Matrix):
    """A CSC matrix, read as the CSR matrix of its transpose. `squared` is not supported."""

    def __init__(self, transpose: Matrix) -> None:
        self._transpose = transpose
        self.shape = (transpose.shape[1], transpose.shape[0])

    def run_fused_pass(
        self,
        config: RuntimeConfig,
        linear_pass: LinearPass,
        gradient: GradientRequest | None = None,
    ) -> PassResult:
        n_rows, n_columns = self.shape
        residuals = np.empty(n_rows)
        row_pass = linear_pass._replace(residuals=residuals)
        if linear_pass.coef.size:
            products = np.zeros(n_rows)
            coef = as_contiguous(linear_pass.coef, FLOAT64)
            status = self._transpose.rmatvec(coef, products).status
            if status & INVALID_STRUCTURE:
                return PassResult(0.0, 0.0, status)
            if linear_pass.offset.size:
                products += linear_pass.offset
            row_pass = row_pass._replace(coef=EMPTY_COEF, offset=products)
        zero_columns = NativeMatrix(DenseStorage(n_rows, 0, ABSENT, False))
        sums = zero_columns.run_fused_pass(config, row_pass)
        if gradient is None:
            return sums
        column_sums = np.zeros(n_columns)
        status = sums.status
        if n_rows:  # a kernel would read an empty vector as absent
            status |= self._transpose.matvec(residuals, column_sums).status
        return finish_pass(config, sums.loss, sums.residual_sum, status, column_sums, gradient)


class ConvertingMatrix(Matrix):
    """A matrix of another dtype or of unsupported strides, converted in chunks of rows."""

    def __init__(self, X: Any) -> None:
        self._X = X
        self.shape = X.shape

    def _iterate_chunks(self) -> Iterator[tuple[slice, DenseStorage | CsrStorage]]:
        X = self._X
        n_rows, n_columns = self.shape
        dtype = get_result_dtype(X.dtype)
        # A chunk has a private gradient, so it must hold several entries for each column.
        chunk_count = max(1, min(n_rows, X.size // max(CONVERSION_CHUNK_SIZE, 8 * n_columns)))
        if is_sparse(X):
            bounds = _threads.partition_by_nnz(X.indptr, chunk_count)
        else:
            bounds = _threads.partition_evenly(n_rows, chunk_count)
        for start, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
            rows = slice(start, stop)
            if is_sparse(X):
                entries = slice(X.indptr[start], X.indptr[stop])
                indptr = X.indptr[start : stop + 1] - X.indptr[start]
                values = X.data[entries].astype(dtype)
                yield rows, make_csr_view(n_columns, values, X.indices[entries], indptr)
            else:
                yield rows, make_dense_view(X[rows].astype(dtype, order="K"))

    def run_fused_pass(
        self,
        config: RuntimeConfig,
        linear_pass: LinearPass,
        gradient: GradientRequest | None = None,
    ) -> PassResult:
        column_sums = np.zeros(self.shape[1])
        chunk_sums = np.empty(self.shape[1])
        chunk_gradient = gradient and GradientRequest(chunk_sums, chunk_sums)
        loss = 0.0
        residual_sum = 0.0
        status = 0
        linear_pass = linear_pass._replace(coef=as_contiguous(linear_pass.coef, FLOAT64))
        for rows, storage in self._iterate_chunks():
            fields = {name: getattr(linear_pass, name)[rows] for name in _PER_ROW_FIELDS}
            chunk_pass = linear_pass._replace(**fields)
            sums = NativeMatrix(storage).run_fused_pass(config, chunk_pass, chunk_gradient)
            loss += sums.loss
            residual_sum += sums.residual_sum
            status |= sums.status
            if gradient and not is_error_status(status):
                column_sums += chunk_sums
        return finish_pass(config, loss, residual_sum, status, column_sums, gradient)


def make_dense_view(X: np.ndarray) -> DenseStorage:
    """X is a float array in C or Fortran order."""
    column_major = not X.flags.c_contiguous
    return DenseStorage(X.shape[0], X.shape[1], X.ravel("F" if column_major else "C"), column_major)


def _make_padded_view(X: np.ndarray) -> DenseStorage | None:
    """X is a slice of a float array. Return None unless its rows or columns are contiguous."""
    for column_major, oriented in (False, X), (True, X.T):
        major_size, minor_size = oriented.shape
        major_stride, minor_stride = oriented.strides
        if (
            minor_stride == X.itemsize
            and minor_size > 1
            and major_stride > minor_size * minor_stride
            and major_stride % minor_stride == 0
        ):
            leading_dimension = major_stride // minor_stride
            size = (major_size - 1) * leading_dimension + minor_size
            values = np.lib.stride_tricks.as_strided(oriented, (size,), (minor_stride,))
            padding = leading_dimension - minor_size
            return DenseStorage(X.shape[0], X.shape[1], values, column_major, padding)
    return None


def _as_kernel_indices(indices: np.ndarray) -> np.ndarray:
    return as_contiguous(indices, np.dtype(np.int32 if indices.dtype == np.int32 else np.int64))


def make_csr_view(
    n_columns: int, values: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> CsrStorage:
    return CsrStorage(
        len(indptr) - 1, n_columns, values, _as_kernel_indices(indices), _as_kernel_indices(indptr)
    )


def wrap_matrix(X: Any) -> Matrix:
    """Wrap the result of `inputs.validate_features` without copying its values."""
    if isinstance(X, np.ndarray):
        flags = X.flags
        if X.dtype not in FLOAT_DTYPES or not flags.aligned:
            return ConvertingMatrix(X)
        storage = make_dense_view(X) if flags.forc else _make_padded_view(X)
        return NativeMatrix(storage) if storage else ConvertingMatrix(X)
    if X.format == "csc":
        return TransposedMatrix(wrap_matrix(X.T))
    if X.dtype in FLOAT_DTYPES and X.data.flags.c_contiguous and X.data.flags.aligned:
        return NativeMatrix(make_csr_view(X.shape[1], X.data, X.indices, X.indptr))
    return ConvertingMatrix(X)


def make_kernel_view(X: Any) -> DenseStorage | CsrStorage:
    """View the result of `inputs.validate_features`, converted if the kernels cannot read it."""
    if isinstance(X, np.ndarray):
        return make_dense_view(inputs.as_kernel_array(X))
    X = inputs.as_kernel_csr(X)
    return make_csr_view(X.shape[1], X.data, X.indices, X.indptr)
