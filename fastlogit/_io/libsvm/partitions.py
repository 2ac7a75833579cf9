"""Partitions a block of text at line ends, one partition a task, and bounds each one's output."""

import numpy as np
from numpy import uint64

from fastlogit._config import get_active_config
from fastlogit._io.libsvm.intrinsics import VECTOR_LENGTH, compare_equal
from fastlogit._jit.bits import count_ones, count_trailing_zeros
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer, offset_pointer

LF, CR, COLON = b"\n\r:"
PARTITION_BYTES = 2**17
PADDING = 2 * VECTOR_LENGTH
"""The number of bytes past the end of a block that the kernels may read."""

# The columns of the partition table. A partition has at most a row a line, and an entry a colon.
BEGIN, END, LINE_COUNT, COLON_COUNT, LINES_BEFORE, COLONS_BEFORE = range(6)
# The parser writes these.
ROW_COUNT, ENTRY_COUNT, WIDTH, ERROR_CODE, ERROR_POSITION, MAX_DROPPED_COLUMN = range(6, 12)
FIELD_COUNT = 12


@inline
def _find_line_ends(text: Pointer, position: int) -> uint64:
    """A mask of the next VECTOR_LENGTH bytes that end a line: LF, or CR with no LF after it."""
    lone_cr = compare_equal(text, position, CR) & ~compare_equal(text, position + 1, LF)
    return compare_equal(text, position, LF) | lone_cr


@inline
def find_next_line(text: Pointer, position: int, limit: int) -> int:
    """The start of the first line after `position`, or `limit` if that comes first."""
    while position < limit:
        line_ends = _find_line_ends(text, position)
        if line_ends:
            return min(position + count_trailing_zeros(line_ends) + 1, limit)
        position += VECTOR_LENGTH
    return limit


@parallel_kernel
def _count_lines_and_colons(
    start: int, stop: int, text: Pointer, size: int, partition_bytes: int, table: Pointer
) -> None:
    for index in range(start, stop):
        # A partition has the lines that start within its bytes, so only one scans a long line.
        limit = min((index + 1) * partition_bytes, size)
        begin = find_next_line(text, index * partition_bytes - 1, limit) if index else 0
        end = find_next_line(text, limit - 1, size) if begin < limit else begin
        line_count = 0
        colon_count = 0
        for position in range(begin, end, VECTOR_LENGTH):
            in_range = ~uint64(0) >> max(position + VECTOR_LENGTH - end, 0)
            line_count += count_ones(_find_line_ends(text, position) & in_range)
            colon_count += count_ones(compare_equal(text, position, COLON) & in_range)
        partition = offset_pointer(table, index * FIELD_COUNT)
        partition[BEGIN] = begin
        partition[END] = end
        partition[LINE_COUNT] = line_count
        partition[COLON_COUNT] = colon_count


def partition_text(text: np.ndarray, size: int) -> np.ndarray:
    """The partition table of `text[:size]`, which must end a line and have PADDING after it."""
    table = np.zeros((-(-size // PARTITION_BYTES), FIELD_COUNT), np.int64)
    get_active_config().run_kernel(
        size // 8, _count_lines_and_colons, len(table), 1, text, size, PARTITION_BYTES, table
    )
    counts = table[:, [LINE_COUNT, COLON_COUNT]]
    table[:, [LINES_BEFORE, COLONS_BEFORE]] = counts.cumsum(axis=0) - counts
    return table
