"""The compiled passes that validate a batch of rows and survey its columns.

A survey has three sums for each column: the count of non-zeros, their squares without the largest,
and the largest square.
"""

from typing import NamedTuple

from fastlogit._backends.contract import INVALID_STRUCTURE
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    cast_like,
    is_not_null,
    load_value_or_one,
    offset_pointer,
)
from fastlogit._matrices.inputs import CsrArrays

CHUNK_BITS = 6  # a chunk of entries has one flag, which is set unless all of its values are 1
CHUNK_SIZE = 1 << CHUNK_BITS
HAS_LARGE_VALUE = 1


class ScanResult(NamedTuple):
    flagged_count: float  # of chunks
    square_sum: float  # of the flagged chunks
    status: int


@parallel_kernel(result_class=ScanResult)
def scan_entries(
    start: int,
    stop: int,
    n_columns: int,
    values: Pointer,
    indices: Pointer,
    max_square: float,
    flags: Pointer,
) -> ScanResult:
    flagged_count = square_sum = 0.0
    status = 0
    for first in range(start, stop, CHUNK_SIZE):
        size = min(CHUNK_SIZE, stop - first)
        chunk = offset_pointer(values, first)
        columns = offset_pointer(indices, first)
        last_column = cast_like(columns[0], n_columns - 1)
        signs = cast_like(columns[0], 0)
        is_flagged = False
        for k in range(size):
            signs = cast_like(signs, signs | columns[k] | (last_column - columns[k]))
            is_flagged |= chunk[k] != cast_like(chunk[k], 1)
        status |= INVALID_STRUCTURE if signs < 0 else 0
        flags[first >> CHUNK_BITS] = is_flagged
        if is_flagged:
            flagged_count += 1
            chunk_sum = 0.0
            for k in range(size):
                chunk_sum = add_reassociable(
                    chunk_sum, load_value_or_one(chunk, k) * load_value_or_one(chunk, k)
                )
            square_sum += chunk_sum
            status |= 0 if chunk_sum <= max_square else HAS_LARGE_VALUE
    return ScanResult(flagged_count, square_sum, status)


@inline
def _add_square(square_sum: float, max_square: float, square: float) -> tuple[float, float]:
    """A NaN goes to the sum."""
    is_larger = square > max_square
    return square_sum + (max_square if is_larger else square), square if is_larger else max_square


@parallel_kernel
def survey_sparse(
    part: int, next_part: int, X: CsrArrays, bounds: Pointer, weight: Pointer, sums: Pointer
) -> None:
    n_columns, _, values, indices, indptr = X
    own = offset_pointer(sums, 3 * part * n_columns)
    for row in range(bounds[part], bounds[next_part]):
        if is_not_null(weight) and weight[row] == 0:
            continue
        for k in range(indptr[row], indptr[row + 1]):
            value = load_value_or_one(values, k)
            column = offset_pointer(own, 3 * indices[k])
            column[0] += 1.0 if value != 0 else 0.0
            column[1], column[2] = _add_square(column[1], column[2], value * value)


@parallel_kernel
def survey_dense(
    part: int,
    next_part: int,
    n_columns: int,
    values: Pointer,
    bounds: Pointer,
    weight: Pointer,
    sums: Pointer,
) -> None:
    counts = offset_pointer(sums, 3 * part * n_columns)
    square_sums = offset_pointer(counts, n_columns)
    max_squares = offset_pointer(counts, 2 * n_columns)
    for row in range(bounds[part], bounds[next_part]):
        source = offset_pointer(values, row * n_columns)
        mask = 0.0 if is_not_null(weight) and weight[row] == 0 else 1.0
        for column in range(n_columns):
            value = load_value_or_one(source, column) * mask  # a masked row still shows its NaN
            counts[column] += 1.0 if value != 0 else 0.0
            square_sums[column], max_squares[column] = _add_square(
                square_sums[column], max_squares[column], value * value
            )
