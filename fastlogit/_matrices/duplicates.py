"""Sums the duplicate entries of a row as it is read.

Duplicates would make sums of squared entries wrong, and only an unsorted row can have any. Each
task merges such rows in a private workspace, which avoids a sorted copy of the whole matrix.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import Pointer, is_not_null, offset_pointer
from fastlogit._matrices.inputs import CsrArrays

BUCKETS_PER_ENTRY = 4


class Workspace(NamedTuple):
    """Space for one row in each task, where a task processes `grain_size` blocks."""

    grain_size: int
    max_row_length: int
    values: Pointer
    indices: Pointer
    table: Pointer


def make_empty_workspace(X: Any, grain_size: int) -> Workspace:
    """With this workspace, rows are read without merging."""
    return Workspace(
        grain_size, 0, X.data[:0].copy(), X.indices[:0].copy(), np.empty(0, X.indices.dtype)
    )


def make_workspace(X: Any, n_blocks: int, grain_size: int) -> Workspace:
    # indptr has not been validated yet.
    max_row_length = int(np.clip(np.diff(X.indptr).max(), 1, X.indices.size))
    size = -(-n_blocks // grain_size) * max_row_length
    return Workspace(
        grain_size=grain_size,
        max_row_length=max_row_length,
        values=np.empty(size, X.dtype),
        indices=np.empty(size, X.indices.dtype),
        table=np.empty(BUCKETS_PER_ENTRY * size, X.indices.dtype),
    )


@inline
def is_sorted(X: CsrArrays, row: int) -> bool:
    """Whether the row's indices are strictly increasing."""
    has_inversion = False
    for k in range(X.indptr[row] + 1, X.indptr[row + 1]):
        has_inversion |= X.indices[k] <= X.indices[k - 1]
    return not has_inversion


@subroutine
def _merge_duplicates(
    values: Pointer,
    indices: Pointer,
    length: int,
    merged_values: Pointer,
    merged_indices: Pointer,
    table: Pointer,
) -> int:
    """Return the merged row's length. The hash `table` maps a column to its position there."""
    bucket_count = 1
    while 2 * bucket_count <= BUCKETS_PER_ENTRY * length:
        bucket_count *= 2
    for bucket in range(bucket_count):
        table[bucket] = -1
    merged_length = 0
    for k in range(length):
        bucket = (indices[k] * 2654435761 >> 16) & (bucket_count - 1)
        while table[bucket] >= 0 and merged_indices[table[bucket]] != indices[k]:
            bucket = (bucket + 1) & (bucket_count - 1)
        if table[bucket] >= 0:
            merged_values[table[bucket]] += values[k]
        else:
            table[bucket] = merged_length
            merged_values[merged_length] = values[k]
            merged_indices[merged_length] = indices[k]
            merged_length += 1
    return merged_length


@inline
def read_row(
    X: CsrArrays, row: int, workspace: Workspace, first_block: int
) -> tuple[Pointer, Pointer, int]:
    """Return the values, indices and length of a valid row, in the task of `first_block`."""
    start = X.indptr[row]
    length = X.indptr[row + 1] - start
    values = offset_pointer(X.values, start)
    indices = offset_pointer(X.indices, start)
    if not is_not_null(workspace.table) or is_sorted(X, row):
        return values, indices, length
    task_offset = first_block // workspace.grain_size * workspace.max_row_length
    merged_values = offset_pointer(workspace.values, task_offset)
    merged_indices = offset_pointer(workspace.indices, task_offset)
    table = offset_pointer(workspace.table, BUCKETS_PER_ENTRY * task_offset)
    length = _merge_duplicates(values, indices, length, merged_values, merged_indices, table)
    return merged_values, merged_indices, length
