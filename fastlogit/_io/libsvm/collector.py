"""Parses blocks directly into the arrays of the result."""

import numpy as np
import scipy.sparse as sp

from fastlogit._config import get_active_config
from fastlogit._io.chunks import ParsedRows
from fastlogit._io.libsvm import errors, parser, partitions
from fastlogit._io.libsvm.blocks import Block
from fastlogit._io.libsvm.growing_array import GrowingArray
from fastlogit._io.libsvm.options import ReadOptions
from fastlogit._io.libsvm.sorting import Entries


def compute_indptr(row_lengths: np.ndarray, nnz: int) -> np.ndarray:
    """The running sum of int32 `row_lengths`, in place unless `nnz` needs 64 bits."""
    indptr = row_lengths.astype(np.int64) if nnz > np.iinfo(np.int32).max else row_lengths
    return np.cumsum(indptr, dtype=indptr.dtype, out=indptr)


class RowCollector:
    def __init__(self, options: ReadOptions, *, with_lines: bool, min_width: int = 0) -> None:
        self._options = options
        self._width = options.n_features or min_width
        self._entries = GrowingArray(np.int32), GrowingArray(options.dtype)
        self._sort_scratch = GrowingArray(np.int32), GrowingArray(options.dtype)
        self._row_lengths = GrowingArray(np.int32, initial=(0,))
        # Each with whether it is requested, in the order of `RowOutputs` and `ParsedRows`.
        self._optional_arrays = [
            (GrowingArray(np.float64), options.has_labels),
            (GrowingArray(np.float64), options.has_weights),
            (GrowingArray(np.int64), options.return_qid),
            (GrowingArray(np.int64), with_lines),
        ]

    def add_block(self, block: Block, input_fraction: float | None) -> None:
        """`input_fraction` is the part of the input that this block completes, if known."""
        table = block.partition_table
        line_count = int(table[:, partitions.LINE_COUNT].sum())
        colon_count = int(table[:, partitions.COLON_COUNT].sum())
        row_arrays = [(self._row_lengths, True), *self._optional_arrays]
        row_outputs = (
            array.reserve(line_count if is_requested else 0, input_fraction)
            for array, is_requested in row_arrays
        )
        get_active_config().run_kernel(
            int(table[-1, partitions.END]) // 2,
            parser.parse_partitions,
            len(table),
            1,
            block.text,
            table,
            block.first_line,
            parser.ParserConfig.from_options(self._options),
            parser.RowOutputs(*row_outputs),
            Entries(*(array.reserve(colon_count, input_fraction) for array in self._entries)),
            Entries(*(array.reserve(colon_count, 1) for array in self._sort_scratch)),
        )
        errors.raise_first_error(block, self._options)
        for array, is_requested in row_arrays:
            if is_requested:
                array.commit(table[:, partitions.LINES_BEFORE], table[:, partitions.ROW_COUNT])
        for array in self._entries:
            array.commit(table[:, partitions.COLONS_BEFORE], table[:, partitions.ENTRY_COUNT])
        self._width = max(self._width, int(table[:, partitions.WIDTH].max()))

    def finalize(self) -> ParsedRows:
        columns, values = (array.finalize() for array in self._entries)
        indptr = compute_indptr(self._row_lengths.finalize(), len(values))
        X = sp.csr_array((values, columns, indptr), shape=(len(indptr) - 1, self._width))
        X.has_canonical_format = True
        y, weight, qid, lines = (
            array.finalize() if is_requested else None
            for array, is_requested in self._optional_arrays
        )
        return ParsedRows(X, y, weight, qid, lines)
