"""The fused pass of a linear model, a block of rows at a time.

It computes X·w, the loss, and then Xᵀ·r while the block is in cache. Each row partition has its own
gradient; `reduce_gradients` sums them.
"""

from typing import NamedTuple

from fastlogit._backends.contract import INVALID_STRUCTURE, DenseStorage, LinearPass, LinearResult
from fastlogit._backends.numba.csr import (
    BLOCK_INDPTR_SIZE,
    CsrMatrix,
    csr_matvec,
    csr_rmatvec,
    get_stride,
    read_csr_block,
)
from fastlogit._backends.numba.dense import (
    COLUMN_MAJOR_BLOCK_SIZE,
    dense_gemv,
    get_dense_block_size,
    prefetch_half_block,
)
from fastlogit._backends.numba.elementwise import BLOCK_SIZE, evaluate_logistic_block
from fastlogit._jit.decorators import parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    allocate_stack_int64,
    is_not_null,
    load_value_or_one,
    muladd,
    null_pointer,
    offset_pointer,
)


class NormResult(NamedTuple):
    squared_norm: float


@subroutine
def compute_block_residuals(
    linear_pass: LinearPass, row: int, n: int, z: Pointer, r: Pointer
) -> LinearResult:
    """Compute a block's residuals r from its products z."""
    coef, intercept, offset, y, row_weight, logits, residuals, _ = linear_pass
    weight = offset_pointer(row_weight, row)
    loss = residual_sum = 0.0
    status = 0
    for i in range(n):
        z[i] = z[i] + intercept if is_not_null(coef) else 1.0
    if is_not_null(offset):
        for i in range(n):
            z[i] += offset[row + i]
    if is_not_null(logits):
        for i in range(n):
            logits[row + i] = z[i]
    if is_not_null(y):
        for i in range(0, n, BLOCK_SIZE):
            block_loss, block_status = evaluate_logistic_block(
                min(BLOCK_SIZE, n - i),
                offset_pointer(y, row + i),
                offset_pointer(z, i),
                offset_pointer(weight, i),
                1.0,
                True,
                null_pointer(),
                offset_pointer(r, i),
                null_pointer(),
            )
            loss += block_loss
            status |= block_status
    else:
        for i in range(n):
            r[i] = weight[i] * z[i] if is_not_null(weight) else z[i]
    for i in range(n):
        residual_sum = add_reassociable(residual_sum, r[i])
    if is_not_null(residuals):
        for i in range(n):
            residuals[row + i] = r[i]
    return LinearResult(loss, residual_sum, status)


@parallel_kernel(result_class=LinearResult)
def evaluate_linear_loss(
    partition: int,
    next_partition: int,
    dense: DenseStorage | None,
    csr: CsrMatrix | None,
    partition_bounds: Pointer,
    linear_pass: LinearPass,
    partial_gradients: Pointer,
    shared_coef: Pointer | None,
    interleaved: bool | None,
) -> LinearResult:
    """Run the pass on one partition.

    One of `dense` and `csr` is None, as is one of `shared_coef` and `interleaved`. Numba prunes the
    branches for those.
    """
    if dense is not None:
        n_columns = dense.n_columns
    if csr is not None:
        n_columns = csr.n_columns
    gradient = offset_pointer(partial_gradients, partition * n_columns * get_stride(interleaved))
    z = allocate_stack_float64(COLUMN_MAJOR_BLOCK_SIZE)
    r = allocate_stack_float64(COLUMN_MAJOR_BLOCK_SIZE)
    indptr = allocate_stack_int64(BLOCK_INDPTR_SIZE)
    if shared_coef is not None:
        coef = shared_coef
        if is_not_null(gradient):
            for column in range(n_columns):
                gradient[column] = 0.0
    if interleaved is not None:
        coef = offset_pointer(gradient, 1)
        for column in range(n_columns):
            gradient[2 * column] = 0.0
            coef[2 * column] = linear_pass.coef[column]
    loss = residual_sum = 0.0
    status = 0
    row = partition_bounds[partition]
    stop = partition_bounds[next_partition]
    while row < stop:
        if csr is not None:
            n = read_csr_block(csr, row, stop, indptr)
            if n == 0:
                return LinearResult(0.0, 0.0, INVALID_STRUCTURE)
            if is_not_null(coef):
                csr_matvec(csr, indptr, n, interleaved, coef, z)
        if dense is not None:
            n = get_dense_block_size(dense, row, stop)
            for i in range(n):
                z[i] = 0.0
            if is_not_null(coef):
                dense_gemv(dense, row, n, False, False, coef, z)
            else:
                prefetch_half_block(dense, row, n, False)
        block = compute_block_residuals(linear_pass, row, n, z, r)
        loss += block.loss
        residual_sum += block.residual_sum
        status |= block.status
        if is_not_null(gradient):
            if csr is not None:
                csr_rmatvec(csr, indptr, n, r, linear_pass.squared, interleaved, gradient)
            if dense is not None:
                dense_gemv(dense, row, n, True, linear_pass.squared, r, gradient)
        elif dense is not None:
            prefetch_half_block(dense, row, n, True)
        row += n
    return LinearResult(loss, residual_sum, status)


@subroutine
def store_gradient(
    n: int, sums: Pointer, scale: float, l2: float, coef: Pointer, out: Pointer
) -> float:
    """out = scale · sums + l2 · coef. Return ‖coef‖², or 0 without reading `coef` if l2 is 0."""
    squared_norm = 0.0
    if l2 == 0:
        for j in range(n):
            out[j] = scale * sums[j]
        return squared_norm
    for j in range(n):
        coefficient = load_value_or_one(coef, j)
        squared_norm = add_reassociable(squared_norm, coefficient * coefficient)
        sums[j] = muladd(scale, sums[j], l2 * coefficient)
    for j in range(n):  # a separate loop, which vectorizes even if out aliases coef
        out[j] = sums[j]
    return squared_norm


@parallel_kernel(result_class=NormResult)
def reduce_gradients(
    start: int,
    stop: int,
    n_partitions: int,
    n_columns: int,
    interleaved: bool | None,
    partial_gradients: Pointer,
    scale: float,
    l2: float,
    coef: Pointer,
    out: Pointer,
) -> NormResult:
    stride = get_stride(interleaved)
    sums = allocate_stack_float64(BLOCK_SIZE)
    squared_norm = 0.0
    for column in range(start, stop, BLOCK_SIZE):
        n = min(BLOCK_SIZE, stop - column)
        for j in range(n):
            sums[j] = partial_gradients[stride * (column + j)]
        for partition in range(1, n_partitions):
            for j in range(n):
                sums[j] += partial_gradients[stride * (partition * n_columns + column + j)]
        squared_norm += store_gradient(
            n, sums, scale, l2, offset_pointer(coef, column), offset_pointer(out, column)
        )
    return NormResult(squared_norm)
