"""Finds a text file's separator and header, from the columns that it must have."""

import csv
import io
import itertools
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from fastlogit._io.errors import Option, OptionError
from fastlogit._io.tables.options import TableOptions
from fastlogit._tables.schema import check_columns

SEPARATORS = ("\t", ";", "|", ",")  # on a tie the first wins, as the last are common in values
_MAX_HEAD_ROWS = 50
_DEFAULT_NAME = re.compile(r"column_\d+")


class Dialect(NamedTuple):
    separator: str
    column_names: list[str]  # "" for a column that has none
    skipped_lines: int  # the title lines and the header
    has_initial_space: bool  # as in `a, "b"`


class _HeadRow(NamedTuple):
    cells: list[str]
    start_line: int  # the number of lines before it
    stop_line: int


def _parse_head(lines: list[str], separator: str) -> list[_HeadRow]:
    """Return the first rows that are not empty."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows = []
    start_line = 0
    try:
        for cells in itertools.islice(reader, _MAX_HEAD_ROWS):
            cells = [cell.strip() for cell in cells]
            if any(cells):
                rows.append(_HeadRow(cells, start_line, reader.line_num))
            start_line = reader.line_num
    except csv.Error:  # a huge field; PyArrow reads it, or reports it
        pass
    return rows


def _get_usual_width(rows: list[_HeadRow]) -> int:
    widths = sorted(len(row.cells) for row in rows)
    return widths[len(widths) // 2] if widths else 0


def _find_header(
    heads: dict[str, list[_HeadRow]], required: Sequence[str]
) -> tuple[str, _HeadRow, int]:
    """Return the separator and the row that have the most required names, and that number."""
    best_rank = None
    for separator, rows in heads.items():
        usual_width = _get_usual_width(rows)
        for row in rows:
            match_count = len(set(required).intersection(row.cells))
            width = len(row.cells)
            # A title may consist of a required name, and spreadsheets pad it with separators.
            rank = match_count, width == usual_width, sum(map(bool, row.cells)) > 1, width
            if best_rank is None or rank > best_rank:
                best_rank = rank
                best = separator, row, match_count
    return best


def _check_title(rows: list[_HeadRow], header: _HeadRow, source: str) -> None:
    """The rows above the header are skipped, so they must not be data, as after a shuffle."""
    width = len(header.cells)
    above = [row.cells for row in rows[: rows.index(header)] if len(row.cells) == width]
    full_count = sum(sum(map(bool, cells)) > max(2, width / 2) for cells in above)
    if full_count > 1:
        raise ValueError(
            f"{source}, line {header.start_line + 1}: the header follows {full_count} rows of data"
        )


def detect_dialect(
    text: bytes | bytearray, options: TableOptions, required: Sequence[str], source: str
) -> Dialect | None:
    """`text` is the start of the file. Return None if it has no rows."""
    with io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="") as file:
        head_lines = list(itertools.islice(file, 4 * _MAX_HEAD_ROWS))
    separators = SEPARATORS if options.separator is None else [options.separator]
    heads = {separator: _parse_head(head_lines, separator) for separator in separators}
    heads = {separator: rows for separator, rows in heads.items() if rows}
    blank_bytes = "".join([*separators, string.whitespace]).encode()
    if not text.strip(blank_bytes):
        return None
    if not heads:
        raise ValueError(
            f"{source} starts with {_MAX_HEAD_ROWS} empty rows, or with a field of more than "
            f"{csv.field_size_limit()} characters"
        )
    separator, header, match_count = _find_header(heads, required)
    has_header = options.header
    if options.column_names is not None:
        has_header = False
    elif has_header is None:
        has_header = match_count > 0 or not all(map(_DEFAULT_NAME.fullmatch, required))
    if has_header:
        if match_count:
            _check_title(heads[separator], header, source)
        names = header.cells
        skipped_lines = header.stop_line
    else:
        separator = max(heads, key=lambda candidate: _get_usual_width(heads[candidate]))
        width = _get_usual_width(heads[separator])
        names = list(options.column_names or (f"column_{index + 1}" for index in range(width)))
        skipped_lines = 0
    try:
        check_columns(names, required, source)
    except ValueError as error:
        if match_count or not has_header:
            raise
        raise OptionError(
            f"{error}. If these are values, pass ",
            Option("header", False),
            " or ",
            Option("column_names"),
            "; if they are not split correctly, pass ",
            Option("separator"),
        ) from None
    first_row = head_lines[header.start_line]
    has_initial_space = first_row.count(f"{separator} ") >= len(names) - 1 > 0
    return Dialect(separator, names, skipped_lines, has_initial_space)
