"""Formats probabilities with 17 significant digits, so that they round-trip through `float()`."""

import math

import numpy as np
from numpy import uint64

from fastlogit._io.libsvm.intrinsics import multiply_high
from fastlogit._jit.decorators import inline, serial_kernel
from fastlogit._jit.intrinsics import Pointer

_DIGIT_COUNT = 17
_MAX_TEXT_LENGTH = len("1.2345678901234567e-308\n")
_DIGIT_ZERO, _DIGIT_ONE, _POINT, _E, _MINUS, _SPACE, _NEWLINE = b"01.e- \n"
_TEN = uint64(10)
_DIGITS_LIMIT = uint64(10**_DIGIT_COUNT)
_LOG10_2 = math.log10(2)
# 10**k is about _POWER_SIGNIFICANDS[k] / 2**64 * 2**_POWER_EXPONENTS[k], for every k that the
# smallest float needs.
_POWER_EXPONENTS = np.array([(10**k).bit_length() for k in range(341)])
_POWER_SIGNIFICANDS = np.array([(10**k << 64) >> (10**k).bit_length() for k in range(341)], uint64)


@inline
def _scale_by_power_of_ten(significand: uint64, exponent: int, power: int) -> uint64:
    """significand / 2**64 * 2**exponent * 10**power, rounded.

    The relative error is at most 5.04e-17, and the relative spacing of floats at least 1.11e-16.
    """
    shift = uint64(63 - exponent - _POWER_EXPONENTS[power])
    doubled = multiply_high(significand, _POWER_SIGNIFICANDS[power]) >> shift
    return (doubled + uint64(1)) >> uint64(1)


@inline
def _write_digits(text: Pointer, position: int, number: uint64, digit_count: int) -> None:
    for index in range(digit_count - 1, -1, -1):
        text[position + index] = uint64(_DIGIT_ZERO) + number % _TEN
        number //= _TEN


@inline
def _write_probability(value: float, text: Pointer, position: int) -> int:
    """In the style of "%.17g", for 0 < value < 1. Return the end of the text."""
    fraction, exponent = math.frexp(value)
    significand = uint64(fraction * 2.0**53) << uint64(11)
    # The decimal place of the first digit, or one more.
    leading_place = -math.floor((exponent - 1) * _LOG10_2)
    digits = _scale_by_power_of_ten(significand, exponent, _DIGIT_COUNT - 1 + leading_place)
    if digits >= _DIGITS_LIMIT:
        leading_place -= 1
        digits = _scale_by_power_of_ten(significand, exponent, _DIGIT_COUNT - 1 + leading_place)
    is_fixed_point = leading_place <= 4
    first_digit = position + 1 + (leading_place if is_fixed_point else 0)
    _write_digits(text, position, uint64(0), 5)
    _write_digits(text, first_digit, digits, _DIGIT_COUNT)
    text[position] = _DIGIT_ZERO if is_fixed_point else text[first_digit]
    text[position + 1] = _POINT
    end = first_digit + _DIGIT_COUNT
    while text[end - 1] == _DIGIT_ZERO:
        end -= 1
    if is_fixed_point:
        return end
    if text[end - 1] == _POINT:
        end -= 1
    text[end] = _E
    text[end + 1] = _MINUS
    exponent_length = 3 if leading_place >= 100 else 2
    _write_digits(text, end + 2, uint64(leading_place), exponent_length)
    return end + 2 + exponent_length


@serial_kernel
def _write_rows(row_count: int, width: int, values: Pointer, text: Pointer) -> int:
    position = 0
    for row in range(row_count):
        for index in range(row * width, (row + 1) * width):
            if 0 < values[index] < 1:
                position = _write_probability(values[index], text, position)
            else:
                text[position] = _DIGIT_ONE if values[index] >= 1 else _DIGIT_ZERO
                position += 1
            text[position] = _SPACE
            position += 1
        text[position - 1] = _NEWLINE
    return position


def format_probabilities(probabilities: np.ndarray) -> memoryview:
    """A line for each row of a matrix of numbers from 0 to 1."""
    values = np.ascontiguousarray(probabilities, np.float64)
    text = np.empty(values.size * _MAX_TEXT_LENGTH, np.uint8)
    return text[: _write_rows(*values.shape, values, text)].data
