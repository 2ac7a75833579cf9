"""Encodes Arrow tables, by reading their buffers in place.

`pyarrow.array`, `pyarrow.scalar` and `to_numpy` import pandas, so this module avoids them.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer, from_bits, offset_pointer, to_bits
from fastlogit._tables import cells
from fastlogit._tables.intrinsics import cast_pointer, int64
from fastlogit._tables.plan import (
    ENTRY_COUNT,
    INVALID_INDEX,
    NUMERIC_COUNT,
    SEED,
    TERM_COUNT,
    Plan,
    create_number_error,
    create_plan,
    encode_number,
    finish_row,
    get_descriptor,
)
from fastlogit._tables.rows import EncodedRows
from fastlogit._tables.schema import MAX_FEATURES, NumericColumn, Scaling, Schema

_TEXT, _INTEGER, _FLOAT = range(3)
_TILE_ROWS = 128  # a tile's rows stay in the L1 cache while each column is written
_BATCH_ROWS = 2**17  # bounds the copies that conversions make
_CELL_WORK = 8  # in matrix entries


class ColumnTypeError(TypeError, ValueError):
    """In a file, a column's type is invalid input like any other."""

    def __str__(self) -> str:
        name, arrow_type = self.args
        return (
            f"column {name!r} has type {arrow_type}, expected text, numbers, booleans or dates; "
            "convert it or drop it"
        )


class _ColumnView(NamedTuple):
    """Addresses of a column's buffers, with 0 for one that it lacks."""

    kind: int
    validity: int
    validity_offset: int  # in bits
    data: int
    data_size: int = 0
    text_offsets: int = 0
    dictionary_indices: int = 0


_VIEW_SIZE = len(_ColumnView._fields)


@inline
def _load_view(views: Pointer, term: int) -> _ColumnView:
    """Into registers: through the pointer, every store to a row would force a reload."""
    fields = offset_pointer(views, term * _VIEW_SIZE)
    return _ColumnView(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6])


@inline
def _is_null(view: _ColumnView, row: int) -> bool:
    if not view.validity:
        return False
    bit = view.validity_offset + row
    return not (cast_pointer(view.validity, np.uint8)[bit >> 3] >> (bit & 7)) & 1


@inline
def _locate_text(view: _ColumnView, row: int) -> tuple[int, int]:
    if view.dictionary_indices:
        row = cast_pointer(view.dictionary_indices, np.int32)[row]
    offsets = cast_pointer(view.text_offsets, np.int32)
    return int64(offsets[row]), int64(offsets[row + 1])


@inline
def _read_number(view: _ColumnView, row: int) -> tuple[float, bool]:
    if view.kind == _TEXT:
        if _is_null(view, row):
            return math.nan, True
        start, stop = _locate_text(view, row)
        return cells.parse_number(cast_pointer(view.data, np.uint8), start, stop, view.data_size)
    bits = cast_pointer(view.data, np.int64)[row]
    if view.kind == _INTEGER:
        bits = to_bits(float(bits))
    # A null sets every bit, which gives NaN. A branch here would be unpredictable.
    return from_bits(0.0, bits | -int64(_is_null(view, row))), True


@inline
def _hash_cell(view: _ColumnView, row: int, seed: int) -> int:
    if _is_null(view, row):
        return seed
    if view.kind == _TEXT:
        start, stop = _locate_text(view, row)
        return cells.hash_text(cast_pointer(view.data, np.uint8), start, stop, seed)
    if view.kind == _INTEGER:
        return cells.hash_integer(cast_pointer(view.data, np.int64)[row], seed)
    return cells.hash_float(cast_pointer(view.data, np.float64)[row], seed)


@parallel_kernel
def _encode_tiles(
    start: int,
    stop: int,
    views: Pointer,
    layout: Pointer,
    constants: Pointer,
    indices: Pointer,
    values: Pointer,
) -> None:
    entry_count = layout[ENTRY_COUNT]
    for tile_start in range(start, stop, _TILE_ROWS):
        tile_stop = min(tile_start + _TILE_ROWS, stop)
        for term in range(layout[NUMERIC_COUNT]):
            view = _load_view(views, term)
            descriptor = get_descriptor(layout, term)
            for row in range(tile_start, tile_stop):
                row_indices = offset_pointer(indices, row * entry_count)
                row_values = offset_pointer(values, row * entry_count)
                value, is_valid = _read_number(view, row)
                feature = encode_number(value, descriptor, constants, row_indices, row_values)
                row_indices[term] = feature if is_valid else INVALID_INDEX
        for term in range(layout[NUMERIC_COUNT], layout[TERM_COUNT]):
            view = _load_view(views, term)
            seed = get_descriptor(layout, term)[SEED]
            for row in range(tile_start, tile_stop):
                indices[row * entry_count + term] = _hash_cell(view, row, seed)
        for row in range(tile_start, tile_stop):
            finish_row(layout, offset_pointer(indices, row * entry_count))


def _is_text_type(arrow_type: pa.DataType) -> bool:
    return str(arrow_type).removeprefix("large_").removesuffix("_view") in ("string", "binary")


def _convert_for_kernel(array: pa.Array, name: str) -> pa.Array:
    """Return text with 32-bit offsets, a dictionary of such text, integers or float64."""
    arrow_type = array.type
    if arrow_type in (pa.string(), pa.binary(), pa.float64()):
        return array
    if pa.types.is_integer(arrow_type):
        return array.cast(pa.string()) if arrow_type == pa.uint64() else array
    if pa.types.is_dictionary(arrow_type):
        if _is_text_type(arrow_type.value_type) and not array.dictionary.null_count:
            return array
        return _decode_dictionary(array, name)
    if _is_text_type(arrow_type):
        return array.cast(pa.binary())
    if pa.types.is_boolean(arrow_type) or pa.types.is_null(arrow_type):
        return array.cast(pa.int64())
    if pa.types.is_floating(arrow_type):
        # The shortest decimal form: float32 0.1 is then the 0.1 that a CSV file of it has.
        return array.cast(pa.float32()).cast(pa.string())
    if pa.types.is_decimal(arrow_type) or pa.types.is_date(arrow_type):
        return array.cast(pa.string())
    raise ColumnTypeError(name, arrow_type)


def _read_primitive(array: pa.Array, dtype: type) -> np.ndarray:
    stored_dtype = np.dtype(str(array.type))
    stored = np.frombuffer(array.buffers()[1], stored_dtype, array.offset + len(array))
    return stored[array.offset :].astype(dtype, copy=False)


def _create_view(array: pa.Array, name: str, owners: list[object]) -> _ColumnView:
    """Append to `owners` what must stay alive while the view is in use."""
    array = _convert_for_kernel(array, name)
    owners.append(array)
    validity = array.buffers()[0].address if array.null_count else 0
    if pa.types.is_primitive(array.type):
        is_float = pa.types.is_floating(array.type)
        numbers = _read_primitive(array, np.float64 if is_float else np.int64)
        owners.append(numbers)
        kind = _FLOAT if is_float else _INTEGER
        return _ColumnView(kind, validity, array.offset, numbers.ctypes.data)
    texts = array
    dictionary_indices = 0
    if pa.types.is_dictionary(array.type):
        texts = _convert_for_kernel(array.dictionary, name)
        positions = _read_primitive(array.indices, np.int32)
        owners += [texts, positions]
        dictionary_indices = positions.ctypes.data
    _, offsets, data = texts.buffers()
    return _ColumnView(
        _TEXT,
        validity,
        array.offset,
        data=0 if data is None else data.address,
        data_size=0 if data is None else data.size,
        text_offsets=0 if offsets is None else offsets.address + 4 * texts.offset,
        dictionary_indices=dictionary_indices,
    )


def _encode_columns(plan: Plan, columns: dict[str, pa.ChunkedArray]) -> EncodedRows:
    """An invalid number has INVALID_INDEX."""
    row_count = len(next(iter(columns.values())))
    rows = EncodedRows.allocate(plan, row_count)
    for start in range(0, row_count, _BATCH_ROWS):
        owners: list[object] = []
        views = {}
        for name, column in columns.items():
            chunks = column.slice(start, _BATCH_ROWS).chunks
            if len(chunks) > 1:  # Arrow cannot always unify their dictionaries
                chunks = [pa.concat_arrays([_decode_dictionary(chunk, name) for chunk in chunks])]
            views[name] = _create_view(chunks[0], name, owners)
        indices = rows.indices[start : start + _BATCH_ROWS]
        get_active_config().run_kernel(
            _CELL_WORK * indices.size,
            _encode_tiles,
            len(indices),
            _TILE_ROWS,
            np.array([views[name] for name in plan.schema.term_names], np.int64),
            plan.layout,
            plan.constants,
            indices,
            rows.values[start : start + _BATCH_ROWS],
        )
    return rows


def _decode_dictionary(array: pa.Array, name: str) -> pa.Array:
    if not pa.types.is_dictionary(array.type):
        return array
    return _convert_for_kernel(array.dictionary, name).take(array.indices)


def encode_table(
    plan: Plan, table: pa.Table, format_location: Callable[[int], str] = "row {}".format
) -> EncodedRows:
    """`table` has each of the schema's columns once. `format_location` names a row in errors."""
    schema = plan.schema
    rows = _encode_columns(plan, {name: table[name] for name in schema.column_names})
    if rows.indices.min(initial=0) == INVALID_INDEX:
        row, term = np.argwhere(rows.indices == INVALID_INDEX)[0].tolist()
        name = schema.term_names[term]
        raise create_number_error(format_location(row), name, table[name][row].as_py())
    return rows


def convert_to_text(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Return strings that have the same features as the cells."""
    try:
        chunks = [_decode_dictionary(chunk, name).cast(pa.string()) for chunk in column.chunks]
    except pa.ArrowNotImplementedError:
        raise ColumnTypeError(name, column.type) from None
    return pa.chunked_array(chunks, pa.string())


class ParsedNumbers(NamedTuple):
    values: np.ndarray  # NaN if missing or invalid; infinity is clipped to the largest float
    is_invalid: np.ndarray


_IDENTITY = Scaling(False, 0.0, 1.0, -sys.float_info.max, sys.float_info.max)


def parse_numbers(column: pa.ChunkedArray, name: str) -> ParsedNumbers:
    """Read a column as the encoder reads a numeric one."""
    schema = Schema(MAX_FEATURES, numeric=(NumericColumn(name, (), _IDENTITY),))
    rows = _encode_columns(create_plan(schema), {name: column})
    bins = rows.indices[:, 0]
    return ParsedNumbers(np.where(bins > 0, rows.values[:, 1], np.nan), bins == INVALID_INDEX)


def hash_categories(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Return a 31-bit hash of each cell, which is equal for equal categories."""
    schema = Schema(MAX_FEATURES, categorical=(name,))
    return _encode_columns(create_plan(schema), {name: column}).indices[:, 0]
