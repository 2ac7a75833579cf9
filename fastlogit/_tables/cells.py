"""Parses and hashes one cell. Stored models depend on these functions, so they must never change.

A category's hash is the CRC-32 of "column=value", with the value in a canonical form. `seed` is
the CRC-32 of "column=". The cell is `text[start:stop]`, in a buffer of `size` bytes.
"""

import math

import numpy as np
from numpy import uint64

from fastlogit._io.libsvm.decimals import combine_eight_digits, parse_float
from fastlogit._io.libsvm.intrinsics import load_uint64
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import Pointer, allocate_stack_int64, to_bits
from fastlogit._tables.intrinsics import cast_pointer, int64

# It includes what pandas reads as NaN, so that a record is the same with and without pandas.
MISSING_WORDS = (
    *("", "?", "-", "\\N", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>"),
    *("NaN", "nan", "-NaN", "-nan", "NULL", "null", "None"),
)
_KEYWORDS = {
    **dict.fromkeys(MISSING_WORDS, math.nan),
    **dict.fromkeys(("false", "False", "FALSE"), 0.0),
    **dict.fromkeys(("true", "True", "TRUE"), 1.0),
    **dict.fromkeys(("inf", "Inf"), math.inf),
    **dict.fromkeys(("-inf", "-Inf"), -math.inf),
}
_MAX_KEYWORD_LENGTH = max(map(len, _KEYWORDS))
_KEYWORD_COUNT = len(_KEYWORDS)
# The leading 1 encodes the length.
_PACKED_KEYWORDS = np.array([int.from_bytes(b"\1" + word.encode()) for word in _KEYWORDS])
_KEYWORD_VALUES = np.array(list(_KEYWORDS.values()))
_IS_KEYWORD_INITIAL = np.isin(np.arange(256), [ord(word[0]) for word in _KEYWORDS if word])
_NO_KEYWORD = -1

_SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE = b" +-.09"
_ZERO_DIGITS = uint64(0x3030303030303030)
_DIGIT_OVERFLOWS = uint64(0x7676767676767676)  # sets the top bit of each byte above 9
_TOP_BITS = uint64(0x8080808080808080)
_MAX_NUMBER_LENGTH = 110
_NUMBER_BUFFER_WORDS = 16  # `parse_float` reads up to 8 bytes past the terminator
_CRC_MASK = 0xFFFFFFFF


def _tabulate_crc32() -> np.ndarray:
    """Row k holds the CRC of each byte followed by k zero bytes, for slicing-by-8."""
    table = np.arange(256, dtype=np.uint32)
    rows = []
    for _ in range(8):
        for _ in range(8):
            table = (table >> 1) ^ (table & 1) * np.uint32(0xEDB88320)
        rows.append(table)
    return np.concatenate(rows)


_CRC_TABLE = _tabulate_crc32()


@inline
def _update_crc_with_byte(state: int, byte: int) -> int:
    return int64(_CRC_TABLE[uint64((state ^ byte) & 255)]) ^ (state >> 8)


@inline
def _update_crc_with_word(state: int, word: int) -> int:
    word ^= state
    state = 0
    for index in range(8):
        state ^= int64(_CRC_TABLE[uint64((7 - index) * 256 + ((word >> 8 * index) & 255))])
    return state


@subroutine
def hash_integer(value: int, seed: int) -> int:
    """Hash the decimal digits, so that 7 and "7" are one category."""
    state = seed ^ _CRC_MASK
    magnitude = uint64(value)
    if value < 0:
        state = _update_crc_with_byte(state, _MINUS)
        magnitude = uint64(0) - magnitude
    digits = allocate_stack_int64(20)
    digit_count = 0
    while digit_count == 0 or magnitude:
        digits[digit_count] = magnitude % uint64(10)
        magnitude //= uint64(10)
        digit_count += 1
    for index in range(digit_count - 1, -1, -1):
        state = _update_crc_with_byte(state, _ZERO + digits[index])
    return state ^ _CRC_MASK


@subroutine
def hash_float(value: float, seed: int) -> int:
    if math.isnan(value):
        return seed
    if abs(value) < 2.0**63 and value == int64(value):
        return hash_integer(int64(value), seed)
    return _update_crc_with_word(seed ^ _CRC_MASK, to_bits(value)) ^ _CRC_MASK


@inline
def _trim_whitespace(text: Pointer, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[start] <= _SPACE:
        start += 1
    while start < stop and text[stop - 1] <= _SPACE:
        stop -= 1
    return start, stop


@inline
def _find_keyword(text: Pointer, start: int, stop: int) -> int:
    if stop - start > _MAX_KEYWORD_LENGTH:
        return _NO_KEYWORD
    if start < stop and not _IS_KEYWORD_INITIAL[text[start]]:
        return _NO_KEYWORD
    packed = 1
    for position in range(start, stop):
        packed = packed << 8 | int64(text[position])
    for index in range(_KEYWORD_COUNT):
        if _PACKED_KEYWORDS[index] == packed:
            return index
    return _NO_KEYWORD


@subroutine
def _parse_decimal(text: Pointer, start: int, stop: int) -> float:
    """Return NaN unless the whole range is one finite number."""
    length = stop - start
    if length > _MAX_NUMBER_LENGTH:
        return math.nan
    terminated = cast_pointer(allocate_stack_int64(_NUMBER_BUFFER_WORDS), np.uint8)
    for index in range(length):
        terminated[index] = text[start + index]
    for index in range(length, length + 8):
        terminated[index] = 0
    value, end = parse_float(terminated, int64(0))
    return value if end == length and math.isfinite(value) else math.nan


@inline
def parse_number(text: Pointer, start: int, stop: int, size: int) -> tuple[float, bool]:
    """Return the number, which is NaN if it is missing, and whether the text is valid."""
    start, stop = _trim_whitespace(text, start, stop)
    length = stop - start
    if length == 0:
        return math.nan, True
    if length <= 8 and start + 8 <= size:  # most counts, with no branch on the length
        digits = (load_uint64(text, start) ^ _ZERO_DIGITS) << uint64(64 - 8 * length)
        if not ((digits + _DIGIT_OVERFLOWS) | digits) & _TOP_BITS:
            return float(int64(combine_eight_digits(digits))), True
    keyword = _find_keyword(text, start, stop)
    if keyword != _NO_KEYWORD:
        return _KEYWORD_VALUES[keyword], True
    value = _parse_decimal(text, start, stop)
    return value, not math.isnan(value)


@subroutine
def _parse_float_literal(text: Pointer, start: int, stop: int) -> float:
    """Return NaN unless the text is a number as programs print floats, such as 7.0 or 1e-05.

    Ids such as 007.5, +4912 and 12e3 stay text, and so do integers, which are already canonical.
    """
    first = start + 1 if text[start] == _MINUS else start
    if stop - first < 2 or text[first] == _PLUS:
        return math.nan
    if text[first] == _ZERO and _ZERO <= text[first + 1] <= _NINE:
        return math.nan
    for position in range(first, stop):
        if text[position] == _POINT or text[position] == _PLUS or text[position] == _MINUS:
            return _parse_decimal(text, start, stop)
    return math.nan


@inline
def hash_text(text: Pointer, start: int, stop: int, seed: int) -> int:
    start, stop = _trim_whitespace(text, start, stop)
    keyword = _find_keyword(text, start, stop)
    if keyword != _NO_KEYWORD:
        return hash_float(_KEYWORD_VALUES[keyword], seed)
    state = seed ^ _CRC_MASK
    has_punctuation = False  # any byte below "0", which every float literal has
    position = start
    while position + 8 <= stop:
        word = load_uint64(text, position)
        has_punctuation |= ((word - _ZERO_DIGITS) & ~word & _TOP_BITS) != 0
        state = _update_crc_with_word(state, int64(word))
        position += 8
    while position < stop:
        has_punctuation |= text[position] < _ZERO
        state = _update_crc_with_byte(state, int64(text[position]))
        position += 1
    if has_punctuation:
        value = _parse_float_literal(text, start, stop)
        if not math.isnan(value):
            return hash_float(value, seed)
    return state ^ _CRC_MASK
