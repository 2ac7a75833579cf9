"""Decides which dtypes and which Python objects are real numbers."""

import numbers
from typing import Any

import numpy as np


def is_extension_number(dtype: Any) -> bool:
    """Whether `dtype` is one that ml_dtypes adds to NumPy, such as bfloat16."""
    return dtype.kind == "V" and isinstance(dtype, np.dtype) and np.can_cast(dtype, np.float32)


def is_real_dtype(dtype: Any) -> bool:
    """Whether a NumPy or pandas dtype holds bools, integers or floats."""
    return dtype.kind in "fiub" or is_extension_number(dtype)


def _is_real_type(item_type: type) -> bool:
    if issubclass(item_type, np.generic):  # np.timedelta64 is a Number, and np.bool_ is not
        return is_real_dtype(np.dtype(item_type))
    return issubclass(item_type, numbers.Number) and not issubclass(item_type, complex)


def find_non_real_item(items: np.ndarray) -> int | None:
    """Return the flat index of the first element of an object array that is not a real number."""
    if all(map(_is_real_type, set(map(type, items.flat)))):
        return None
    return next(index for index, item in enumerate(items.flat) if not _is_real_type(type(item)))


def has_time_values(array: np.ndarray) -> bool:
    """Whether `array` holds datetimes or timedeltas that `astype(float)` would accept."""
    if array.dtype.kind == "O":
        return not {np.datetime64, np.timedelta64}.isdisjoint(map(type, array.flat))
    return array.dtype.kind in "mM"
