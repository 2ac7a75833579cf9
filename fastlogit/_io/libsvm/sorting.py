"""Sorts one row's entries by column, with no branch that depends on their order."""

from typing import NamedTuple

from fastlogit._io.libsvm.intrinsics import VECTOR_LENGTH, compare_less
from fastlogit._io.libsvm.options import MAX_FEATURES
from fastlogit._jit.bits import count_ones
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import Pointer, allocate_stack_like


class Entries(NamedTuple):
    columns: Pointer
    values: Pointer


@inline
def _sort_run(source: Entries, target: Entries, start: int, stop: int) -> None:
    """A stable rank sort of at most VECTOR_LENGTH entries."""
    columns, values = source
    padded = allocate_stack_like(VECTOR_LENGTH, columns)
    tie_counts = allocate_stack_like(VECTOR_LENGTH, columns)
    for lane in range(VECTOR_LENGTH):
        padded[lane] = columns[start + lane] if start + lane < stop else MAX_FEATURES
        tie_counts[lane] = 0
    for index in range(start, stop):
        rank = count_ones(compare_less(padded, 0, columns[index]))
        target_index = start + rank + tie_counts[rank]
        tie_counts[rank] += 1
        target.columns[target_index] = columns[index]
        target.values[target_index] = values[index]


@inline
def _merge_runs(source: Entries, target: Entries, start: int, middle: int, stop: int) -> None:
    columns, values = source
    left = start
    right = middle
    for target_index in range(start, stop):
        takes_left = right == stop or (left < middle) & (columns[left] <= columns[right])
        index = left if takes_left else right
        target.columns[target_index] = columns[index]
        target.values[target_index] = values[index]
        left += int(takes_left)
        right += 1 - int(takes_left)


@subroutine
def sort_and_sum_duplicates(row: Entries, scratch: Entries, count: int) -> int:
    """Return the number of distinct columns. Duplicates are summed in their original order."""
    for start in range(0, count, VECTOR_LENGTH):
        _sort_run(row, scratch, start, min(start + VECTOR_LENGTH, count))
    source = scratch
    target = row
    run_length = VECTOR_LENGTH
    while run_length < count:
        start = 0
        while start < count:
            middle = min(start + run_length, count)
            _merge_runs(source, target, start, middle, min(start + 2 * run_length, count))
            start += 2 * run_length
        source, target = target, source
        run_length *= 2
    distinct_count = 0
    previous_column = -1
    for index in range(count):
        column = source.columns[index]
        value = source.values[index]
        if column == previous_column:
            row.values[distinct_count - 1] += value
        else:
            row.columns[distinct_count] = column
            row.values[distinct_count] = value
            distinct_count += 1
            previous_column = column
    return distinct_count
