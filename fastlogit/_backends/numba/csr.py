"""X·w and Xᵀ·r on a block of rows of a CSR matrix.

`interleaved` is True or None, which selects a specialization. If it is True, w and the gradient
alternate in one array, so X·w has already brought the gradient's cache lines in.
"""

from typing import NamedTuple

from fastlogit._backends.numba.elementwise import BLOCK_SIZE
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    cast_like,
    load_value_or_one,
    muladd,
    prefetch,
)

CSR_BLOCK_NNZ = 1024  # so that a block stays in the L1 cache for the second product
ENTRY_GROUP_SIZE = 8  # the unroll factor
BLOCK_INDPTR_SIZE = BLOCK_SIZE + 1
ENTRY_PREFETCH_DISTANCE = 512
MAX_CACHED_COLUMNS = 100_000  # with more, w and the gradient miss L2 and are prefetched
COLUMN_PREFETCH_DISTANCE = 160  # in entries


class CsrMatrix(NamedTuple):
    n_columns: int
    nnz: int
    values: Pointer | None  # None if all are 1
    indices: Pointer
    indptr: Pointer


@subroutine
def read_csr_block(X: CsrMatrix, row: int, stop: int, indptr: Pointer) -> int:
    """Read the indptr of the block that starts at `row`.

    Returns its row count, or 0 if its structure is invalid.
    """
    max_rows = min(BLOCK_SIZE, stop - row)
    n = 0
    indptr[0] = X.indptr[row]
    while n < max_rows and (n % 8 != 0 or indptr[n] - indptr[0] < CSR_BLOCK_NNZ):
        n += 1
        indptr[n] = X.indptr[row + n]
        if indptr[n] < indptr[n - 1]:
            return 0
    if indptr[0] < 0 or indptr[n] > X.nnz:
        return 0
    if indptr[n] == indptr[0]:
        return n
    minimum = maximum = X.indices[indptr[0]]
    for k in range(indptr[0], indptr[n]):
        minimum = cast_like(minimum, min(minimum, X.indices[k]))
        maximum = cast_like(maximum, max(maximum, X.indices[k]))
    return n if minimum >= 0 and maximum < X.n_columns else 0


@inline
def get_stride(interleaved: bool | None) -> int:
    return 1 if interleaved is None else 2


@inline
def _prefetch_columns(X: CsrMatrix, k: int, count: int, stride: int, vector: Pointer) -> None:
    is_wide = X.n_columns > MAX_CACHED_COLUMNS
    if is_wide and k + COLUMN_PREFETCH_DISTANCE + count <= X.nnz:
        for j in range(count):
            prefetch(vector, stride * X.indices[k + COLUMN_PREFETCH_DISTANCE + j])


@subroutine
def csr_matvec(
    X: CsrMatrix, indptr: Pointer, n: int, interleaved: bool | None, w: Pointer, z: Pointer
) -> None:
    stride = get_stride(interleaved)
    values = X.values
    indices = X.indices
    for i in range(n):
        sum0 = sum1 = sum2 = sum3 = 0.0
        k = indptr[i]
        stop = indptr[i + 1]
        while k + ENTRY_GROUP_SIZE <= stop:
            prefetch(indices, k + ENTRY_PREFETCH_DISTANCE)
            prefetch(values, k + ENTRY_PREFETCH_DISTANCE)
            _prefetch_columns(X, k, ENTRY_GROUP_SIZE, stride, w)
            for _ in range(ENTRY_GROUP_SIZE // 4):
                sum0 = muladd(load_value_or_one(values, k), w[stride * indices[k]], sum0)
                sum1 = muladd(load_value_or_one(values, k + 1), w[stride * indices[k + 1]], sum1)
                sum2 = muladd(load_value_or_one(values, k + 2), w[stride * indices[k + 2]], sum2)
                sum3 = muladd(load_value_or_one(values, k + 3), w[stride * indices[k + 3]], sum3)
                k += 4
        while k < stop:
            _prefetch_columns(X, k, 1, stride, w)
            sum0 = muladd(load_value_or_one(values, k), w[stride * indices[k]], sum0)
            k += 1
        z[i] = (sum0 + sum1) + (sum2 + sum3)


@subroutine
def csr_rmatvec(
    X: CsrMatrix,
    indptr: Pointer,
    n: int,
    r: Pointer,
    squared: bool,
    interleaved: bool | None,
    gradient: Pointer,
) -> None:
    stride = get_stride(interleaved)
    values = X.values
    indices = X.indices
    block_nnz = indptr[n] - indptr[0]
    for i in range(n):
        residual = r[i]
        k = indptr[i]
        stop = indptr[i + 1]
        while k + ENTRY_GROUP_SIZE <= stop and not squared:
            prefetch(indices, k + block_nnz)
            prefetch(values, k + block_nnz)
            if interleaved is None:
                _prefetch_columns(X, k, ENTRY_GROUP_SIZE, 1, gradient)
            for _ in range(ENTRY_GROUP_SIZE):
                index = stride * indices[k]
                gradient[index] = muladd(load_value_or_one(values, k), residual, gradient[index])
                k += 1
        while k < stop:
            if interleaved is None:
                _prefetch_columns(X, k, 1, 1, gradient)
            index = stride * indices[k]
            value = load_value_or_one(values, k)
            value = value * value if squared else value
            gradient[index] = muladd(value, residual, gradient[index])
            k += 1
