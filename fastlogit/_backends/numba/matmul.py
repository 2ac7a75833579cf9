"""X·W and Xᵀ·R for a CSR matrix X, where W and R have several columns.

Entries are first decoded to one format, a chunk at a time, so the inner loops are specialized for
the number of columns and not also for each index dtype and value dtype. `by_sample` is X·W or R,
and `by_feature` is W or Xᵀ·R.
"""

from typing import Any, NamedTuple

from fastlogit._backends.contract import INVALID_STRUCTURE, StatusResult
from fastlogit._backends.numba.csr import (
    BLOCK_INDPTR_SIZE,
    MAX_CACHED_COLUMNS,
    CsrMatrix,
    read_csr_block,
)
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    allocate_stack_float64,
    allocate_stack_int64,
    load_value_or_one,
    offset_pointer,
    prefetch,
)
from fastlogit._jit.panels import (
    axpy_panel,
    create_panel,
    get_panel_capacity,
    load_panel,
    store_panel,
)

CHUNK_SIZE = 1024
PANEL_PREFETCH_DISTANCE = 32
MAX_PANEL_COLUMNS = 32
_OFFSET_COUNT = CHUNK_SIZE + PANEL_PREFETCH_DISTANCE


class Product(NamedTuple):
    width: int  # the column count of W or R
    transposed: bool
    squared: bool


class EntryChunk(NamedTuple):
    n_rows: int
    indptr: Pointer
    offsets: Pointer  # of each entry's row in `by_feature`
    values: Pointer
    should_prefetch: bool


@inline
def _multiply_panel(
    shape: Any,
    chunk: EntryChunk,
    product: Product,
    n_columns: int,
    by_sample: Pointer,
    by_feature: Pointer,
) -> None:
    capacity = get_panel_capacity(shape)
    distance = PANEL_PREFETCH_DISTANCE // 2 if capacity > 16 else PANEL_PREFETCH_DISTANCE
    for i in range(chunk.n_rows):
        sample_panel = load_panel(shape, by_sample, i * product.width, n_columns)
        for k in range(chunk.indptr[i], chunk.indptr[i + 1]):
            if chunk.should_prefetch:
                prefetch_offset = chunk.offsets[k + distance]
                for j in range(0, capacity, 8):
                    prefetch(by_feature, prefetch_offset + j)
                prefetch(by_feature, prefetch_offset + n_columns - 1)
            feature_panel = load_panel(shape, by_feature, chunk.offsets[k], n_columns)
            if product.transposed:
                feature_panel = axpy_panel(feature_panel, chunk.values[k], sample_panel)
                store_panel(feature_panel, by_feature, chunk.offsets[k], n_columns)
            else:
                sample_panel = axpy_panel(sample_panel, chunk.values[k], feature_panel)
        if not product.transposed:
            store_panel(sample_panel, by_sample, i * product.width, n_columns)


@subroutine
def _multiply_chunk(
    chunk: EntryChunk, product: Product, by_sample: Pointer, by_feature: Pointer
) -> None:
    for j in range(0, product.width, MAX_PANEL_COLUMNS):
        n = min(MAX_PANEL_COLUMNS, product.width - j)
        arguments = chunk, product, n, offset_pointer(by_sample, j), offset_pointer(by_feature, j)
        if n <= 2:
            _multiply_panel(create_panel(1, 2), *arguments)
        elif n <= 4:
            _multiply_panel(create_panel(2, 2), *arguments)
        elif n <= 8:
            _multiply_panel(create_panel(4, 2), *arguments)
        elif n <= 16:
            _multiply_panel(create_panel(8, 2), *arguments)
        elif n <= 24:
            _multiply_panel(create_panel(8, 3), *arguments)
        else:
            _multiply_panel(create_panel(8, 4), *arguments)


@subroutine
def _multiply_block(
    X: CsrMatrix, indptr: Pointer, n: int, product: Product, by_sample: Pointer, by_feature: Pointer
) -> None:
    """Add the product of a block of n rows to the output. A row may span several chunks."""
    chunk_indptr = allocate_stack_int64(BLOCK_INDPTR_SIZE)
    offsets = allocate_stack_int64(_OFFSET_COUNT)
    values = allocate_stack_float64(CHUNK_SIZE)
    should_prefetch = X.n_columns * product.width > MAX_CACHED_COLUMNS // 2
    row = 0
    for start in range(indptr[0], indptr[n], CHUNK_SIZE):
        size = min(CHUNK_SIZE, indptr[n] - start)
        # The indices after the chunk are not validated yet, and are used only to prefetch.
        n_readable = min(size + PANEL_PREFETCH_DISTANCE, X.nnz - start)
        for k in range(n_readable):
            offsets[k] = X.indices[start + k] * product.width
        for k in range(n_readable, size + PANEL_PREFETCH_DISTANCE):
            offsets[k] = 0
        for k in range(size):
            value = load_value_or_one(X.values, start + k)
            values[k] = value * value if product.squared else value
        while indptr[row + 1] <= start:
            row += 1
        n_rows = 0
        chunk_indptr[0] = 0
        while chunk_indptr[n_rows] < size:
            n_rows += 1
            chunk_indptr[n_rows] = min(size, indptr[row + n_rows] - start)
        chunk = EntryChunk(n_rows, chunk_indptr, offsets, values, should_prefetch)
        _multiply_chunk(chunk, product, offset_pointer(by_sample, row * product.width), by_feature)


@parallel_kernel(result_class=StatusResult)
def multiply_partitions(
    start_partition: int,
    stop_partition: int,
    X: CsrMatrix,
    partition_bounds: Pointer,
    product: Product,
    by_sample: Pointer,
    by_feature: Pointer,
) -> StatusResult:
    """by_sample = X·by_feature or, if transposed, each partition's by_feature = Xᵀ·by_sample."""
    indptr = allocate_stack_int64(BLOCK_INDPTR_SIZE)
    partial_size = X.n_columns * product.width if product.transposed else 0
    for partition in range(start_partition, stop_partition):
        feature_rows = offset_pointer(by_feature, partition * partial_size)
        for j in range(partial_size):
            feature_rows[j] = 0.0
        row = partition_bounds[partition]
        stop = partition_bounds[partition + 1]
        while row < stop:
            n = read_csr_block(X, row, stop, indptr)
            if n == 0:
                return StatusResult(INVALID_STRUCTURE)
            sample_rows = offset_pointer(by_sample, row * product.width)
            if not product.transposed:
                for j in range(n * product.width):
                    sample_rows[j] = 0.0
            _multiply_block(X, indptr, n, product, sample_rows, feature_rows)
            row += n
    return StatusResult(0)
