"""X·w and Xᵀ·r on a block of rows of a dense matrix.

A line is a row or a column, whichever is contiguous in memory. Each product is one of two loops: a
dot product with each line, or a linear combination of the lines (axpy).
"""

from fastlogit._backends.contract import DenseStorage
from fastlogit._backends.numba.elementwise import BLOCK_SIZE, CACHE_LINE_BYTES
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import (
    LANE_COUNT,
    Pointer,
    add_reassociable,
    broadcast_scalar,
    get_itemsize,
    load_value_or_one,
    load_vector,
    muladd,
    offset_pointer,
    prefetch,
    store_vector,
    sum_lanes,
)

COLUMN_MAJOR_BLOCK_SIZE = 512  # long runs down each column suit the hardware prefetcher
ROW_MAJOR_BLOCK_BYTES = 8192  # so that a block stays in the L1 cache for the second product
LINE_GROUP_SIZE = 4  # lines processed together, to share the vector's loads


@inline
def get_dense_block_size(X: DenseStorage, row: int, stop: int) -> int:
    if X.column_major:
        return min(COLUMN_MAJOR_BLOCK_SIZE, stop - row)
    cached_rows = ROW_MAJOR_BLOCK_BYTES // (X.n_columns * get_itemsize(X.values) + 1)
    return min(BLOCK_SIZE, (cached_rows // 8 + 1) * 8, stop - row)


@inline
def _prefetch_next_block(x: Pointer, index: int) -> None:
    """Each of the two products prefetches half as much as it reads, so memory is never idle."""
    prefetch(x, index)
    if get_itemsize(x) == 8:
        prefetch(x, index + 8)


@inline
def _dot_four_lines(
    x: Pointer, length: int, stride: int, prefetch_index: int, vector: Pointer, out: Pointer
) -> None:
    lanes0 = lanes1 = lanes2 = lanes3 = broadcast_scalar(0.0)
    k = 0
    while k + LANE_COUNT <= length:
        _prefetch_next_block(x, prefetch_index + 2 * k)
        factors = load_vector(vector, k)
        lanes0 = muladd(load_vector(x, k), factors, lanes0)
        lanes1 = muladd(load_vector(x, k + stride), factors, lanes1)
        lanes2 = muladd(load_vector(x, k + 2 * stride), factors, lanes2)
        lanes3 = muladd(load_vector(x, k + 3 * stride), factors, lanes3)
        k += LANE_COUNT
    _prefetch_next_block(x, prefetch_index + 2 * k)  # for the lines' tails
    sum0 = sum_lanes(lanes0)
    sum1 = sum_lanes(lanes1)
    sum2 = sum_lanes(lanes2)
    sum3 = sum_lanes(lanes3)
    while k < length:
        sum0 = muladd(vector[k], x[k], sum0)
        sum1 = muladd(vector[k], x[k + stride], sum1)
        sum2 = muladd(vector[k], x[k + 2 * stride], sum2)
        sum3 = muladd(vector[k], x[k + 3 * stride], sum3)
        k += 1
    out[0] += sum0
    out[1] += sum1
    out[2] += sum2
    out[3] += sum3


@inline
def _axpy_four_lines(
    x: Pointer, length: int, stride: int, prefetch_index: int, factors: Pointer, out: Pointer
) -> None:
    factor0 = factors[0]
    factor1 = factors[1]
    factor2 = factors[2]
    factor3 = factors[3]
    k = 0
    while k + LANE_COUNT <= length:
        _prefetch_next_block(x, prefetch_index + 2 * k)
        lanes = muladd(load_vector(x, k), broadcast_scalar(factor0), load_vector(out, k))
        lanes = muladd(load_vector(x, k + stride), broadcast_scalar(factor1), lanes)
        lanes = muladd(load_vector(x, k + 2 * stride), broadcast_scalar(factor2), lanes)
        lanes = muladd(load_vector(x, k + 3 * stride), broadcast_scalar(factor3), lanes)
        store_vector(out, k, lanes)
        k += LANE_COUNT
    _prefetch_next_block(x, prefetch_index + 2 * k)
    while k < length:
        total = muladd(factor1, x[k + stride], factor0 * x[k])
        out[k] += muladd(factor3, x[k + 3 * stride], muladd(factor2, x[k + 2 * stride], total))
        k += 1


@inline
def prefetch_half_block(X: DenseStorage, row: int, n: int, transposed: bool) -> None:
    """Prefetch the half of the next block that an omitted product would have."""
    half = 0 if X.column_major else n * X.n_columns // 2
    start = (row + n) * (X.n_columns + X.padding) + (half if transposed else 0)
    for k in range(0, half, CACHE_LINE_BYTES // get_itemsize(X.values)):
        prefetch(X.values, start + k)


@subroutine
def dense_gemv(
    X: DenseStorage,
    row: int,
    n: int,
    transposed: bool,
    squared: bool,
    vector: Pointer,
    out: Pointer,
) -> None:
    """Add the product of n rows, or of their transpose, with `vector` to `out`."""
    stride = (X.n_rows if X.column_major else X.n_columns) + X.padding
    block = offset_pointer(X.values, row if X.column_major else row * stride)
    n_lines = X.n_columns if X.column_major else n
    length = n if X.column_major else X.n_columns
    size = 0 if X.column_major else n * stride
    is_dot = X.column_major == transposed
    line = 0
    while line + LINE_GROUP_SIZE <= n_lines and not squared:
        x = offset_pointer(block, line * stride)
        prefetch_index = size + ((size if transposed else 0) - line * stride) // 2
        if is_dot:
            _dot_four_lines(x, length, stride, prefetch_index, vector, offset_pointer(out, line))
        else:
            _axpy_four_lines(x, length, stride, prefetch_index, offset_pointer(vector, line), out)
        line += LINE_GROUP_SIZE
    while line < n_lines:
        start = line * stride
        if is_dot:
            total = 0.0
            for k in range(length):
                value = load_value_or_one(block, start + k)
                total = add_reassociable(total, (value * value if squared else value) * vector[k])
            out[line] += total
        else:
            factor = vector[line]
            for k in range(length):
                value = load_value_or_one(block, start + k)
                out[k] = muladd(value * value if squared else value, factor, out[k])
        line += 1
