"""Xᵀ·r as a sparse vector, in time and memory proportional to the entries of X.

This is a radix-partitioned hash aggregation. Each chunk of rows sorts its terms X[i, j]·r[i] into
buckets by a hash of j. Each bucket is then summed through a hash table that fits in cache, however
wide X is. Terms are added in row order, so the result does not depend on the thread count.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from fastlogit._backends.contract import INVALID_STRUCTURE, StatusResult
from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    allocate_stack_int64,
    load_value_or_one,
    offset_pointer,
)
from fastlogit._matrices.row_kernels import (
    ENTRY_DISTANCE,
    SelectedRows,
    get_entry_bounds,
    is_out_of_range,
    prefetch_entries,
    prefetch_range,
)

MAX_BUCKETS = 256
ENTRIES_PER_BUCKET = 1 << 14  # at most, on average, until there are MAX_BUCKETS


class SparseVector(NamedTuple):
    indices: np.ndarray
    values: np.ndarray


class _Buckets(NamedTuple):
    """The terms of bucket b from chunk c start at `starts[(c << bits) + b]`."""

    bits: int
    starts: Pointer
    columns: Pointer
    terms: Pointer


@inline
def _hash_column(column: int, bits: int) -> int:
    """Fibonacci hashing, for 0 to 63 bits."""
    return int64((uint64(column) * uint64(0x9E3779B97F4A7C15)) >> uint64(1)) >> (63 - bits)


@parallel_kernel(result_class=StatusResult)
def _sort_terms(
    chunk: int,
    next_chunk: int,
    X: SelectedRows,
    bounds: Pointer,
    vector: Pointer,
    buckets: _Buckets,
) -> StatusResult:
    """A counting sort of one chunk's terms by bucket."""
    bucket_count = 1 << buckets.bits
    cursors = allocate_stack_int64(MAX_BUCKETS)
    for bucket in range(bucket_count):
        cursors[bucket] = 0
    for row in range(bounds[chunk], bounds[next_chunk]):
        prefetch_entries(X, row + ENTRY_DISTANCE)
        start, stop = get_entry_bounds(X, row)
        # The scattered stores below would each wait for a cache miss.
        prefetch_range(buckets.columns, X.indptr[row], stop - start)
        prefetch_range(buckets.terms, X.indptr[row], stop - start)
        for k in range(start, stop):
            if is_out_of_range(X, X.indices[k]):
                return StatusResult(INVALID_STRUCTURE)
            cursors[_hash_column(X.indices[k], buckets.bits)] += 1
    position = X.indptr[bounds[chunk]]
    for bucket in range(bucket_count):
        size = cursors[bucket]
        cursors[bucket] = position
        buckets.starts[chunk * bucket_count + bucket] = position
        position += size
    for row in range(bounds[chunk], bounds[next_chunk]):
        factor = vector[row]
        start, stop = get_entry_bounds(X, row)
        for k in range(start, stop):
            column = X.indices[k]
            bucket = _hash_column(column, buckets.bits)
            position = cursors[bucket]
            cursors[bucket] = position + 1
            buckets.columns[position] = column
            buckets.terms[position] = factor * load_value_or_one(X.values, k)
    return StatusResult(0)


@parallel_kernel
def _sum_buckets(
    task: int,
    next_task: int,
    task_count: int,
    chunk_count: int,
    buckets: _Buckets,
    table_bits: int,
    tables: Pointer,
    cursors: Pointer,
    out: SparseVector,
) -> None:
    """Append the sums of a range of buckets to `out` at `cursors[task]`, and advance that cursor.

    The table maps a column to its position in `out`. A position before the current bucket's first
    marks an empty slot, so the table is cleared only once.
    """
    table = offset_pointer(tables, task << table_bits)
    mask = (1 << table_bits) - 1
    for slot in range(mask + 1):
        table[slot] = -1
    bucket_count = 1 << buckets.bits
    size = cursors[task]
    for bucket in range(task * bucket_count // task_count, next_task * bucket_count // task_count):
        first_position = size
        for cell in range(bucket, chunk_count * bucket_count, bucket_count):
            upcoming = min(cell + bucket_count, chunk_count * bucket_count - 1)
            upcoming_size = buckets.starts[upcoming + 1] - buckets.starts[upcoming]
            prefetch_range(buckets.columns, buckets.starts[upcoming], upcoming_size)
            prefetch_range(buckets.terms, buckets.starts[upcoming], upcoming_size)
            for k in range(buckets.starts[cell], buckets.starts[cell + 1]):
                column = buckets.columns[k]
                # Appending speculatively avoids an unpredictable branch on whether it is new.
                out.indices[size] = column
                out.values[size] = 0.0
                slot = _hash_column(column, buckets.bits + table_bits) & mask
                position = size if table[slot] < first_position else table[slot]
                while out.indices[position] != column:
                    slot = (slot + 1) & mask
                    position = size if table[slot] < first_position else table[slot]
                table[slot] = position
                out.values[position] += buckets.terms[k]
                size += 1 if position == size else 0
    cursors[task] = size


def compute_sparse_rmatvec(
    X: SelectedRows, bounds: np.ndarray, work: int, vector: np.ndarray
) -> SparseVector | None:
    """Return the float64 Xᵀ·vector with distinct indices, or None if a column is out of range.

    `bounds` partitions the rows into chunks that fit in cache.
    """
    config = get_active_config()
    nnz = int(X.indptr[-1])
    chunk_count = bounds.size - 1
    bucket_bits = min(nnz // ENTRIES_PER_BUCKET, MAX_BUCKETS - 1).bit_length()
    bucket_count = 1 << bucket_bits
    # One allocation: malloc would return several smaller ones to the system after each call, and
    # their page faults would cost as much as the kernels.
    memory = np.empty(nnz * (16 + 2 * X.indices.itemsize), np.uint8)
    values = memory[: 16 * nnz].view(np.float64)
    indices = memory[16 * nnz :].view(X.indices.dtype)
    starts = np.empty(chunk_count * bucket_count + 1, np.int64)
    starts[-1] = nnz
    buckets = _Buckets(bucket_bits, starts, indices[:nnz], values[:nnz])
    sums = SparseVector(indices[nnz:], values[nnz:])
    if config.run_kernel(work, _sort_terms, chunk_count, 1, X, bounds, vector, buckets).status:
        return None

    bucket_sizes = [nnz]
    if bucket_count > 1:
        bucket_sizes = np.diff(starts).reshape(chunk_count, bucket_count).sum(axis=0).tolist()
    task_count = min(config.choose_partition_count(work), bucket_count)
    task_starts = [sum(bucket_sizes[: t * bucket_count // task_count]) for t in range(task_count)]
    cursors = np.array(task_starts, np.int64)
    table_bits = (3 * max(bucket_sizes) // 2).bit_length()  # the load factor is at most 2/3
    tables = np.empty(task_count << table_bits, np.int32 if nnz < 2**31 else np.int64)
    arguments = task_count, chunk_count, buckets, table_bits, tables, cursors, sums
    config.run_kernel(work, _sum_buckets, task_count, 1, *arguments)
    ranges = list(map(slice, task_starts, cursors.tolist()))
    return SparseVector(
        np.concatenate([sums.indices[part] for part in ranges], dtype=np.intp),
        np.concatenate([sums.values[part] for part in ranges]),
    )
