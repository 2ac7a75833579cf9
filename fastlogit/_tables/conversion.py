"""Converts pandas, Polars and Arrow tables, and dicts, to Arrow tables."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastlogit._tables.records import normalize_value
from fastlogit._tables.schema import check_columns
from fastlogit._validation import frames


def get_column_names(table: Any) -> list[str]:
    """A name that is not a string, such as pandas' default 0, is converted to one."""
    if isinstance(table, Sequence) and all(isinstance(record, Mapping) for record in table):
        names: Any = {name: None for record in table for name in record}
    else:
        names = table if isinstance(table, Mapping) else frames.get_column_names(table)
    if names is None:
        raise TypeError(
            "X must be a pandas, Polars or Arrow table, a dict of columns or a list of dicts, "
            f"got {type(table).__name__}"
        )
    return list(map(str, names))


def _convert_objects(values: Iterable[Any], name: str) -> pa.Array:
    """Text can hold any mix of types, and the kernels read it as the same values."""
    normalized = (
        value if isinstance(value, datetime.datetime) else normalize_value(value, name)
        for value in values
    )
    return pa.array([None if value is None else str(value) for value in normalized], pa.string())


def _convert_column(values: Any, name: str) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(
            f"column {name!r} must be a sequence, got {values!r:.80}; pass one record as [record]"
        )
    is_object = getattr(values, "dtype", np.dtype(object)) == np.dtype(object)
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return _convert_objects(values, name)
    # Arrow would widen float32 objects, and a mix of floats and integers, inexactly.
    is_inexact = is_object and pa.types.is_floating(array.type)
    return _convert_objects(values, name) if is_inexact else array


def convert_to_arrow(table: Any, names: Sequence[str]) -> pa.Table:
    """Return the columns `names`. The others are not read, and may have any type."""
    available = get_column_names(table)
    check_columns(available, names, "X")
    positions = {name: position for position, name in enumerate(available)}
    if isinstance(table, Sequence):
        required = set(names)
        for row, record in enumerate(table):
            if not record.keys() >= required:
                check_columns(list(record), names, f"record {row}")
        columns = [[record[name] for record in table] for name in names]
    elif isinstance(table, Mapping):
        all_columns = list(table.values())
        columns = [all_columns[positions[name]] for name in names]
    elif frames.is_pandas_frame(table):
        columns = [table.iloc[:, positions[name]] for name in names]
    else:
        columns = [table[name] for name in names]
    return pa.table(list(map(_convert_column, columns, names)), names=list(names))
