"""Checks the column types of pandas, Polars and Arrow objects, and names columns in errors.

Conversion to NumPy turns dates, durations and categories into numbers, so the types are checked
before it. No frame library is imported: its objects can exist only once it is loaded.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlogit._validation.dtypes import find_non_real_item, is_real_dtype


class _NonRealColumn(NamedTuple):
    name: Any  # None for a single column with no name
    description: str
    is_categorical: bool = False


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and isinstance(
        value, tuple(getattr(module, name) for name in class_names)
    )


def is_pandas_frame(value: Any) -> bool:
    """Also true of frames with the same interface, such as Modin's."""
    return hasattr(type(value), "columns") and hasattr(type(value), "iloc")


def get_column_names(value: Any) -> list[Any] | None:
    """Return None unless `value` is a frame."""
    if is_pandas_frame(value) or _is_instance(value, "polars", "DataFrame"):
        return list(value.columns)
    if _is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return value.column_names
    return None


def wrap_like_pandas(result: np.ndarray, value: Any) -> Any:
    """Give `result` the type and labels of `value` if that is a pandas object, as a ufunc does."""
    if not _is_instance(value, "pandas", "DataFrame", "Series", "Index"):
        return result
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.DataFrame):
        return pandas.DataFrame(result, index=value.index, columns=value.columns, copy=False)
    if isinstance(value, pandas.Series):
        return pandas.Series(result, index=value.index, name=value.name, copy=False)
    return pandas.Index(result, name=value.name, copy=False)


def _inspect_pandas_column(name: Any, column: Any) -> Iterator[_NonRealColumn]:
    dtype = column.dtype
    if is_real_dtype(dtype):
        return
    is_categorical = dtype.type is sys.modules["pandas"].CategoricalDtype.type
    if is_categorical or dtype.kind in "mMc":
        yield _NonRealColumn(name, f"dtype {dtype}", is_categorical)
        return
    items = np.asarray(column, dtype=object)  # which may all be numbers, such as Decimals
    if (row := find_non_real_item(items)) is not None:
        yield _NonRealColumn(name, f"{items[row]!r:.80} in row {row}")


def _inspect_polars_column(name: Any, column: Any) -> Iterator[_NonRealColumn]:
    polars = sys.modules["polars"]
    dtype = column.dtype
    while isinstance(dtype, polars.Array):
        dtype = dtype.inner
    if not (dtype.is_numeric() or dtype == polars.Boolean):
        is_categorical = isinstance(dtype, polars.Categorical | polars.Enum)
        yield _NonRealColumn(name, f"dtype {dtype.base_type()}", is_categorical)


def _inspect_arrow_column(name: Any, column: Any) -> Iterator[_NonRealColumn]:
    types = sys.modules["pyarrow"].types
    predicates = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal
    if not any(predicate(column.type) for predicate in predicates):
        yield _NonRealColumn(name, f"dtype {column.type}", types.is_dictionary(column.type))


def _find_non_real_columns(value: Any) -> Iterator[_NonRealColumn]:
    if is_pandas_frame(value):
        dtypes = value.dtypes.tolist()
        if not all(map(is_real_dtype, set(dtypes))):  # selecting each column would be slow
            for index, name in enumerate(value.columns):
                if not is_real_dtype(dtypes[index]):
                    yield from _inspect_pandas_column(name, value.iloc[:, index])
    elif _is_instance(value, "pandas", "Series", "Index", "Categorical"):
        yield from _inspect_pandas_column(getattr(value, "name", None), value)
    elif _is_instance(value, "polars", "DataFrame"):
        for column in value.get_columns():
            yield from _inspect_polars_column(column.name, column)
    elif _is_instance(value, "polars", "Series"):
        yield from _inspect_polars_column(value.name or None, value)
    elif _is_instance(value, "pyarrow", "Table", "RecordBatch"):
        for name, column in zip(value.column_names, value.columns, strict=True):
            yield from _inspect_arrow_column(name, column)
    elif _is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        yield from _inspect_arrow_column(None, value)


def check_real_columns(value: Any, name: str, allow_categorical: bool = False) -> None:
    """Raise a TypeError if `value` is a frame or a single column that does not hold numbers."""
    for column in _find_non_real_columns(value):
        if column.is_categorical and allow_categorical:
            continue
        subject = "it" if column.name is None else f"column {column.name!r}"
        hint = "; one-hot encode it, or cast it if its values are quantities"
        raise TypeError(
            f"{name} must hold real numbers, but {subject} has {column.description}"
            + (hint if column.is_categorical else "")
        )


def add_column_name(error: Exception, name: str, column_names: Sequence[Any] | None) -> None:
    """Turn "X[3, 1] = nan" in the message into "X[3, 1] = nan (column 'age')", for `name` "X".

    The code that finds an invalid value has only the converted array, which has no names.
    """
    element = re.search(rf"\b{name}\[\d+, (\d+)\] = [\w.+-]++(?! \(column )", str(error))
    if element and column_names is not None and int(element[1]) < len(column_names):
        suffix = f" (column {column_names[int(element[1])]!r})"
        error.args = (str(error).replace(element[0], element[0] + suffix, 1),)


def add_column_names(error: ValueError, **arguments: Any) -> None:
    """Call `add_column_name` for each of a function's arguments that is a frame."""
    for name, value in arguments.items():
        add_column_name(error, name, get_column_names(value))
