"""X·w and Xᵀ·r for the tiled entries of rare columns.

Tasks partition the rows in X·w and the columns in Xᵀ·r, so neither needs a copy of its result for
each thread, and the layout alone determines the order of each sum.
"""

from typing import NamedTuple

from fastlogit._backends.contract import BLOCK_BITS, BLOCK_ROWS, TiledStorage
from fastlogit._backends.numba.csr import ENTRY_PREFETCH_DISTANCE
from fastlogit._backends.numba.elementwise import CACHE_LINE_BYTES
from fastlogit._backends.numba.linear import NormResult, store_gradient
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    cast_like,
    get_itemsize,
    load_value_or_one,
    muladd,
    offset_pointer,
    prefetch,
)

ROW_PREFETCH_DISTANCE = 1024
CELL_UNROLL_FACTOR = 4


class CellSegment(NamedTuple):
    nnz: int
    packed_indices: Pointer
    values: Pointer | None  # None if all are 1


@inline
def _count_tiles(X: TiledStorage) -> int:
    return ((X.n_columns - 1) >> X.width_bits) + 1


@inline
def _split_cell(X: TiledStorage, cell: int) -> tuple[CellSegment, CellSegment]:
    """Return the entries whose values are 1, and the others."""
    packed_indices = offset_pointer(X.packed_indices, X.cell_starts[cell])
    values = offset_pointer(X.values, X.value_starts[cell])
    value_count = X.value_starts[cell + 1] - X.value_starts[cell]
    unit_count = X.cell_starts[cell + 1] - X.cell_starts[cell] - value_count
    return (
        CellSegment(unit_count, packed_indices, None),
        CellSegment(value_count, offset_pointer(packed_indices, unit_count), values),
    )


@inline
def _prefetch_cell(X: CellSegment, k: int, by_row: Pointer) -> None:
    """Rows ascend within a cell and into the next, but too sparsely for the hardware prefetcher."""
    prefetch(by_row, (X.packed_indices[k] & (BLOCK_ROWS - 1)) + ROW_PREFETCH_DISTANCE)
    prefetch(X.packed_indices, k + ENTRY_PREFETCH_DISTANCE)
    prefetch(X.values, k + ENTRY_PREFETCH_DISTANCE)


@inline
def _entry_matvec(X: CellSegment, k: int, w: Pointer, z: Pointer) -> None:
    row = X.packed_indices[k] & (BLOCK_ROWS - 1)
    column = X.packed_indices[k] >> BLOCK_BITS
    z[row] = muladd(cast_like(z[row], load_value_or_one(X.values, k)), w[column], z[row])


@inline
def _segment_matvec(X: CellSegment, w: Pointer, z: Pointer) -> None:
    k = 0
    while k + CELL_UNROLL_FACTOR <= X.nnz:
        _prefetch_cell(X, k, z)
        for j in range(CELL_UNROLL_FACTOR):
            _entry_matvec(X, k + j, w, z)
        k += CELL_UNROLL_FACTOR
    for j in range(k, X.nnz):
        _entry_matvec(X, j, w, z)


@inline
def _entry_rmatvec(X: CellSegment, k: int, squared: bool, r: Pointer, sums: Pointer) -> None:
    row = X.packed_indices[k] & (BLOCK_ROWS - 1)
    column = X.packed_indices[k] >> BLOCK_BITS
    value = load_value_or_one(X.values, k)
    sums[column] = muladd(value * value if squared else value, r[row], sums[column])


@inline
def _segment_rmatvec(X: CellSegment, squared: bool, r: Pointer, sums: Pointer) -> None:
    k = 0
    while k + CELL_UNROLL_FACTOR <= X.nnz and not squared:
        _prefetch_cell(X, k, r)
        for j in range(CELL_UNROLL_FACTOR):
            _entry_rmatvec(X, k + j, False, r, sums)
        k += CELL_UNROLL_FACTOR
    for j in range(k, X.nnz):
        _entry_rmatvec(X, j, squared, r, sums)


@parallel_kernel
def tiled_matvec(
    partition: int,
    next_partition: int,
    X: TiledStorage,
    partition_bounds: Pointer,
    coef: Pointer,
    out: Pointer,
) -> None:
    width = 1 << X.width_bits
    line_length = CACHE_LINE_BYTES // get_itemsize(coef)
    start_block = partition_bounds[partition]
    stop_block = partition_bounds[next_partition]
    for row in range(X.block_starts[start_block], X.block_starts[stop_block]):
        out[row] = 0
    for tile in range(_count_tiles(X)):
        cell_starts = offset_pointer(X.cell_starts, tile * X.n_blocks)
        w = offset_pointer(coef, tile * width)
        # If most of the tile's cache lines are needed, a sequential read beats random misses.
        if cell_starts[stop_block] - cell_starts[start_block] > width // line_length:
            for k in range(0, width, line_length):
                prefetch(w, k)
        for block in range(start_block, stop_block):
            z = offset_pointer(out, X.block_starts[block])
            ones, others = _split_cell(X, tile * X.n_blocks + block)
            _segment_matvec(ones, w, z)
            _segment_matvec(others, w, z)


@parallel_kernel(result_class=NormResult)
def tiled_rmatvec(
    partition: int,
    next_partition: int,
    X: TiledStorage,
    residuals: Pointer,
    squared: bool,
    n_partitions: int,
    scratch: Pointer,
    scale: float,
    l2: float,
    coef: Pointer,
    out: Pointer,
) -> NormResult:
    width = 1 << X.width_bits
    start_tile = _count_tiles(X) * partition // n_partitions
    stop_tile = _count_tiles(X) * next_partition // n_partitions
    sums = offset_pointer(scratch, partition * width)
    squared_norm = 0.0
    for tile in range(start_tile, stop_tile):
        column = tile * width
        n = min(width, X.n_columns - column)
        for j in range(n):
            sums[j] = 0.0
        for block in range(X.n_blocks):
            r = offset_pointer(residuals, X.block_starts[block])
            ones, others = _split_cell(X, tile * X.n_blocks + block)
            _segment_rmatvec(ones, False, r, sums)
            _segment_rmatvec(others, squared, r, sums)
        squared_norm += store_gradient(
            n, sums, scale, l2, offset_pointer(coef, column), offset_pointer(out, column)
        )
    return NormResult(squared_norm)
