"""Checks an implementation's result against fastlogit's NumPy backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastlogit as fl

# Loose enough for peers that sum a million rows in float32. The test suite checks accuracy.
TOLERANCES = {"float32": 2e-3, "float64": 1e-9}

_latest_reference: dict[str, Any] = {}  # by case


def compute_reference(case: str, compute: Callable[[], Any]) -> Any:
    """Return `compute()` on the NumPy backend. All implementations of a case share one call."""
    if case not in _latest_reference:
        _latest_reference.clear()
        with fl.config_context(backend="numpy"):
            _latest_reference[case] = compute()
    return _latest_reference[case]


def assert_close(actual: Any, expected: Any, dtype: str = "float64") -> None:
    """Compare two arrays, or two tuples of arrays, relative to the largest expected element."""
    if isinstance(expected, tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item, dtype)
        return
    assert np.shape(actual) == np.shape(expected)
    error = np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()
    assert error <= TOLERANCES[dtype], f"relative error {error:.1e} exceeds {TOLERANCES[dtype]}"


def assert_matches_reference(
    case: str, actual: Any, compute: Callable[[], Any], dtype: str = "float64"
) -> None:
    assert_close(actual, compute_reference(case, compute), dtype)
