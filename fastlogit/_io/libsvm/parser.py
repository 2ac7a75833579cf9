"""Parses lines of the grammar `[label[:weight]] [qid:integer] index:value ... [# comment]`.

A partition always ends with a line end, which stops every scan. On an error, these functions
return its code and the position of its token, from which `errors` builds the message.
"""

import math
from typing import NamedTuple, Self

from numpy import int64, uint64

from fastlogit._io.libsvm.decimals import DIGIT_ZERO, MINUS, parse_float, parse_integer
from fastlogit._io.libsvm.hashing import hash_to_column
from fastlogit._io.libsvm.intrinsics import load_uint64
from fastlogit._io.libsvm.options import ReadOptions
from fastlogit._io.libsvm.partitions import (
    BEGIN,
    COLON,
    COLONS_BEFORE,
    CR,
    END,
    ENTRY_COUNT,
    ERROR_CODE,
    ERROR_POSITION,
    FIELD_COUNT,
    LF,
    LINES_BEFORE,
    MAX_DROPPED_COLUMN,
    ROW_COUNT,
    WIDTH,
    find_next_line,
)
from fastlogit._io.libsvm.sorting import Entries, sort_and_sum_duplicates
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.intrinsics import Pointer, is_not_null, offset_pointer

(
    OK,
    INVALID_LABEL,
    INVALID_WEIGHT,
    INVALID_QID,
    MISSING_QID,
    INVALID_INDEX,
    INVALID_VALUE,
    DUPLICATE_INDEX,
    SUM_OVERFLOW,
    SPREADSHEET_ERROR,
) = range(10)

_SPACE, _TAB, _HASH = b" \t#"
_BOM = uint64(int.from_bytes(b"\xef\xbb\xbf", "little"))
_QID_PREFIX = uint64(int.from_bytes(b"qid:", "little"))
# Spreadsheets export these for a failed formula. As comments, they would drop a row or its end.
_ERROR_VALUES = b"#N/A", b"#DIV/0!", b"#VALUE!", b"#REF!", b"#NAME?", b"#NUM!", b"#NULL!"
_ERROR_WORDS = tuple(uint64(int.from_bytes(value, "little")) for value in _ERROR_VALUES)


class ParserConfig(NamedTuple):
    """ReadOptions, in a form that compiled code accepts."""

    first_index: int
    max_column_count: int
    hashed: bool
    drop_extra_columns: bool
    sum_duplicates: bool

    @classmethod
    def from_options(cls, options: ReadOptions) -> Self:
        return cls(
            options.first_index,
            options.max_column_count,
            options.hashed,
            options.drop_extra_columns,
            options.sum_duplicates or options.hashed,
        )


class RowOutputs(NamedTuple):
    """Arrays with an element for each row. An empty one is not requested, or not in the text."""

    lengths: Pointer
    labels: Pointer
    weights: Pointer
    qids: Pointer
    lines: Pointer


class _ParsedEntries(NamedTuple):
    error: int
    position: int
    entry_count: int
    is_sorted: bool


@inline
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@inline
def _is_row_end(byte: int) -> bool:
    return (byte == LF) | (byte == CR) | (byte == _HASH)


@inline
def _is_token_end(byte: int) -> bool:
    """Not "#": a comment there would turn the Windows C runtime's `1.#INF` into 1."""
    return _is_blank(byte) | (byte == LF) | (byte == CR)


@inline
def _skip_blanks(text: Pointer, position: int) -> int:
    while _is_blank(text[position]):
        position += 1
    return position


@inline
def _offset_entries(entries: Entries, count: int) -> Entries:
    return Entries(offset_pointer(entries.columns, count), offset_pointer(entries.values, count))


@subroutine
def _is_spreadsheet_error(text: Pointer, position: int) -> bool:
    """Whether the token at `position` is one of _ERROR_VALUES, which have under 8 bytes."""
    length = 1
    while length < 7 and not _is_token_end(text[position + length]):
        length += 1
    token = load_uint64(text, position) & ((uint64(1) << uint64(8 * length)) - uint64(1))
    return _is_token_end(text[position + length]) and token in _ERROR_WORDS


@inline
def _parse_row_prefix(
    text: Pointer, position: int, outputs: RowOutputs, row: int
) -> tuple[int, int]:
    """Parse the label, weight and qid. Return an error code and a position."""
    if is_not_null(outputs.labels):
        label, end = parse_float(text, position)
        if not abs(label) < math.inf:
            return INVALID_LABEL, position
        outputs.labels[row] = label
        if is_not_null(outputs.weights):
            weight = 1.0
            if text[end] == COLON:
                weight, end = parse_float(text, end + 1)
                if not (0 <= weight < math.inf and _is_token_end(text[end])):
                    return INVALID_WEIGHT, position
            outputs.weights[row] = weight
        if not _is_token_end(text[end]):
            return INVALID_LABEL, position
        position = _skip_blanks(text, end)
    if load_uint64(text, position) & uint64(0xFFFFFFFF) != _QID_PREFIX:
        return MISSING_QID if is_not_null(outputs.qids) else OK, position
    qid, end, is_valid = parse_integer(text, position + 4)
    fits_int64 = (int64(qid) >= 0) | (text[position + 4] == MINUS)
    if not (is_valid & _is_token_end(text[end]) & fits_int64):
        return INVALID_QID, position
    if is_not_null(outputs.qids):
        outputs.qids[row] = int64(qid)
    return OK, end


@inline
def _parse_entries(
    text: Pointer, position: int, config: ParserConfig, row: Entries, partition: Pointer
) -> _ParsedEntries:
    columns, values = row
    count = 0
    previous_column = -1
    is_sorted = True
    while True:
        if text[position] < DIGIT_ZERO:
            if _is_row_end(text[position]):
                return _ParsedEntries(OK, position, count, is_sorted)
            if _is_blank(text[position]):
                position += 1
                continue
        token_start = position
        index, position, is_valid = parse_integer(text, position)
        if not is_valid or text[position] != COLON:
            return _ParsedEntries(INVALID_INDEX, token_start, count, is_sorted)
        digit = text[position + 1] - DIGIT_ZERO
        if text[position + 2] == _SPACE and 0 <= digit <= 9:  # one-hot features and small counts
            values[count] = digit
            position += 3
        else:
            values[count], position = parse_float(text, position + 1)
            if not abs(values[count]) < math.inf:  # as stored, since float32 overflows sooner
                return _ParsedEntries(INVALID_VALUE, token_start, count, is_sorted)
            if text[position] == _SPACE:
                position += 1
            elif not _is_token_end(text[position]):
                return _ParsedEntries(INVALID_VALUE, token_start, count, is_sorted)
        if config.hashed:
            column = hash_to_column(index, uint64(config.max_column_count))
        else:
            column = index - uint64(config.first_index)
        if column < uint64(config.max_column_count):
            columns[count] = column
            is_sorted &= columns[count] > previous_column
            previous_column = columns[count]
            count += 1
        elif not config.drop_extra_columns or int64(index) < config.first_index:
            return _ParsedEntries(INVALID_INDEX, token_start, count, is_sorted)
        else:
            partition[MAX_DROPPED_COLUMN] = max(partition[MAX_DROPPED_COLUMN], int64(column))


@subroutine
def _canonicalize_row(
    row: Entries, scratch: Entries, count: int, config: ParserConfig
) -> tuple[int, int]:
    """Return an error code and the number of distinct columns."""
    distinct_count = sort_and_sum_duplicates(row, scratch, count)
    if distinct_count < count:
        if not config.sum_duplicates:
            return DUPLICATE_INDEX, count
        for index in range(distinct_count):
            if not abs(row.values[index]) < math.inf:
                return SUM_OVERFLOW, count
    return OK, distinct_count


@parallel_kernel
def parse_partitions(
    start: int,
    stop: int,
    text: Pointer,
    table: Pointer,
    first_line: int,
    config: ParserConfig,
    outputs: RowOutputs,
    entries: Entries,
    scratch: Entries,
) -> None:
    """A partition's output starts as if every earlier line were a row, and every colon an entry."""
    for index in range(start, stop):
        partition = offset_pointer(table, index * FIELD_COUNT)
        position = partition[BEGIN]
        end = partition[END]
        row = partition[LINES_BEFORE]
        entry = partition[COLONS_BEFORE]
        row_scratch = _offset_entries(scratch, entry)
        line = first_line + row
        width = 0
        error = OK
        while position < end:
            # On any line, as `cat` concatenates files.
            if load_uint64(text, position) & uint64(0xFFFFFF) == _BOM:
                position += 3
            position = _skip_blanks(text, position)
            if not _is_row_end(text[position]):
                error, entries_start = _parse_row_prefix(text, position, outputs, row)
                if error:
                    position = entries_start
                    break
                row_entries = _offset_entries(entries, entry)
                error, position, count, is_sorted = _parse_entries(
                    text, entries_start, config, row_entries, partition
                )
                if error:
                    break
                if not is_sorted:
                    error, count = _canonicalize_row(row_entries, row_scratch, count, config)
                    if error:
                        position = entries_start
                        break
                if count:
                    width = max(width, row_entries.columns[count - 1] + 1)
                if is_not_null(outputs.lines):
                    outputs.lines[row] = line
                outputs.lengths[row] = count
                row += 1
                entry += count
            if text[position] == _HASH and _is_spreadsheet_error(text, position):
                error = SPREADSHEET_ERROR
                break
            position = position + 1 if text[position] == LF else find_next_line(text, position, end)
            line += 1
        partition[ROW_COUNT] = row - partition[LINES_BEFORE]
        partition[ENTRY_COUNT] = entry - partition[COLONS_BEFORE]
        partition[WIDTH] = width
        partition[ERROR_CODE] = error
        partition[ERROR_POSITION] = position
