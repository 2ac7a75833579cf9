"""Decodes the packed storage formats to SciPy COO arrays of float64."""

import numpy as np
from scipy.sparse import coo_array

from fastlogit._backends.contract import (
    BLOCK_BITS,
    BLOCK_ROWS,
    SLICE_WIDTH,
    SlicedStorage,
    TiledStorage,
)


def _expand_offsets(offsets: np.ndarray) -> np.ndarray:
    """Return the index of the range that contains each element."""
    return np.repeat(np.arange(offsets.size - 1), np.diff(offsets))


def decode_tiles(X: TiledStorage) -> coo_array:
    cells = _expand_offsets(X.cell_starts)
    tiles, blocks = np.divmod(cells, X.n_blocks)
    rows = X.block_starts[blocks] + X.packed_indices % BLOCK_ROWS
    columns = (tiles << X.width_bits) + (X.packed_indices >> BLOCK_BITS)
    unit_stops = X.cell_starts[1:] - np.diff(X.value_starts)
    values = np.ones(cells.size)
    values[np.arange(cells.size) >= unit_stops[cells]] = X.values
    return coo_array((values, (rows, columns)), shape=(X.block_starts[-1], X.n_columns))


def decode_slices(X: SlicedStorage) -> coo_array:
    segments = _expand_offsets(X.entry_starts)
    block_rows = X.row_indices.view(np.uint16)
    rows = X.block_starts[segments // 2] + block_rows
    columns = X.slice_columns.reshape(-1, SLICE_WIDTH).repeat(X.slice_lengths, axis=0).ravel()
    values = np.ones(segments.size)
    values[segments % 2 == 1] = X.values
    is_entry = block_rows < BLOCK_ROWS
    entries = values[is_entry], (rows[is_entry], columns[is_entry])
    return coo_array(entries, shape=(X.block_starts[-1], X.n_columns))
