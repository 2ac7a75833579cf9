"""Rejects a value so much larger than the rest of its column that they are lost to rounding.

The fill values of climate and raster files, 1e20 or -3.4e38, are examples. A solver would measure
no decrease along that column, and stop far from the optimum.
"""

from typing import Any

import numpy as np

MAX_DYNAMIC_RANGE = 1e13  # a column's maximum magnitude over the median of its other non-zeros
MAX_CHECKED_COLUMNS = 16


def _exceeds_dynamic_range(values: np.ndarray, max_magnitude: float) -> bool:
    """A single small value, such as -1 among nanosecond timestamps, loses no information."""
    magnitudes = np.abs(values)
    others = magnitudes[(magnitudes > 0) & (magnitudes < max_magnitude)]
    if not others.size or max_magnitude <= MAX_DYNAMIC_RANGE * max(float(np.median(others)), 1.0):
        return False
    return bool(np.ptp(values[magnitudes < max_magnitude / MAX_DYNAMIC_RANGE]) > 0)


def check_fill_values(X: Any, weight: np.ndarray, sums_of_squares: np.ndarray) -> None:
    """`sums_of_squares` has an estimate for each column, so ordinary data needs no extra pass."""
    candidates = np.flatnonzero(sums_of_squares > MAX_DYNAMIC_RANGE**2 / 1e4)
    if not candidates.size:
        return
    candidates = candidates[np.argsort(-sums_of_squares[candidates])[:MAX_CHECKED_COLUMNS]]
    submatrix = X[:, candidates]
    for index, column in enumerate(candidates):
        if isinstance(X, np.ndarray):
            values = submatrix[:, index]
        else:
            values = submatrix[:, [index]].toarray()[:, 0]
        if weight.size:
            values = np.where(weight > 0, values, np.nan)
        row = np.nanargmax(np.abs(values))
        if _exceeds_dynamic_range(values[~np.isnan(values)], abs(float(values[row]))):
            raise ValueError(
                f"X[{row}, {column}] = {values[row]:g} is over {MAX_DYNAMIC_RANGE:g} times most "
                "other values in its column, which would be lost to rounding. If it marks a "
                "missing value, replace it"
            )
