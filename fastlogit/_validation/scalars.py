"""Checks of scalar parameters. Each error names the parameter and the value."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np


def is_integer(value: Any) -> bool:
    """Return whether `value` is a Python or NumPy integer. A bool is not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_integer(
    value: Any, name: str, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Return `value` as an int. Both bounds are inclusive."""
    if (
        is_integer(value)
        and (minimum is None or int(value) >= minimum)
        and (maximum is None or int(value) <= maximum)
    ):
        return int(value)
    if minimum is None:
        bounds = "" if maximum is None else f" of at most {maximum}"
    else:
        bounds = f" of at least {minimum}" if maximum is None else f" from {minimum} to {maximum}"
    raise ValueError(f"{name} must be an integer{bounds}, got {value!r}")


def check_non_negative(value: Any, name: str) -> float:
    # The exact type is much cheaper to test than the abstract one.
    if (type(value) is float or isinstance(value, numbers.Real)) and 0 <= float(value) < math.inf:
        return float(value)
    raise ValueError(f"{name} must be a finite number that is not negative, got {value!r}")


def check_positive(value: Any, name: str) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    raise ValueError(f"{name} must be a finite number above 0, got {value!r}")


def check_fraction(value: Any, name: str) -> float:
    if isinstance(value, numbers.Real) and 0 <= float(value) <= 1:
        return float(value)
    raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")


def check_choice(value: Any, choices: Collection[Any], name: str) -> None:
    if type(value) is np.ndarray or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def check_bool(value: Any, name: str) -> bool:
    check_choice(value, (True, False), name)
    return bool(value)
