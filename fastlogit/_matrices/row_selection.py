"""Products with selected rows of a matrix, at a cost proportional to their entries."""

import copy
import functools
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlogit import _threads
from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._matrices import inputs, native, row_kernels
from fastlogit._matrices.base import Matrix, choose_reproducible_partition_count
from fastlogit._matrices.row_kernels import SelectedRows
from fastlogit._matrices.sparse_accumulation import SparseVector, compute_sparse_rmatvec
from fastlogit._validation import checks

ENTRY_WORK = 3  # an entry of a random row costs about as much as this many sequential entries
ENTRIES_PER_CHUNK = 1 << 13  # a chunk and its sorted terms fit in the L2 cache
MAX_CHUNKS = 256
SMALL_COLUMN_COUNT = 1024  # up to this, a dense accumulator is faster for any batch
MAX_SERIAL_COLUMNS_PER_ENTRY = 4
SCATTER_WORK = 8  # a store to a random element, in sequential entries
VECTOR_GRAIN_SIZE = 4096

_INT64 = np.dtype(np.int64)
_INDEX_DTYPES = frozenset(map(np.dtype, (np.int32, np.int64)))
_VALUE_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))


def validate_rows(rows: Any, n_rows: int) -> np.ndarray | slice:
    """Return a slice, which is of all rows for None, or an int64 vector of indices in range."""
    if rows is None:
        return slice(None)
    if isinstance(rows, slice):
        try:
            rows.indices(n_rows)
        except (TypeError, ValueError) as error:
            raise type(error)(f"rows is not a valid slice, got {rows!r}: {error}") from None
        return rows
    indices = rows if type(rows) is np.ndarray else checks.as_array(rows, "rows")
    if indices.ndim != 1:
        raise ValueError(f"rows must be a slice or a vector of indices, got shape {indices.shape}")
    if not indices.size:
        return np.empty(0, np.int64)
    if indices.dtype.kind not in "iu":
        hint = "; convert a mask with np.flatnonzero" if indices.dtype.kind == "b" else ""
        raise TypeError(f"rows must hold integers, got {indices.dtype} values{hint}")
    converted = checks.as_contiguous(indices, _INT64)
    if np.maximum.reduce(converted.view(np.uint64)) >= n_rows:  # a negative index wraps
        inputs.check_index_range(indices, n_rows, "rows")
    return converted


def _is_kernel_readable(array: np.ndarray, dtypes: frozenset[Any]) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype in dtypes


def _locate_rows(X: Any, rows: np.ndarray) -> SelectedRows:
    starts = np.empty(rows.size, np.int64)
    indptr = np.empty(rows.size + 1, np.int64)
    X_indptr = X.indptr
    if not _is_kernel_readable(X_indptr, _INDEX_DTYPES):
        X_indptr = X_indptr[rows[:, None] + (0, 1)].astype(np.int64).ravel()  # (start, stop) pairs
        rows = np.arange(0, X_indptr.size, 2)
    nnz = row_kernels.locate_rows(X_indptr, X.indices.size, rows.size, rows, starts, indptr)
    if nnz < 0:
        inputs.raise_structure_error(X)
    if _is_kernel_readable(X.data, _VALUE_DTYPES) and _is_kernel_readable(X.indices, _INDEX_DTYPES):
        # The kernels need a numeric type, which Numba's boolean is not.
        values = X.data.view(np.uint8) if X.data.dtype == np.bool_ else X.data
        return SelectedRows(rows.size, X.shape[1], values, X.indices, starts, indptr)
    positions = np.arange(nnz) + np.repeat(starts - indptr[:-1], np.diff(indptr))
    values = X.data[positions].astype(np.float64)
    indices = X.indices[positions].astype(np.int64)
    return SelectedRows(rows.size, X.shape[1], values, indices, indptr[:-1], indptr)


class CsrRowSubset:
    """Rows of a CSR matrix, in any order and with any repeats. Only those rows are validated."""

    def __init__(self, X: Any, rows: np.ndarray) -> None:
        self._X = X
        self._rows = _locate_rows(X, rows)
        self.shape = (rows.size, self._rows.n_columns)
        self._nnz = int(self._rows.indptr[-1])
        self._work = ENTRY_WORK * self._nnz + _threads.ROW_WORK * rows.size
        chunk_count = max(1, min(self._nnz // ENTRIES_PER_CHUNK, MAX_CHUNKS))
        self._bounds = _threads.partition_by_nnz(self._rows.indptr, chunk_count)

    @property
    def _is_narrow(self) -> bool:
        """Whether a dense accumulator is faster than the hash tables even for a sparse result."""
        return self.shape[1] <= max(self._nnz // 2, SMALL_COLUMN_COUNT)

    def prefers_dense_accumulator(self) -> bool:
        """For a dense result. The hash tables are more work, but use all threads."""
        thread_count = get_active_config().choose_partition_count(self._work)
        max_columns = MAX_SERIAL_COLUMNS_PER_ENTRY * self._nnz // thread_count
        return self._is_narrow or self.shape[1] <= max_columns

    def matvec(
        self, coef: np.ndarray, intercept: float = 0.0, offset: np.ndarray = ABSENT
    ) -> np.ndarray:
        """Return the float64 X·coef + intercept + offset."""
        out = np.empty(self.shape[0])
        arguments = self._rows, self._bounds, coef, intercept, offset, out
        result = get_active_config().run_kernel(
            self._work, row_kernels.multiply_rows, self._bounds.size - 1, 1, *arguments
        )
        if result.status:
            inputs.raise_structure_error(self._X)
        return out

    def compute_sparse_rmatvec(self, vector: np.ndarray) -> SparseVector:
        """Return Xᵀ·vector for a float64 `vector`, with distinct indices in no specified order."""
        if self._is_narrow:
            sums = np.empty(self.shape[1])
            self.write_rmatvec(vector, sums, is_zeroed=False)
            return find_nonzeros(sums)
        product = compute_sparse_rmatvec(self._rows, self._bounds, self._work, vector)
        if product is None:
            inputs.raise_structure_error(self._X)
        return product

    def write_rmatvec(
        self,
        vector: np.ndarray,
        out: np.ndarray,
        is_zeroed: bool,
        l2: float = 0.0,
        coef: np.ndarray | None = None,
    ) -> float:
        """out = Xᵀ·vector + l2 · coef. Return ‖coef‖², or 0 if l2 is 0.

        `coef` may be `out`. `is_zeroed` states that `out` is all zero, which saves clearing it.
        """
        config = get_active_config()
        coef = out if coef is None else coef
        if self.prefers_dense_accumulator():
            partials = self._accumulate_partials(vector)
            if not out.size:
                return 0.0
            kernel = config.kernels.reduce_gradients
            return config.run_kernel(partials.size, kernel, partials, 1.0, l2, coef, out)
        indices, values = self.compute_sparse_rmatvec(vector)
        if l2:
            values += l2 * coef[indices].astype(np.float64, copy=False)
        squared_norm = 0.0
        if l2 or not is_zeroed:
            squared_norm = config.run_kernel(
                out.size, row_kernels.write_l2_gradient, out.size, VECTOR_GRAIN_SIZE, l2, coef, out
            ).total
        arguments = indices.size, VECTOR_GRAIN_SIZE, indices, values, out
        config.run_kernel(SCATTER_WORK * indices.size, row_kernels.scatter_values, *arguments)
        return squared_norm

    def _accumulate_partials(self, vector: np.ndarray) -> np.ndarray:
        """Return the dense Xᵀ·vector of each partition."""
        config = get_active_config()
        n_columns = self.shape[1]
        max_count = min(self._bounds.size - 1, self._nnz // max(n_columns, 1))
        count = choose_reproducible_partition_count(config, max_count & ~1) if max_count > 1 else 1
        bounds = self._bounds
        if count < bounds.size - 1:
            bounds = _threads.partition_by_nnz(self._rows.indptr, count)
        partials = np.empty(count * n_columns)
        arguments = self._rows, bounds, vector, partials
        if config.run_kernel(self._work, row_kernels.accumulate_rows, count, 1, *arguments).status:
            inputs.raise_structure_error(self._X)
        return partials


def _gather_dense_rows(X: np.ndarray, rows: np.ndarray) -> np.ndarray:
    work = rows.size * X.shape[1]
    if work < _threads.WORK_PER_THREAD or not _is_kernel_readable(X, checks.FLOAT_DTYPES):
        return X[rows]
    out = np.empty((rows.size, X.shape[1]), X.dtype)
    grain_size = max(1, _threads.WORK_PER_THREAD // X.shape[1])
    arguments = X, X.shape[1], rows, out
    get_active_config().run_kernel(
        work, row_kernels.gather_dense_rows, rows.size, grain_size, *arguments
    )
    return out


def select_rows(X: Any, rows: np.ndarray | slice) -> Matrix | CsrRowSubset:
    """X is a result of `inputs.validate_features`, and `rows` one of `validate_rows`."""
    if isinstance(X, np.ndarray):
        return native.wrap_matrix(
            X[rows] if isinstance(rows, slice) else _gather_dense_rows(X, rows)
        )
    if isinstance(rows, slice):
        selected = range(X.shape[0])[rows]
        if selected == range(X.shape[0]) and not inputs.is_hypersparse(X):
            return native.wrap_matrix(inputs.validate_features(X))
        rows = np.arange(selected.start, selected.stop, selected.step, dtype=np.int64)
    return CsrRowSubset(X if X.format == "csr" else inputs.as_kernel_csr(X), rows)


def find_nonzeros(vector: np.ndarray) -> SparseVector:
    indices = (vector != 0).nonzero()[0]
    return SparseVector(indices, vector[indices])


@functools.lru_cache(16)
def _get_empty_coo_array(size: int) -> sp.coo_array:
    return sp.coo_array((size,))


def make_coo_array(vector: SparseVector, size: int, dtype: np.dtype) -> sp.coo_array:
    """SciPy's constructor would validate the indices, which costs more than a small batch."""
    array = copy.copy(_get_empty_coo_array(size))
    array.coords = (vector.indices,)
    array.data = vector.values.astype(dtype, copy=False)
    array.has_canonical_format = False
    return array
