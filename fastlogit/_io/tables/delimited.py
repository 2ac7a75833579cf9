"""Parses blocks of CSV or TSV with PyArrow. Every cell stays text: no type is guessed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fastlogit._io.errors import Option, OptionError
from fastlogit._io.tables import text_blocks
from fastlogit._io.tables.batches import Batch, PendingBatch
from fastlogit._io.tables.dialect import Dialect, detect_dialect
from fastlogit._io.tables.options import TableOptions
from fastlogit._io.tables.text_blocks import MAX_ROW_BYTES, QUOTE, TextBlock

_DECIMAL_COMMA = r"^(\s*[-+]?\d*),(\d+([eE][-+]?\d+)?\s*)$"


def _check_utf8(block: TextBlock, source: str) -> None:
    try:
        if not block.text.isascii():
            block.text.decode()
    except UnicodeDecodeError as error:
        line = block.first_line + block.text.count(block.newline, 0, error.start)
        raise text_blocks.create_encoding_error(f"{source}, line {line}", "utf-8", error) from None


def _get_offsets(texts: pa.StringArray) -> np.ndarray:
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)


def _find_empty_rows(columns: list[pa.StringArray]) -> np.ndarray:
    rows = np.arange(len(columns[0]))
    for column in columns:
        offsets = _get_offsets(column)
        rows = rows[offsets[rows + 1] == offsets[rows]]
        if not rows.size:
            break
    return rows


def _count_line_breaks(columns: list[pa.StringArray], newline: bytes) -> np.ndarray:
    """For each row, those inside its cells."""
    counts = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        data = np.frombuffer(column.buffers()[2] or b"", np.uint8)
        counts += np.diff(np.flatnonzero(data == ord(newline)).searchsorted(_get_offsets(column)))
    return counts


def _is_blank(row: Any, dialect: Dialect) -> bool:
    return not row.text.replace(dialect.separator, "").strip()


def _run_parser(
    block: TextBlock, dialect: Dialect, has_quotes: bool, invalid_rows: list[Any]
) -> pa.Table:
    """Append the rows of the wrong width to `invalid_rows`, up to the first that is not blank."""

    def handle_invalid_row(row: Any) -> str:
        if not invalid_rows or _is_blank(invalid_rows[-1], dialect):
            invalid_rows.append(row)
        return "skip"

    names = [str(index) for index in range(len(dialect.column_names))]
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(block.text)),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=MAX_ROW_BYTES, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,  # so that rows can be numbered
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.string()), null_values=[]
        ),
    )


def _ends_inside_quotes(block: TextBlock, last_cell: str) -> bool:
    """PyArrow then puts the rest of the block in the last cell, and reports nothing."""
    return last_cell.endswith(block.newline.decode()) and block.text.endswith(
        QUOTE + last_cell.replace('"', '""').encode()
    )


def _parse_block(block: TextBlock, dialect: Dialect, source: str) -> Batch:
    _check_utf8(block, source)
    has_quotes = QUOTE in block.text
    if has_quotes and dialect.has_initial_space:  # PyArrow would keep such quotes as text
        separator = dialect.separator.encode()
        block = block._replace(text=block.text.replace(separator + b' "', separator + QUOTE))
    invalid_rows: list[Any] = []
    try:
        table = _run_parser(block, dialect, has_quotes, invalid_rows)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{source}, from line {block.first_line}: a quote is not closed, or a row is longer "
            f"than {MAX_ROW_BYTES} bytes ({error})"
        ) from None
    columns = [pa.concat_arrays(column.chunks) for column in table.columns if column.num_chunks]
    columns = columns or [pa.nulls(0, pa.string())] * table.num_columns

    # Each row, valid or not, takes one line and those inside its cells.
    is_valid = np.ones(table.num_rows + len(invalid_rows), bool)
    is_valid[[row.number - 1 for row in invalid_rows]] = False
    line_counts = np.ones(is_valid.size, np.int64)
    if has_quotes and is_valid.size < block.line_count and table.num_rows:
        line_counts[is_valid] += _count_line_breaks(columns, block.newline)
    lines = block.first_line + line_counts.cumsum() - line_counts
    if invalid_rows and not _is_blank(row := invalid_rows[-1], dialect):
        raise OptionError(
            f"{source}, line {lines[row.number - 1]}: the row has {row.actual_columns} fields, "
            f"expected {row.expected_columns}; check its quotes and the ",
            Option("separator", dialect.separator),
            f": {row.text!r:.120}",
        )
    if has_quotes and table.num_rows and _ends_inside_quotes(block, columns[-1][-1].as_py()):
        raise ValueError(f"{source}, line {lines[-1]}: a quote is not closed")
    lines = lines[is_valid]

    if table.num_rows and (empty_rows := _find_empty_rows(columns)).size:
        kept = np.delete(np.arange(table.num_rows), empty_rows)
        selection = pa.Array.from_buffers(pa.int64(), kept.size, [None, pa.py_buffer(kept)])
        columns = [column.take(selection) for column in columns]
        lines = lines[kept]
    table = pa.Table.from_arrays(columns, dialect.column_names)
    return Batch(table, lines, source, "line")


def replace_decimal_commas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    import pyarrow.compute

    return pyarrow.compute.replace_substring_regex(column, _DECIMAL_COMMA, r"\1.\2")


def _skip_lines(block: TextBlock, count: int) -> TextBlock:
    start = 0
    for _ in range(count):
        start = block.text.find(block.newline, start) + 1
    return TextBlock(
        block.text[start:], block.first_line + count, block.line_count - count, block.newline
    )


def read_delimited(
    byte_chunks: Iterable[bytearray],
    get_position: Callable[[], int],
    options: TableOptions,
    required: Sequence[str],
    source: str,
) -> Iterator[PendingBatch]:
    blocks = text_blocks.split_into_blocks(byte_chunks, options.encoding, source)
    for first in blocks:
        _check_utf8(first, source)
        if dialect := detect_dialect(first.text, options, required, source):
            break
    else:
        return
    for block in itertools.chain([_skip_lines(first, dialect.skipped_lines)], blocks):
        if block.text:
            parse = functools.partial(_parse_block, block, dialect, source)
            yield PendingBatch(parse, get_position())
