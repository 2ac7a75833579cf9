"""Converters from the text of a flag to its value, for argparse's `type`."""

import contextlib
import dataclasses
import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

_NUMERIC_TRANSFORMS = ("auto", "bins", "linear", "log")


@dataclasses.dataclass(frozen=True)
class NumberType:
    convert: Callable[[str], Any]
    description: str
    is_valid: Callable[[Any], bool]
    allows_auto: bool = False

    def __call__(self, text: str) -> Any:
        if self.allows_auto and text == "auto":
            return text
        with contextlib.suppress(ValueError):
            if self.is_valid(value := self.convert(text)):
                return value
        alternative = " or auto" if self.allows_auto else ""
        raise ArgumentTypeError(f"expected {self.description}{alternative}, got {text!r}")


def allow_auto(number_type: NumberType) -> NumberType:
    return dataclasses.replace(number_type, allows_auto=True)


def create_integer_type(minimum: int, maximum: int) -> NumberType:
    description = f"an integer from {minimum} to {maximum}"
    return NumberType(int, description, lambda value: minimum <= value <= maximum)


COUNT = create_integer_type(1, 2**31 - 1)
FINITE = NumberType(float, "a finite number", math.isfinite)
FRACTION = NumberType(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
POSITIVE = NumberType(float, "a finite positive number", lambda value: 0 < value < math.inf)
NON_NEGATIVE = NumberType(float, "a non-negative number", lambda value: value >= 0)
FINITE_NON_NEGATIVE = NumberType(
    float, "a finite non-negative number", lambda value: 0 <= value < math.inf
)


def _parse_label(text: str) -> int | str:
    """As the table reader does, take true and false for 1 and 0."""
    with contextlib.suppress(ValueError):
        return int({"true": "1", "false": "0"}.get(text.lower(), text))
    return text


def parse_class_weight(text: str) -> str | dict[int | str, float]:
    if text == "balanced":
        return text
    try:
        pairs = (pair.rsplit(":", 1) for pair in parse_names(text))
        return {_parse_label(label): FINITE_NON_NEGATIVE(weight) for label, weight in pairs}
    except ValueError:
        raise ArgumentTypeError(f"expected balanced or LABEL:WEIGHT,..., got {text!r}") from None


def parse_separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def parse_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise ArgumentTypeError(f"expected comma-separated names, got {text!r}")
    return names


def parse_numeric_columns(text: str) -> list[tuple[str, str]]:
    """Pairs of a column and its transform."""
    pairs = []
    for item in parse_names(text):
        name, transform = item.rsplit("=", 1) if "=" in item else (item, "auto")
        if transform not in _NUMERIC_TRANSFORMS:
            raise ArgumentTypeError(
                f"expected one of {', '.join(_NUMERIC_TRANSFORMS)} after '=', got {item!r}"
            )
        pairs.append((name, transform))
    return pairs
