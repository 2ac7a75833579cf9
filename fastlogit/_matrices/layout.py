"""Selects the storage layout in which passes over a matrix are fastest, and builds it."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogit import _threads
from fastlogit._backends.contract import (
    ABSENT,
    BLOCK_BITS,
    BLOCK_ROWS,
    INVALID_STRUCTURE,
    SLICE_WIDTH,
    CsrStorage,
    SlicedStorage,
    TiledStorage,
)
from fastlogit._config import RuntimeConfig
from fastlogit._matrices import duplicates, hybrid_packing, inputs, native, packing
from fastlogit._matrices.base import MAX_REPRODUCIBLE_THREADS, choose_reproducible_partition_count
from fastlogit._matrices.hybrid import HybridSparseMatrix, choose_partition_count
from fastlogit._matrices.native import NativeMatrix
from fastlogit._validation.checks import FLOAT32, FLOAT64

MIN_PACKED_NNZ = 1 << 16  # a smaller matrix stays in cache in any layout
MAX_SAMPLED_NNZ = 1 << 19
MAX_FREQUENT_COLUMNS = (1 << 16) - 1  # a column's slot is a uint16
MAX_UNSORTED_COLUMNS = 1 << 11  # so few stay in the L1 cache in any order
MAX_CSR_COLUMNS = 1 << 17  # up to this width, CSR is faster than tiles
MAX_TASKS = 64
MIN_BLOCK_NNZ = 1 << 18  # unless more blocks are needed: larger blocks have longer runs
MIN_FREQUENT_COUNT = 16  # a rarer column is not worth an element in each partition's gradient
MIN_MEAN_RUN_LENGTH = 2
MIN_FREQUENT_FRACTION = 0.25  # of the entries
MAX_TILE_WIDTH_BITS = 16
MAX_COMPRESSED_DENSITY = 0.05  # a dense array below this density is converted to CSR


def build_layout(config: RuntimeConfig, X: Any) -> NativeMatrix | HybridSparseMatrix:
    """X is a result of `inputs.validate_features`. Only a dense X may share memory with it."""
    if isinstance(X, np.ndarray):
        X = inputs.as_kernel_array(X)
        if not (config.kernels.USES_PACKED_LAYOUT and _is_mostly_zero(X)):
            return NativeMatrix(native.make_dense_view(X))
        X = _convert_to_csr(config, X)
    X = inputs.as_kernel_csr(X)
    csr_bytes = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    if config.kernels.USES_PACKED_LAYOUT:
        if X.shape[0] * X.shape[1] * X.dtype.itemsize <= csr_bytes:
            inputs.check_structure(X)
            return NativeMatrix(native.make_dense_view(X.toarray()))
        if X.nnz >= MIN_PACKED_NNZ:
            columns = _select_frequent_columns(X)
            if (columns.size or _is_wide(config, X)) and (
                hybrid := _build_hybrid(config, X, columns, csr_bytes)
            ):
                return hybrid
            return _copy_csr(config, X)
    X = inputs.make_canonical_copy(X)
    return NativeMatrix(native.make_csr_view(X.shape[1], X.data, X.indices, X.indptr))


def _is_wide(config: RuntimeConfig, X: Any) -> bool:
    """Whether CSR, with a private gradient for each thread, would cost more than tiles."""
    has_many_threads = config.thread_count > MAX_REPRODUCIBLE_THREADS
    return X.shape[1] > MAX_CSR_COLUMNS or (
        has_many_threads and config.thread_count * X.shape[1] > X.nnz // 16
    )


def _run_validating_pass(
    config: RuntimeConfig, X: Any, kernel: Callable, n_blocks: int, task_count: int, *args: Any
) -> tuple[int, duplicates.Workspace]:
    """Run a kernel that validates the rows. Return its status and later passes' workspace."""
    grain_size = -(-n_blocks // task_count)

    def run_with(workspace: duplicates.Workspace) -> int:
        arguments = workspace, inputs.get_csr_arrays(X), *args
        return config.run_kernel(X.nnz, kernel, n_blocks, grain_size, *arguments).status

    workspace = duplicates.make_empty_workspace(X, grain_size)
    status = run_with(workspace)
    if status & packing.NEEDS_WORKSPACE:
        workspace = duplicates.make_workspace(X, n_blocks, grain_size)
        status = run_with(workspace)
    if status & INVALID_STRUCTURE:
        inputs.raise_structure_error(X)
    if not status & packing.HAS_DUPLICATES:
        workspace = duplicates.make_empty_workspace(X, grain_size)
    return status, workspace


def _copy_csr(config: RuntimeConfig, X: Any) -> NativeMatrix:
    values = np.empty(X.nnz, X.dtype)
    indices = np.empty(X.nnz, X.indices.dtype)
    indptr = X.indptr.copy()
    task_count = config.choose_partition_count(X.nnz)
    arguments = _threads.partition_by_nnz(X.indptr, task_count), values, indices
    status, _ = _run_validating_pass(
        config, X, packing.copy_rows, task_count, task_count, *arguments
    )
    if status & packing.HAS_DUPLICATES:
        X = type(X)((values, indices, indptr), shape=X.shape)
        X.eliminate_zeros()
        values = X.data
        indices = X.indices
        indptr = X.indptr
    values = values if status & packing.NOT_ALL_ONES else ABSENT
    return NativeMatrix(CsrStorage(X.shape[0], X.shape[1], values, indices, indptr))


def _is_mostly_zero(X: np.ndarray) -> bool:
    if X.size < MIN_PACKED_NNZ:
        return False
    sample = X[:: max(1, min(len(X) // 16, X.size // MIN_PACKED_NNZ))]
    return bool(np.count_nonzero(sample) < MAX_COMPRESSED_DENSITY * sample.size)


def _is_mostly_ones(X: Any) -> bool:
    sample = X.data[: X.nnz : X.nnz // 1024 + 1]
    return bool(np.count_nonzero(sample == 1) > sample.size / 2)


def _convert_to_csr(config: RuntimeConfig, X: np.ndarray) -> Any:
    from scipy.sparse import csr_array

    n_rows, n_columns = X.shape
    row_stride, column_stride = (stride // X.itemsize for stride in X.strides)
    source = X.ravel("K"), n_columns, row_stride, column_stride
    indptr = np.zeros(n_rows + 1, np.int64)
    for _ in ("count", "copy"):
        np.cumsum(indptr, out=indptr)
        csr = np.empty(indptr[-1], X.dtype), np.empty(indptr[-1], np.int64), indptr
        config.run_kernel(X.size, packing.compress_dense, n_rows, 64, *source, *csr)
    return csr_array(csr, shape=X.shape)


def _estimate_column_counts(X: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that occur twice in a sample of rows, and their estimated counts in X.

    One occurrence is discounted, since selecting by the sample's counts inflates them.
    """
    n_rows = X.shape[0]
    sampled_nnz = min(MAX_SAMPLED_NNZ, 2 * X.nnz // MIN_FREQUENT_COUNT)
    table_bits = min(X.shape[1] - 1, sampled_nnz).bit_length()
    table = np.zeros((1 << table_bits, 2), X.indices.dtype)
    step = max(1, min(X.nnz // sampled_nnz, n_rows // 32))
    sampled_rows = packing.count_columns(inputs.get_csr_arrays(X), n_rows, step, table_bits, table)
    columns, counts = table[np.flatnonzero(table[:, 1] > 1)].T
    return columns.astype(np.intp), (counts - 1) * (n_rows / max(sampled_rows, 1))


def _select_frequent_columns(X: Any) -> np.ndarray:
    """Return them in order of decreasing count, so that the most frequent share cache lines."""
    n_rows, n_columns = X.shape
    if n_columns <= MAX_UNSORTED_COLUMNS:
        return np.arange(n_columns)
    # Packing visits each frequent column in each block.
    max_count = min(MAX_FREQUENT_COLUMNS, BLOCK_ROWS * X.nnz // n_rows // 2)
    columns, counts = _estimate_column_counts(X)
    order = np.argsort(-counts, kind="stable")[:max_count]
    has_all_columns = n_columns <= min(max_count, X.nnz // MIN_FREQUENT_COUNT)
    if not has_all_columns:
        order = order[counts[order] >= MIN_FREQUENT_COUNT]
    column_count = n_columns if has_all_columns else order.size
    nnz = X.nnz if has_all_columns else counts[order].sum()
    # Short runs are hardly faster than CSR and take longer to pack, but they omit values of 1.
    has_short_runs = nnz < MIN_MEAN_RUN_LENGTH * column_count * n_rows / BLOCK_ROWS
    prefers_csr = has_short_runs and n_columns <= MAX_CSR_COLUMNS and not _is_mostly_ones(X)
    if prefers_csr or nnz < MIN_FREQUENT_FRACTION * X.nnz:
        return columns[:0]
    if not has_all_columns:
        return columns[order]
    is_unsampled = np.ones(n_columns, bool)
    is_unsampled[columns] = False
    return np.concatenate([columns[order], np.flatnonzero(is_unsampled)])


def _partition_into_blocks(indptr: np.ndarray, count: int) -> np.ndarray:
    """Partition the rows by work, and split any block of more than BLOCK_ROWS rows."""
    starts = []
    for start, stop in itertools.pairwise(np.unique(_threads.partition_by_nnz(indptr, count))):
        piece_count = -(-(stop - start) // BLOCK_ROWS)
        starts.append(start + _threads.partition_evenly(stop - start, piece_count)[:-1])
    return np.concatenate([*starts, [len(indptr) - 1]])


def _choose_block_count(config: RuntimeConfig, X: Any, frequent_count: int) -> int:
    """Return a multiple of the partition count, so that the partitions have equal work."""
    n_rows = X.shape[0]
    work = X.nnz + _threads.ROW_WORK * n_rows
    partition_count = choose_partition_count(config, work, frequent_count)
    # The margin leaves few blocks to split.
    min_count = max(1.1 * n_rows / BLOCK_ROWS, min(MAX_TASKS, X.nnz // MIN_BLOCK_NNZ))
    return partition_count * math.ceil(min_count / partition_count)


def _compute_offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate(([0], sizes.cumsum()))


def _plan_packing(
    config: RuntimeConfig, X: Any, columns: np.ndarray
) -> hybrid_packing.PackingPlan | None:
    """Return None if a packed index would not fit in 32 bits."""
    n_columns = X.shape[1]
    # Cells of a few entries cost more than they save. If no frequent columns shrink the matrix,
    # the offsets of the cells and blocks must also fit in the size of indptr.
    max_cells = X.nnz // 16
    if not columns.size:
        max_cells = min(max_cells, max(X.indptr.nbytes // 64 - 1, 1))
    min_tiles = (n_columns >> MAX_TILE_WIDTH_BITS) + 1
    block_count = min(_choose_block_count(config, X, columns.size), max_cells // min_tiles)
    block_starts = _partition_into_blocks(X.indptr, max(block_count, 1))
    n_blocks = len(block_starts) - 1
    # Xᵀ·r needs a tile for each partition.
    target_width = n_columns // (2 * choose_reproducible_partition_count(config, n_columns))
    width_bits = int(np.clip(target_width.bit_length(), 10, MAX_TILE_WIDTH_BITS))
    while (n_tiles := ((n_columns - 1) >> width_bits) + 1) * n_blocks > max(max_cells, n_blocks):
        width_bits += 1
    if width_bits + BLOCK_BITS > 32:
        return None
    column_slots = np.zeros(n_columns if columns.size else 0, np.uint16)
    column_slots[columns] = np.arange(1, columns.size + 1)
    return hybrid_packing.PackingPlan(
        block_starts, column_slots, columns.size + 1, width_bits, n_tiles
    )


def _build_hybrid(
    config: RuntimeConfig, X: Any, columns: np.ndarray, max_bytes: int
) -> HybridSparseMatrix | None:
    """Return None if the result would be larger than `max_bytes`."""
    plan = _plan_packing(config, X, columns)
    if plan is None:
        return None
    # Each task has cursors of 24 bytes for each frequent column.
    max_tasks = max(1, X.nnz // (MIN_FREQUENT_COUNT * plan.slot_count))
    task_count = min(config.choose_partition_count(X.nnz), max_tasks, MAX_TASKS)
    n_blocks = len(plan.block_starts) - 1
    counts = hybrid_packing.EntryCounts(
        by_slot=np.empty((n_blocks, 2, plan.slot_count), np.uint16),
        by_tile=np.empty((n_blocks, plan.n_tiles, 2), np.int64),
        slice_counts=np.empty((n_blocks, 2), np.int64),
        segment_sizes=np.empty((n_blocks, 2), np.int64),
    )
    status, workspace = _run_validating_pass(
        config, X, hybrid_packing.count_entries, n_blocks, task_count, plan, counts
    )
    counts_by_slot, cell_sizes, slice_counts, segment_sizes = counts

    value_dtype = FLOAT64 if status & packing.NEEDS_FLOAT64 and X.dtype == FLOAT64 else FLOAT32
    frequent = SlicedStorage(
        n_columns=columns.size,
        block_starts=plan.block_starts,
        slice_starts=_compute_offsets(slice_counts),
        entry_starts=_compute_offsets(segment_sizes),
        value_starts=_compute_offsets(segment_sizes[:, 1]),
        slice_lengths=np.empty(slice_counts.sum(), np.uint8),
        slice_columns=np.zeros(slice_counts.sum() * SLICE_WIDTH, np.uint16),
        row_indices=np.empty(segment_sizes.sum() // 4, np.int64),
        values=np.empty(segment_sizes[:, 1].sum(), value_dtype),
    )
    cell_sizes = cell_sizes.swapaxes(0, 1)  # cells are stored tile by tile
    segment_starts = _compute_offsets(cell_sizes)
    rare = TiledStorage(
        n_blocks=n_blocks,
        n_columns=X.shape[1],
        width_bits=plan.width_bits,
        values=np.empty(cell_sizes[..., 1].sum(), value_dtype),
        packed_indices=np.empty(segment_starts[-1], np.uint32),
        cell_starts=segment_starts[::2].copy(),
        value_starts=_compute_offsets(cell_sizes[..., 1]),
        block_starts=plan.block_starts,
    )
    matrix = HybridSparseMatrix(columns, frequent, rare, X.dtype)
    if matrix.nbytes > max_bytes:
        return None
    cell_cursors = np.column_stack([segment_starts[:-1].reshape(-1, 2), rare.value_starts[:-1]])
    config.run_kernel(
        X.nnz,
        hybrid_packing.pack_entries,
        n_blocks,
        workspace.grain_size,
        workspace,
        inputs.get_csr_arrays(X),
        plan,
        counts_by_slot,
        np.empty((task_count, 2, plan.slot_count, hybrid_packing.CURSOR_SIZE), np.int32),
        cell_cursors.reshape(plan.n_tiles, n_blocks, 3).swapaxes(0, 1).copy(),
        frequent._replace(row_indices=frequent.row_indices.view(np.uint16)),
        rare,
    )
    return matrix
