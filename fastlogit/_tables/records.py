"""Encodes records, which are mappings from column names to Python values, without PyArrow."""

import datetime
import decimal
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fastlogit._jit.decorators import gil_kernel, inline, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    allocate_stack_int32,
    allocate_stack_int64,
    offset_pointer,
)
from fastlogit._tables import cells, intrinsics
from fastlogit._tables.intrinsics import cast_pointer, int64
from fastlogit._tables.plan import (
    ENTRY_COUNT,
    NUMERIC_COUNT,
    SEED,
    TERM_COUNT,
    Plan,
    create_number_error,
    encode_number,
    finish_row,
    get_cross_terms,
    get_descriptor,
)
from fastlogit._tables.rows import EncodedRows
from fastlogit._tables.schema import check_columns

Record = Mapping[str, Any]
Value = str | int | float | None

SUCCESS = -1
# The kernels compare an object's type with these addresses, which differ between processes.
TYPE_ADDRESSES = np.array([id(str), id(int), id(bool), id(float), id(type(None))])
_STR, _INT, _BOOL, _FLOAT, _NONE = range(5)
_TYPE_WORD = object.__basicsize__ // 8 - 1  # `ob_type` ends an object's header


@inline
def _get_type(value: int) -> int:
    return cast_pointer(value, np.int64)[_TYPE_WORD]


@subroutine
def encode_fields(
    fields: int,
    types: Pointer,
    layout: Pointer,
    constants: Pointer,
    indices: Pointer,
    values: Pointer,
) -> int:
    """`fields` is the address of a tuple with a value for each term.

    Return SUCCESS, or the first term whose value is invalid or needs `normalize_value`.
    """
    size = allocate_stack_int64(1)
    overflow = allocate_stack_int32(1)
    for term in range(layout[TERM_COUNT]):
        field = intrinsics.get_tuple_item(fields, term)
        field_type = _get_type(field)
        descriptor = get_descriptor(layout, term)
        seed = descriptor[SEED]
        is_numeric = term < layout[NUMERIC_COUNT]
        number = math.nan
        if field_type == types[_STR]:
            address = intrinsics.get_utf8_address(field, size)
            if not address:
                intrinsics.clear_error()
                return term
            text = cast_pointer(address, np.uint8)
            if not is_numeric:
                indices[term] = cells.hash_text(text, int64(0), size[0], seed)
                continue
            number, is_valid = cells.parse_number(text, int64(0), size[0], size[0])
            if not is_valid:
                return term
        elif field_type == types[_INT] or field_type == types[_BOOL]:
            integer = intrinsics.get_integer(field, overflow)
            if overflow[0]:
                return term
            if not is_numeric:
                indices[term] = cells.hash_integer(integer, seed)
                continue
            number = float(integer)
        elif field_type == types[_FLOAT]:
            number = intrinsics.get_float(field)
        elif field_type != types[_NONE]:
            return term
        if is_numeric:
            indices[term] = encode_number(number, descriptor, constants, indices, values)
        else:
            indices[term] = cells.hash_float(number, seed)
    finish_row(layout, indices)
    return SUCCESS


@gil_kernel
def _encode_row(
    fields: int,
    row: int,
    types: Pointer,
    layout: Pointer,
    constants: Pointer,
    indices: Pointer,
    values: Pointer,
) -> int:
    start = row * layout[ENTRY_COUNT]
    row_indices = offset_pointer(indices, start)
    row_values = offset_pointer(values, start)
    return encode_fields(fields, types, layout, constants, row_indices, row_values)


def normalize_value(value: Any, name: str) -> Value:
    """Convert to a type that the kernels read, as `columns` converts the Arrow types."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # of pandas
        return None
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value) if abs(int(value)) < 2**63 else str(int(value))
    if isinstance(value, float):
        return float(value)
    if isinstance(value, np.floating):
        return float(str(np.float32(value) if value.itemsize < 4 else value))
    if isinstance(value, bytes | str):
        try:
            return (value if isinstance(value, bytes) else value.encode()).decode()
        except UnicodeError:
            raise ValueError(f"column {name!r} has {value!r:.80}, which is not UTF-8") from None
    if isinstance(value, decimal.Decimal) or type(value) is datetime.date:
        return str(value)
    raise TypeError(
        f"column {name!r} has {value!r:.80} of type {type(value).__name__}, expected text, "
        "a number, a boolean, a date or None"
    )


class RecordEncoder:
    """It is immutable, so threads may share it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        names = plan.schema.term_names
        # One more name makes `itemgetter` return a tuple even for a single term.
        self.get_fields: Callable[[Record], tuple] = operator.itemgetter(*names, names[0])

    def raise_for_record(self, record: Any, location: str) -> NoReturn:
        if hasattr(record, "keys"):
            check_columns(list(record.keys()), self.plan.schema.column_names, location)
        raise TypeError(f"{location} must be a dict of columns, got {type(record).__name__}")

    def _write_row(self, record: Record, rows: EncodedRows, row: int, location: str) -> None:
        plan = self.plan
        try:
            fields = self.get_fields(record)
        except (LookupError, TypeError):
            self.raise_for_record(record, location.format(row))
        arguments = row, TYPE_ADDRESSES, plan.layout, plan.constants, rows.indices, rows.values
        if _encode_row(id(fields), *arguments) == SUCCESS:
            return
        names = plan.schema.term_names
        fields = tuple(map(normalize_value, fields, names))
        if (term := _encode_row(id(fields), *arguments)) != SUCCESS:
            raise create_number_error(location.format(row), names[term], fields[term])

    def encode_all(self, records: Sequence[Record]) -> EncodedRows:
        rows = EncodedRows.allocate(self.plan, len(records))
        for row, record in enumerate(records):
            self._write_row(record, rows, row, "record {}")
        return rows

    def encode_one(self, record: Record) -> EncodedRows:
        rows = EncodedRows.allocate(self.plan, 1)
        self._write_row(record, rows, 0, "the record")
        return rows

    def name_entries(self, record: Record) -> list[str]:
        """Return a name, such as "site=a", for each entry. A column's entries share one name."""
        schema = self.plan.schema
        texts = {name: _format_value(record[name], name) for name in schema.column_names}
        terms = [f"{name}={texts[name]}" for name in schema.term_names]
        crosses = [":".join(terms[term] for term in cross) for cross in get_cross_terms(schema)]
        scaled = [terms[term] for term, column in enumerate(schema.numeric) if column.scaling]
        return terms + crosses + scaled


def _format_value(value: Any, name: str) -> str:
    value = normalize_value(value, name)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value).strip()
    return "missing" if text in cells.MISSING_WORDS else text
