"""Parses integers and floats, eight digits at a time, and rounds as `float()` does.

Words are uint64 throughout, constants included: Numba promotes a mix with int64 to float64.
"""

import math

import numpy as np
from numpy import int64, uint64

from fastlogit._io.libsvm.intrinsics import call_python_float, load_uint64, multiply_high
from fastlogit._jit.bits import count_leading_zeros, count_trailing_zeros
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import Pointer, from_bits

DIGIT_ZERO, PLUS, MINUS, _POINT, _LOWER_E, _UPPER_E = b"0+-.eE"
_ZERO = uint64(0)
_ONE = uint64(1)
_EACH_BYTE = 0x0101010101010101
_ASCII_ZEROS = uint64(DIGIT_ZERO * _EACH_BYTE)
_ABOVE_NINE_BIAS = uint64((128 - 10) * _EACH_BYTE)  # sets the high bit of a byte above 9
_HIGH_BITS = uint64(128 * _EACH_BYTE)
_MAX_SAFE_DIGITS = 19  # every number of so many digits fits in a uint64
_INTEGER_POWERS_OF_TEN = np.array([10**k for k in range(_MAX_SAFE_DIGITS + 1)], uint64)

_MAX_EXACT_POWER = 22  # the largest power of ten that a float64 represents exactly
_EXACT_POWERS_OF_TEN = np.array([float(10**k) for k in range(_MAX_EXACT_POWER + 1)])
# Division is exact up to 2**53, but a mix of 16 and 17 digits would then mispredict the branch.
_DIVISION_LIMIT = uint64(10**13)
# Beyond these powers of ten, every uint64 significand gives 0 or infinity.
_MIN_POWER = -342
_MAX_POWER = 308
# The range of the binary exponent of a float64's unit in the last place.
_MIN_ULP_EXPONENT = -1074
_MAX_ULP_EXPONENT = 971


def _tabulate_powers_of_ten() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each is rounded down to (high + low / 2**64) / 2**64 * 2**exponent, with high normalized."""
    fraction_bits = 1300  # leaves over 128 bits of the smallest power
    highs = []
    lows = []
    exponents = []
    for power in range(_MIN_POWER, _MAX_POWER + 1):
        fixed_point = (10 ** max(power, 0) << fraction_bits) // 10 ** max(-power, 0)
        high, low = divmod(fixed_point >> (fixed_point.bit_length() - 128), 2**64)
        highs.append(high)
        lows.append(low)
        exponents.append(fixed_point.bit_length() - fraction_bits)
    return np.array(highs, uint64), np.array(lows, uint64), np.array(exponents, np.int16)


_POWER_HIGHS, _POWER_LOWS, _POWER_EXPONENTS = _tabulate_powers_of_ten()


@inline
def combine_eight_digits(digits: uint64) -> uint64:
    """The value of eight bytes from 0 to 9. Each step combines adjacent groups of digits."""
    pairs = (digits * uint64(10 << 8 | 1) >> 8) & uint64(0x00FF00FF00FF00FF)
    quads = (pairs * uint64(100 << 16 | 1) >> 16) & uint64(0x0000FFFF0000FFFF)
    return quads * uint64(10_000 << 32 | 1) >> 32


@inline
def _append_digits(text: Pointer, position: int, number: uint64) -> tuple[uint64, int]:
    """`number` followed by the digits at `position`, modulo 2**64, and their end."""
    while True:
        digits = load_uint64(text, position) ^ _ASCII_ZEROS
        non_digits = ((digits + _ABOVE_NINE_BIAS) | digits) & _HIGH_BITS
        if non_digits:
            break
        number = number * uint64(10**8) + combine_eight_digits(digits)
        position += 8
    digit_count = count_trailing_zeros(non_digits) >> 3
    # Two shifts, as one by 64 would be undefined.
    tail = combine_eight_digits(digits << 8 << (56 - 8 * digit_count))
    return number * _INTEGER_POWERS_OF_TEN[uint64(digit_count)] + tail, position + digit_count


@inline
def parse_integer(text: Pointer, position: int) -> tuple[uint64, int, bool]:
    """An integer modulo 2**64, its end, and whether there is one from -2**63 to 2**64 - 1."""
    is_negative = False
    if text[position] < DIGIT_ZERO:
        is_negative = text[position] == MINUS
        position += int(is_negative | (text[position] == PLUS))
    number, end = _append_digits(text, position, _ZERO)
    is_valid = end > position
    if end - position > _MAX_SAFE_DIGITS:
        while end - position > _MAX_SAFE_DIGITS and text[position] == DIGIT_ZERO:
            position += 1
        if end - position > _MAX_SAFE_DIGITS:
            # If a 1 and 19 more digits overflow, they wrap to less than 10**19.
            starts_with_one = text[position] == DIGIT_ZERO + 1
            is_valid = (end - position == 20) & starts_with_one & (number >= uint64(10**19))
    if is_negative:
        return _ZERO - number, end, is_valid and bool(number <= _ONE << 63)
    return number, end, is_valid


@inline
def _parse_leading_digits(text: Pointer, start: int, end: int) -> tuple[uint64, int]:
    """The first _MAX_SAFE_DIGITS significant digits, and the number of digits after them."""
    number = _ZERO
    truncated_count = 0
    for position in range(start, end):
        if text[position] != _POINT:
            if number < uint64(10**18):
                number = number * uint64(10) + uint64(text[position] - DIGIT_ZERO)
            else:
                truncated_count += 1
    return number, truncated_count


@inline
def _round_to_float(significand: uint64, power: int, is_truncated: bool) -> float:
    """significand * 10**power by the Eisel-Lemire algorithm, or NaN if that is inconclusive.

    If digits were truncated, the exact significand is anywhere below significand + 1.
    """
    index = uint64(power - _MIN_POWER)
    if index > uint64(_MAX_POWER - _MIN_POWER):
        return math.nan
    shift = count_leading_zeros(significand)
    significand <<= shift
    carry = multiply_high(significand, _POWER_LOWS[index])
    low = significand * _POWER_HIGHS[index] + carry
    high = multiply_high(significand, _POWER_HIGHS[index]) + uint64(low < carry)
    # The exact product exceeds (high, low) by less than 2 units of low, or 2**shift of high if
    # truncated. That matters only if it may reach the midpoint between two floats.
    exponent = _POWER_EXPONENTS[index] - shift
    ulp_exponent = max(exponent + 10 + int64(high >> 63), _MIN_ULP_EXPONENT)
    dropped_bits = ulp_exponent - exponent
    if dropped_bits > 63 or ulp_exponent > _MAX_ULP_EXPONENT:
        return math.nan
    half_ulp = _ONE << (dropped_bits - 1)
    midpoint_distance = half_ulp - (high & (half_ulp + half_ulp - _ONE))
    if is_truncated:
        if midpoint_distance <= (_ONE << shift) + _ONE:
            return math.nan
    elif (midpoint_distance <= _ONE) & (low + _ONE <= _ONE):
        return math.nan
    rounded = ((high >> (dropped_bits - 1)) + _ONE) >> 1
    # The implicit bit, and any carry out of the rounding, increment the exponent field.
    return from_bits(0.0, ((ulp_exponent - _MIN_ULP_EXPONENT) << 52) + int64(rounded))


@subroutine
def parse_float(text: Pointer, position: int) -> tuple[float, int]:
    """A decimal number, or NaN if there is none, and its end."""
    is_negative = text[position] == MINUS
    position += int(is_negative | (text[position] == PLUS))
    significand, end = _append_digits(text, position, _ZERO)
    digit_count = end - position
    power = 0
    truncated_count = 0
    if text[end] == _POINT:
        fraction_start = end + 1
        significand, end = _append_digits(text, fraction_start, significand)
        digit_count += end - fraction_start
        power = fraction_start - end
    if digit_count == 0:
        return math.nan, end
    if digit_count > _MAX_SAFE_DIGITS:
        first = position
        while text[first] == DIGIT_ZERO or text[first] == _POINT and first < end:
            digit_count -= int(text[first] == DIGIT_ZERO)
            first += 1
        if digit_count > _MAX_SAFE_DIGITS:
            significand, truncated_count = _parse_leading_digits(text, first, end)
            power += truncated_count
    if text[end] == _LOWER_E or text[end] == _UPPER_E:
        is_exponent_negative = text[end + 1] == MINUS
        exponent_start = end + 1 + int(is_exponent_negative | (text[end + 1] == PLUS))
        exponent, end = _append_digits(text, exponent_start, _ZERO)
        if end == exponent_start:
            return math.nan, end
        # An exponent that may have wrapped is put out of range, which selects Python's parser.
        magnitude = int(int64(exponent)) if end - exponent_start < 12 else 10**12
        power += -magnitude if is_exponent_negative else magnitude
    if (power == 0) & (truncated_count == 0):
        value = float(significand)
    elif (significand < _DIVISION_LIMIT) & (uint64(-power) <= uint64(_MAX_EXACT_POWER)):
        # Both operands are exact, so there is one rounding.
        value = float(significand) / _EXACT_POWERS_OF_TEN[uint64(-power)]
    elif significand == _ZERO:
        value = 0.0
    else:
        value = _round_to_float(significand, power, truncated_count > 0)
        if math.isnan(value):
            value = call_python_float(text, position)
    return -value if is_negative else value, end
