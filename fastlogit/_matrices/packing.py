"""The Numba kernels that validate, sample and copy a caller's matrix."""

from numba import float32

from fastlogit._backends.contract import INVALID_STRUCTURE, StatusResult
from fastlogit._jit.decorators import inline, parallel_kernel, serial_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    cast_like,
    is_not_null,
    load_value_or_one,
    offset_pointer,
)
from fastlogit._matrices.duplicates import Workspace, is_sorted, read_row
from fastlogit._matrices.inputs import CsrArrays

# Status bits, in addition to those of the backend contract.
NOT_ALL_ONES = 32
NEEDS_FLOAT64 = 64
NEEDS_WORKSPACE = 128
HAS_DUPLICATES = 256


@inline
def _is_valid_row(X: CsrArrays, row: int) -> bool:
    start = X.indptr[row]
    stop = X.indptr[row + 1]
    if not 0 <= start <= stop <= X.nnz:
        return False
    is_out_of_range = False
    for k in range(start, stop):
        is_out_of_range |= (X.indices[k] < 0) | (X.indices[k] >= X.n_columns)
    return not is_out_of_range


@inline
def sample_row_index(first: int, step: int, stop: int) -> int:
    """Return one of `step` rows from `first`, hashed to avoid aliasing with periodic data."""
    return min(first + (first * 2654435761 >> 12) % step, stop - 1)


@serial_kernel
def count_columns(X: CsrArrays, n_rows: int, step: int, table_bits: int, table: Pointer) -> int:
    """Count the entries of one row in every `step`. Return the number of rows counted.

    `table` has a column and its count in each of 2**table_bits buckets. Colliding columns decrement
    each other's counts (Boyer-Moore majority vote), so a frequent one remains.
    """
    row_count = 0
    mask = (1 << table_bits) - 1
    for first in range(0, n_rows, step):
        row = sample_row_index(first, step, n_rows)
        if _is_valid_row(X, row):
            row_count += 1
            for k in range(X.indptr[row], X.indptr[row + 1]):
                column = X.indices[k]
                bucket = offset_pointer(table, 2 * ((column ^ column >> table_bits) & mask))
                bucket[0] = bucket[0] if bucket[1] else column
                bucket[1] += 1 if bucket[0] == column else -1
    return row_count


@inline
def classify_values(values: Pointer, start: int, stop: int) -> int:
    has_non_unit = False
    needs_float64 = False
    for k in range(start, stop):
        value = load_value_or_one(values, k)
        has_non_unit |= value != 1
        needs_float64 |= cast_like(value, float32(value)) != value
    return (NOT_ALL_ONES if has_non_unit else 0) | (NEEDS_FLOAT64 if needs_float64 else 0)


@inline
def check_row(X: CsrArrays, row: int, workspace: Workspace) -> int:
    """Return the status that aborts a validating pass at `row`, or 0."""
    if not _is_valid_row(X, row):
        return INVALID_STRUCTURE
    return 0 if is_not_null(workspace.table) or is_sorted(X, row) else NEEDS_WORKSPACE


@parallel_kernel(result_class=StatusResult)
def copy_rows(
    first_block: int,
    stop_block: int,
    workspace: Workspace,
    X: CsrArrays,
    block_starts: Pointer,
    new_values: Pointer,
    new_indices: Pointer,
) -> StatusResult:
    """A row whose duplicates were merged is padded with zeros."""
    status = 0
    first_row = block_starts[first_block]
    stop_row = block_starts[stop_block]
    for row in range(first_row, stop_row):
        error = check_row(X, row, workspace)
        if error:
            return StatusResult(error)
        values, indices, length = read_row(X, row, workspace, first_block)
        start = X.indptr[row]
        for k in range(length):
            new_values[start + k] = values[k]
            new_indices[start + k] = indices[k]
        for k in range(start + length, X.indptr[row + 1]):
            new_values[k] = 0
            new_indices[k] = 0
            status = HAS_DUPLICATES
    return StatusResult(
        status | classify_values(new_values, X.indptr[first_row], X.indptr[stop_row])
    )


@parallel_kernel
def compress_dense(
    start: int,
    stop: int,
    X: Pointer,
    n_columns: int,
    row_stride: int,
    column_stride: int,
    values: Pointer,
    indices: Pointer,
    indptr: Pointer,
) -> None:
    """Copy each row's non-zeros, or, if `values` is null, write their count to `indptr`."""
    for row in range(start, stop):
        position = indptr[row] if is_not_null(values) else 0
        for column in range(n_columns):
            value = X[row * row_stride + column * column_stride]
            if is_not_null(values) and value != 0:
                values[position] = value
                indices[position] = column
            position += 1 if value != 0 else 0
        if not is_not_null(values):
            indptr[row + 1] = position
