"""The Numba kernels that convert a CSR matrix to `SlicedStorage` and `TiledStorage`.

`count_entries` measures each block, and `pack_entries` then writes it. An entry's kind is 0 if its
value is 1, and 1 otherwise. Within a block, the entries of one frequent column and one kind form
runs of MAX_RUN_LENGTH entries plus one shorter run. A counting sort orders the runs by length.
"""

from typing import NamedTuple

from fastlogit._backends.contract import (
    BLOCK_BITS,
    BLOCK_ROWS,
    MAX_RUN_LENGTH,
    SLICE_WIDTH,
    SlicedStorage,
    StatusResult,
    TiledStorage,
)
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    allocate_stack_int32,
    allocate_stack_int64,
    allocate_stack_like,
    is_not_null,
    offset_pointer,
    prefetch,
)
from fastlogit._matrices.duplicates import Workspace, read_row
from fastlogit._matrices.inputs import CsrArrays
from fastlogit._matrices.packing import HAS_DUPLICATES, NEEDS_FLOAT64, check_row, classify_values

# The int32 fields of a cursor, which tracks one column and kind while a block is written.
_POSITION = 0  # of the next entry, in its segment
_REMAINING = 1  # the entries that the current run still takes
_NEXT_RUN = 2  # the index of the next run of MAX_RUN_LENGTH entries
CURSOR_SIZE = 3

_BUFFER_SIZE = 256
_SLOT_GROUP_SIZE = 128
_MAX_CACHED_SLOTS = 1 << 17
_HISTOGRAM_SIZE = MAX_RUN_LENGTH + 1


class PackingPlan(NamedTuple):
    block_starts: Pointer
    column_slots: Pointer  # 1 + a frequent column's index, or 0; absent if no column is frequent
    slot_count: int  # including slot 0
    width_bits: int
    n_tiles: int


class EntryCounts(NamedTuple):
    """The outputs of `count_entries`."""

    by_slot: Pointer  # uint16, of shape (blocks, kinds, slots); slot 0 is meaningless
    by_tile: Pointer  # of shape (blocks, tiles, kinds)
    slice_counts: Pointer  # of shape (blocks, kinds)
    segment_sizes: Pointer  # of shape (blocks, kinds), including the padding


class _EntryBuffer(NamedTuple):
    """Frequent entries that are waiting to be written."""

    cursor_offsets: Pointer
    rows: Pointer
    values: Pointer


@inline
def _get_kind(value: float) -> int:
    return 0 if value == 1 else 1


@inline
def _get_slot(plan: PackingPlan, column: int) -> int:
    return plan.column_slots[column] if is_not_null(plan.column_slots) else 0


@inline
def _prefetch_next_slots(X: CsrArrays, plan: PackingPlan, row: int) -> None:
    """Prefetch for as many entries after a valid row as it has."""
    if is_not_null(plan.column_slots) and X.n_columns > _MAX_CACHED_SLOTS:
        stop = X.indptr[row + 1]
        for k in range(stop, min(2 * stop - X.indptr[row], X.nnz)):
            prefetch(plan.column_slots, X.indices[k])


@subroutine
def _count_runs(counts: Pointer, slot_count: int, histogram: Pointer) -> None:
    """Write the number of runs of each length from 1, for the entry counts of a segment."""
    for length in range(_HISTOGRAM_SIZE):
        histogram[length] = 0
    full_run_count = 0
    for slot in range(1, slot_count):
        full_run_count += counts[slot] // MAX_RUN_LENGTH
    # Groups of zeros are skipped. Testing each count would mispredict.
    for start in range(1, slot_count, _SLOT_GROUP_SIZE):
        stop = min(start + _SLOT_GROUP_SIZE, slot_count)
        has_entries = False
        for slot in range(start, stop):
            has_entries |= counts[slot] != 0
        if has_entries:
            for slot in range(start, stop):
                histogram[counts[slot] % MAX_RUN_LENGTH] += 1
    histogram[MAX_RUN_LENGTH] = full_run_count


@inline
def _count_slices(run_count: int) -> int:
    return (run_count + SLICE_WIDTH - 1) // SLICE_WIDTH


@parallel_kernel(result_class=StatusResult)
def count_entries(
    first_block: int,
    stop_block: int,
    workspace: Workspace,
    X: CsrArrays,
    plan: PackingPlan,
    out: EntryCounts,
) -> StatusResult:
    """Validate the rows, and count the entries of each block."""
    histogram = allocate_stack_int64(_HISTOGRAM_SIZE)
    has_frequent = plan.slot_count > 1
    has_rare = plan.slot_count <= X.n_columns
    status = 0
    for block in range(first_block, stop_block):
        by_slot = offset_pointer(out.by_slot, 2 * block * plan.slot_count)
        by_tile = offset_pointer(out.by_tile, 2 * block * plan.n_tiles)
        for index in range(2 * plan.slot_count):
            by_slot[index] = 0
        for index in range(2 * plan.n_tiles):
            by_tile[index] = 0
        first_row = plan.block_starts[block]
        stop_row = plan.block_starts[block + 1]
        for row in range(first_row, stop_row):
            error = check_row(X, row, workspace)
            if error:
                return StatusResult(error)
            _prefetch_next_slots(X, plan, row)
            values, indices, length = read_row(X, row, workspace, first_block)
            if length < X.indptr[row + 1] - X.indptr[row]:
                status |= HAS_DUPLICATES | classify_values(values, 0, length)
            for k in range(length):  # with no data-dependent branch
                column = indices[k]
                slot = _get_slot(plan, column)
                kind = _get_kind(values[k])
                if has_frequent:
                    by_slot[kind * plan.slot_count + slot] += 1
                if has_rare:
                    by_tile[2 * (column >> plan.width_bits) + kind] += 1 if slot == 0 else 0
        if not status & NEEDS_FLOAT64:
            status |= classify_values(X.values, X.indptr[first_row], X.indptr[stop_row])
        for kind in range(2):
            _count_runs(offset_pointer(by_slot, kind * plan.slot_count), plan.slot_count, histogram)
            run_count = size = 0
            for length in range(MAX_RUN_LENGTH, 0, -1):
                first_slice = _count_slices(run_count)
                run_count += histogram[length]
                size += (_count_slices(run_count) - first_slice) * length * SLICE_WIDTH
            out.slice_counts[2 * block + kind] = _count_slices(run_count)
            out.segment_sizes[2 * block + kind] = size
    return StatusResult(status)


@subroutine
def _assign_runs(
    counts: Pointer,
    slot_count: int,
    slice_lengths: Pointer,
    slice_columns: Pointer,
    cursors: Pointer,
) -> None:
    """Write a segment's slice lengths and columns, and point each cursor at its short run."""
    histogram = allocate_stack_int64(_HISTOGRAM_SIZE)
    _count_runs(counts, slot_count, histogram)
    # For each length: the next free run, and the position of the slice that contains it.
    next_runs = allocate_stack_int64(_HISTOGRAM_SIZE)
    positions = allocate_stack_int64(_HISTOGRAM_SIZE)
    run_count = size = last_position = 0
    for length in range(MAX_RUN_LENGTH, 0, -1):
        next_runs[length] = run_count
        positions[length] = last_position if run_count % SLICE_WIDTH else size
        first_slice = _count_slices(run_count)
        run_count += histogram[length]
        for slice_index in range(first_slice, _count_slices(run_count)):
            slice_lengths[slice_index] = length
            last_position = size
            size += length * SLICE_WIDTH
    next_full_run = 0
    for slot in range(1, slot_count):
        if counts[slot] == 0:
            continue
        length = counts[slot] % MAX_RUN_LENGTH
        cursor = offset_pointer(cursors, CURSOR_SIZE * slot)
        cursor[_REMAINING] = length
        cursor[_NEXT_RUN] = next_full_run
        for _ in range(counts[slot] // MAX_RUN_LENGTH):
            slice_columns[next_full_run] = slot - 1
            next_full_run += 1
        if length:
            run = next_runs[length]
            next_runs[length] = run + 1
            slice_columns[run] = slot - 1
            cursor[_POSITION] = positions[length] + run % SLICE_WIDTH
            is_last = run % SLICE_WIDTH == SLICE_WIDTH - 1
            slice_size = slice_lengths[run // SLICE_WIDTH] * SLICE_WIDTH
            positions[length] += slice_size if is_last else 0


@inline
def _advance_cursor(cursor: Pointer) -> int:
    """Return the position of the next entry."""
    if cursor[_REMAINING] == 0:
        run = cursor[_NEXT_RUN]
        cursor[_POSITION] = run // SLICE_WIDTH * SLICE_WIDTH * MAX_RUN_LENGTH + run % SLICE_WIDTH
        cursor[_REMAINING] = MAX_RUN_LENGTH
        cursor[_NEXT_RUN] = run + 1
    position = cursor[_POSITION]
    cursor[_POSITION] = position + SLICE_WIDTH
    cursor[_REMAINING] -= 1
    return position


@subroutine
def _pack_frequent(
    buffer: _EntryBuffer, count: int, cursors: Pointer, block: int, out: SlicedStorage
) -> None:
    """Each dependent memory access has its own loop, so that the cache misses overlap."""
    positions = allocate_stack_int64(_BUFFER_SIZE)
    for index in range(count):
        positions[index] = _advance_cursor(offset_pointer(cursors, buffer.cursor_offsets[index]))
    unit_rows = offset_pointer(out.row_indices, out.entry_starts[2 * block])
    other_rows = offset_pointer(out.row_indices, out.entry_starts[2 * block + 1])
    values = offset_pointer(out.values, out.value_starts[block])
    for index in range(count):
        position = positions[index]
        if _get_kind(buffer.values[index]) == 0:
            unit_rows[position] = buffer.rows[index]
        else:
            other_rows[position] = buffer.rows[index]
            values[position] = buffer.values[index]


@inline
def _pack_rare(row: int, column: int, value: float, cursors: Pointer, out: TiledStorage) -> None:
    tile = column >> out.width_bits
    cursor = offset_pointer(cursors, 3 * tile)
    packed_index = (column - (tile << out.width_bits)) << BLOCK_BITS | row
    if _get_kind(value) == 0:
        out.packed_indices[cursor[0]] = packed_index
        cursor[0] += 1
    else:
        out.packed_indices[cursor[1]] = packed_index
        out.values[cursor[2]] = value
        cursor[1] += 1
        cursor[2] += 1


@parallel_kernel
def pack_entries(
    first_block: int,
    stop_block: int,
    workspace: Workspace,
    X: CsrArrays,
    plan: PackingPlan,
    counts_by_slot: Pointer,
    run_cursors: Pointer,
    cell_cursors: Pointer,
    frequent: SlicedStorage,
    rare: TiledStorage,
) -> None:
    """`frequent.row_indices` is viewed as uint16, and its columns are zeroed.

    `run_cursors` has space for each task, kind and slot. `cell_cursors` has three positions for
    each block and tile: that of each kind's next packed index, and that of the next value.
    """
    kind_stride = CURSOR_SIZE * plan.slot_count
    cursors = offset_pointer(run_cursors, first_block // workspace.grain_size * 2 * kind_stride)
    buffer = _EntryBuffer(
        allocate_stack_int32(_BUFFER_SIZE),
        allocate_stack_int32(_BUFFER_SIZE),
        allocate_stack_like(_BUFFER_SIZE, X.values),
    )
    for block in range(first_block, stop_block):
        for kind in range(2):
            segment = 2 * block + kind
            if frequent.slice_starts[segment] < frequent.slice_starts[segment + 1]:
                _assign_runs(
                    offset_pointer(counts_by_slot, segment * plan.slot_count),
                    plan.slot_count,
                    offset_pointer(frequent.slice_lengths, frequent.slice_starts[segment]),
                    offset_pointer(
                        frequent.slice_columns, frequent.slice_starts[segment] * SLICE_WIDTH
                    ),
                    offset_pointer(cursors, kind * kind_stride),
                )
        entry_starts = offset_pointer(frequent.entry_starts, 2 * block)
        frequent_values = offset_pointer(frequent.values, frequent.value_starts[block])
        # Writing the padding everywhere also brings the block into the cache.
        for position in range(entry_starts[0], entry_starts[2]):
            frequent.row_indices[position] = BLOCK_ROWS + position % SLICE_WIDTH
        for position in range(entry_starts[2] - entry_starts[1]):
            frequent_values[position] = 0

        cells = offset_pointer(cell_cursors, 3 * block * plan.n_tiles)
        first_row = plan.block_starts[block]
        count = 0
        for row in range(first_row, plan.block_starts[block + 1]):
            _prefetch_next_slots(X, plan, row)
            values, indices, length = read_row(X, row, workspace, first_block)
            for k in range(length):
                slot = _get_slot(plan, indices[k])
                value = values[k]
                if slot == 0:
                    _pack_rare(row - first_row, indices[k], value, cells, rare)
                    continue
                buffer.cursor_offsets[count] = _get_kind(value) * kind_stride + CURSOR_SIZE * slot
                buffer.rows[count] = row - first_row
                buffer.values[count] = value
                count += 1
                if count == _BUFFER_SIZE:
                    _pack_frequent(buffer, count, cursors, block, frequent)
                    count = 0
        _pack_frequent(buffer, count, cursors, block, frequent)
