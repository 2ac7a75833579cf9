"""The fused pass of a linear model on column runs in sliced ELLPACK.

The products and each run's sum have the precision of the coefficients. z and r are a block's
elements, so their random accesses hit the L1 cache. Loads are the bottleneck, so four row indices
are read at a time.
"""

from fastlogit._backends.contract import (
    BLOCK_ROWS,
    SLICE_WIDTH,
    LinearPass,
    LinearResult,
    SlicedStorage,
)
from fastlogit._backends.numba.elementwise import BLOCK_SIZE
from fastlogit._backends.numba.linear import compute_block_residuals
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    allocate_stack_float64,
    allocate_stack_like,
    cast_like,
    is_not_null,
    muladd,
    offset_pointer,
    prefetch,
)

SLICE_PREFETCH_DISTANCE = 1024  # in entries
_PADDED_BLOCK_ROWS = BLOCK_ROWS + SLICE_WIDTH


@inline
def _prefetch_step(row_indices: Pointer, values: Pointer | None, k: int) -> None:
    prefetch(row_indices, (k + SLICE_PREFETCH_DISTANCE) >> 2)
    prefetch(values, k + SLICE_PREFETCH_DISTANCE)


@inline
def _extract_row(low_rows: int, high_rows: int, lane: int) -> int:
    return (low_rows if lane < 4 else high_rows) >> 16 * (lane & 3) & 0xFFFF


@inline
def _muladd_entry(
    values: Pointer | None, k: int, squared: bool, factor: float, total: float
) -> float:
    if values is None:
        return total + factor
    value = cast_like(factor, values[k])
    return muladd(value * value if squared else value, factor, total)


@subroutine
def _segment_matvec(
    X: SlicedStorage, segment: int, values: Pointer | None, w: Pointer, z: Pointer
) -> None:
    row_indices = offset_pointer(X.row_indices, X.entry_starts[segment] >> 2)
    coefficients = allocate_stack_like(SLICE_WIDTH, w)
    k = 0
    for slice_index in range(X.slice_starts[segment], X.slice_starts[segment + 1]):
        for lane in range(SLICE_WIDTH):
            coefficients[lane] = w[X.slice_columns[slice_index * SLICE_WIDTH + lane]]
        stop = k + SLICE_WIDTH * X.slice_lengths[slice_index]
        while k < stop:
            _prefetch_step(row_indices, values, k)
            low_rows = row_indices[k >> 2]
            high_rows = row_indices[(k >> 2) + 1]
            for lane in range(SLICE_WIDTH):
                row = _extract_row(low_rows, high_rows, lane)
                z[row] = _muladd_entry(values, k + lane, False, coefficients[lane], z[row])
            k += SLICE_WIDTH


@inline
def _segment_rmatvec(
    X: SlicedStorage,
    segment: int,
    values: Pointer | None,
    squared: bool,
    r: Pointer,
    gradient: Pointer,
) -> None:
    """Each run, of at most 64 terms, is summed in the precision of r and then added in float64."""
    row_indices = offset_pointer(X.row_indices, X.entry_starts[segment] >> 2)
    sums = allocate_stack_like(SLICE_WIDTH, r)
    k = 0
    for slice_index in range(X.slice_starts[segment], X.slice_starts[segment + 1]):
        for lane in range(SLICE_WIDTH):
            sums[lane] = 0
        stop = k + SLICE_WIDTH * X.slice_lengths[slice_index]
        while k < stop:
            _prefetch_step(row_indices, values, k)
            low_rows = row_indices[k >> 2]
            high_rows = row_indices[(k >> 2) + 1]
            for lane in range(SLICE_WIDTH):
                residual = r[_extract_row(low_rows, high_rows, lane)]
                sums[lane] = _muladd_entry(values, k + lane, squared, residual, sums[lane])
            k += SLICE_WIDTH
        for lane in range(SLICE_WIDTH):
            gradient[X.slice_columns[slice_index * SLICE_WIDTH + lane]] += sums[lane]


@subroutine
def _sliced_rmatvec(
    X: SlicedStorage, block: int, squared: bool, r: Pointer, gradient: Pointer
) -> None:
    values = offset_pointer(X.values, X.value_starts[block])
    _segment_rmatvec(X, 2 * block, None, False, r, gradient)
    if squared:  # a constant argument removes the branch from the inner loop
        _segment_rmatvec(X, 2 * block + 1, values, True, r, gradient)
    else:
        _segment_rmatvec(X, 2 * block + 1, values, False, r, gradient)


@parallel_kernel(result_class=LinearResult)
def evaluate_sliced_loss(
    partition: int,
    next_partition: int,
    X: SlicedStorage,
    partition_bounds: Pointer,
    linear_pass: LinearPass,
    residual_scale: float,
    row_buffer: Pointer,
    partial_gradients: Pointer,
) -> LinearResult:
    coef = linear_pass.coef
    gradient = offset_pointer(partial_gradients, partition * X.n_columns)
    by_row = allocate_stack_like(_PADDED_BLOCK_ROWS, coef)  # the products, and then the residuals
    z = allocate_stack_float64(BLOCK_SIZE)
    r = allocate_stack_float64(BLOCK_SIZE)
    if is_not_null(gradient):
        for column in range(X.n_columns):
            gradient[column] = 0.0
    loss = residual_sum = 0.0
    status = 0
    for row in range(BLOCK_ROWS, _PADDED_BLOCK_ROWS):
        by_row[row] = 0
    for block in range(partition_bounds[partition], partition_bounds[next_partition]):
        first_row = X.block_starts[block]
        n_rows = X.block_starts[block + 1] - first_row
        shared_rows = offset_pointer(row_buffer, first_row)
        if is_not_null(shared_rows) and is_not_null(coef):
            for row in range(n_rows):
                by_row[row] = shared_rows[row]
        else:
            for row in range(n_rows):
                by_row[row] = 0
        if is_not_null(coef):
            values = offset_pointer(X.values, X.value_starts[block])
            _segment_matvec(X, 2 * block, None, coef, by_row)
            _segment_matvec(X, 2 * block + 1, values, coef, by_row)
        for row in range(0, n_rows, BLOCK_SIZE):
            n = min(BLOCK_SIZE, n_rows - row)
            for i in range(n):
                z[i] = by_row[row + i]
            result = compute_block_residuals(linear_pass, first_row + row, n, z, r)
            loss += result.loss
            residual_sum += result.residual_sum
            status |= result.status
            for i in range(n):
                by_row[row + i] = residual_scale * r[i]
        if is_not_null(shared_rows):
            for row in range(n_rows):
                shared_rows[row] = by_row[row]
        for row in range(BLOCK_ROWS, _PADDED_BLOCK_ROWS):  # the padding adds 0
            by_row[row] = 0
        if is_not_null(gradient):
            _sliced_rmatvec(X, block, linear_pass.squared, by_row, gradient)
    return LinearResult(loss, residual_sum, status)
