"""Numba kernels that read selected rows of a matrix in place.

The rows, and the coefficients of their columns, are at random addresses. Each loop therefore
prefetches the data of a later row. Kernels return INVALID_STRUCTURE for a column out of range.
"""

from typing import NamedTuple

from numba import uint64

from fastlogit._backends.contract import INVALID_STRUCTURE, StatusResult
from fastlogit._jit.decorators import inline, parallel_kernel, serial_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    get_itemsize,
    is_not_null,
    load_value_or_one,
    muladd,
    offset_pointer,
    prefetch,
)

CACHE_LINE_BYTES = 64
MAX_PREFETCHED_ELEMENTS = 256  # of a row; the hardware prefetcher covers the rest
MAX_CACHED_COLUMNS = 1 << 15  # their float64 sums fit in the L2 cache
SCATTER_DISTANCE = 32  # elements
# Prefetch distances, in rows.
INDPTR_DISTANCE = 32
ENTRY_DISTANCE = 12
COEF_DISTANCE = 3
DENSE_ROW_DISTANCE = 4


class SelectedRows(NamedTuple):
    """Rows of a CSR matrix. Row i has indptr[i + 1] - indptr[i] entries from `starts[i]` on."""

    n_rows: int
    n_columns: int
    values: Pointer
    indices: Pointer
    starts: Pointer
    indptr: Pointer


@serial_kernel
def locate_rows(
    X_indptr: Pointer, X_nnz: int, n_rows: int, rows: Pointer, starts: Pointer, indptr: Pointer
) -> int:
    """Fill the `starts` and `indptr` of `SelectedRows`. Return nnz, or -1 for an invalid row."""
    nnz = 0
    indptr[0] = 0
    for i in range(n_rows):
        prefetch(X_indptr, rows[min(i + INDPTR_DISTANCE, n_rows - 1)])
        start = X_indptr[rows[i]]
        stop = X_indptr[rows[i] + 1]
        if not 0 <= start <= stop <= X_nnz:
            return -1
        nnz += stop - start
        starts[i] = start
        indptr[i + 1] = nnz
    return nnz


@inline
def prefetch_range(array: Pointer, start: int, count: int) -> None:
    last = start + min(count, MAX_PREFETCHED_ELEMENTS) - 1
    for k in range(start, last, CACHE_LINE_BYTES // get_itemsize(array)):
        prefetch(array, k)
    prefetch(array, last)


@inline
def get_entry_bounds(X: SelectedRows, row: int) -> tuple[int, int]:
    return X.starts[row], X.starts[row] + X.indptr[row + 1] - X.indptr[row]


@inline
def prefetch_entries(X: SelectedRows, row: int) -> None:
    if row < X.n_rows:
        start, stop = get_entry_bounds(X, row)
        prefetch_range(X.indices, start, stop - start)
        prefetch_range(X.values, start, stop - start)


@inline
def _prefetch_columns(X: SelectedRows, row: int, vector: Pointer) -> None:
    if row < X.n_rows:
        start, stop = get_entry_bounds(X, row)
        for k in range(start, stop):
            prefetch(vector, X.indices[k])


@inline
def is_out_of_range(X: SelectedRows, column: int) -> bool:
    return uint64(column) >= uint64(X.n_columns)  # a negative column wraps to a large one


@parallel_kernel(result_class=StatusResult)
def multiply_rows(
    partition: int,
    next_partition: int,
    X: SelectedRows,
    bounds: Pointer,
    coef: Pointer,
    intercept: float,
    offset: Pointer,
    out: Pointer,
) -> StatusResult:
    """out = X·coef + intercept + offset, accumulated in float64."""
    first_row = bounds[partition]
    for row in range(first_row, first_row + ENTRY_DISTANCE):
        prefetch_entries(X, row)
    for row in range(first_row, bounds[next_partition]):
        prefetch_entries(X, row + ENTRY_DISTANCE)
        _prefetch_columns(X, row + COEF_DISTANCE, coef)
        total = 0.0
        start, stop = get_entry_bounds(X, row)
        for k in range(start, stop):
            column = X.indices[k]
            if is_out_of_range(X, column):
                return StatusResult(INVALID_STRUCTURE)
            total = muladd(load_value_or_one(X.values, k), load_value_or_one(coef, column), total)
        out[row] = total + intercept + (offset[row] if is_not_null(offset) else 0.0)
    return StatusResult(0)


@parallel_kernel(result_class=StatusResult)
def accumulate_rows(
    partition: int,
    next_partition: int,
    X: SelectedRows,
    bounds: Pointer,
    vector: Pointer,
    partials: Pointer,
) -> StatusResult:
    """Write each partition's Xᵀ·vector to its row of `partials`."""
    sums = offset_pointer(partials, partition * X.n_columns)
    for column in range(X.n_columns):
        sums[column] = 0.0
    for row in range(bounds[partition], bounds[next_partition]):
        prefetch_entries(X, row + ENTRY_DISTANCE)
        if X.n_columns > MAX_CACHED_COLUMNS:
            _prefetch_columns(X, row + COEF_DISTANCE, sums)
        factor = vector[row]
        start, stop = get_entry_bounds(X, row)
        for k in range(start, stop):
            column = X.indices[k]
            if is_out_of_range(X, column):
                return StatusResult(INVALID_STRUCTURE)
            # Not fused, so that the sums equal those of sparse_accumulation.py bitwise.
            sums[column] += factor * load_value_or_one(X.values, k)
    return StatusResult(0)


@parallel_kernel
def gather_dense_rows(
    start: int, stop: int, X: Pointer, n_columns: int, rows: Pointer, out: Pointer
) -> None:
    """out = X[rows], for arrays in C order."""
    for i in range(start, stop):
        prefetch_range(X, rows[min(i + DENSE_ROW_DISTANCE, stop - 1)] * n_columns, n_columns)
        source = offset_pointer(X, rows[i] * n_columns)
        destination = offset_pointer(out, i * n_columns)
        for column in range(n_columns):
            destination[column] = source[column]


@parallel_kernel
def write_l2_gradient(
    start: int, stop: int, l2: float, coef: Pointer, out: Pointer
) -> tuple[float]:
    """out = l2 · coef. Return ‖coef‖², or, if l2 is 0, return 0 without reading `coef`."""
    squared_norm = 0.0
    if l2 == 0:
        for k in range(start, stop):
            out[k] = 0
    else:
        for k in range(start, stop):
            value = load_value_or_one(coef, k)
            squared_norm = add_reassociable(squared_norm, value * value)
            out[k] = l2 * value
    return (squared_norm,)


@parallel_kernel
def scatter_values(start: int, stop: int, indices: Pointer, values: Pointer, out: Pointer) -> None:
    """out[indices] = values, for distinct indices."""
    for k in range(start, stop):
        prefetch(out, indices[min(k + SCATTER_DISTANCE, stop - 1)])
        out[indices[k]] = values[k]
