"""The stages of the softmax on a tile of n rows by k classes.

With at most MAX_TRANSPOSED_CLASSES classes, the tile is column-major and vectors span rows.
Otherwise it is row-major and vectors span the classes of one row. The deficit of a class is the
maximum logit of its row minus its own, and e is exp(-deficit).
"""

import math

from fastlogit._backends.numba.elementwise import BLOCK_SIZE, CACHE_LINE_BYTES
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import (
    LANE_COUNT,
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    allocate_stack_like,
    broadcast_scalar,
    cast_like,
    from_bits,
    get_itemsize,
    is_same_pointer,
    load_vector,
    muladd,
    offset_pointer,
    prefetch,
    store_vector,
    to_bits,
)
from fastlogit._jit.scalar_math import exp_negative, multiply_or_zero

MAX_TRANSPOSED_CLASSES = 32
TILE_SIZE = 2048
_ACCUMULATOR_COUNT = 8 * LANE_COUNT


@inline
def get_tile_index(n: int, k: int, row: int, class_index: int) -> int:
    return class_index * n + row if k <= MAX_TRANSPOSED_CLASSES else row * k + class_index


@subroutine
def load_tile(n: int, k: int, rows: Pointer, tile: Pointer) -> None:
    if k == 3:  # a constant number of classes turns the strided accesses into shuffles
        for i in range(n):
            row = rows[3 * i], rows[3 * i + 1], rows[3 * i + 2]
            tile[i], tile[n + i], tile[2 * n + i] = row
    elif k <= MAX_TRANSPOSED_CLASSES:
        for c in range(k):
            for i in range(n):
                tile[c * n + i] = rows[i * k + c]
    elif not is_same_pointer(tile, rows):
        for index in range(n * k):
            tile[index] = rows[index]


@subroutine
def store_tile(n: int, k: int, tile: Pointer, factors: Pointer, rows: Pointer) -> None:
    """Write the tile in row-major order, with each row multiplied by its factor."""
    factor = allocate_stack_like(BLOCK_SIZE, tile)
    has_zero_factor = False
    for i in range(n):
        factor[i] = factors[i]
        has_zero_factor |= factor[i] == 0
    if k == 3:
        for i in range(n):
            scaled = factor[i] * tile[i], factor[i] * tile[n + i], factor[i] * tile[2 * n + i]
            rows[3 * i], rows[3 * i + 1], rows[3 * i + 2] = scaled
    elif k <= MAX_TRANSPOSED_CLASSES:
        for c in range(k):
            for i in range(n):
                rows[i * k + c] = factor[i] * tile[c * n + i]
    else:
        load_tile(n, k, tile, rows)  # a loop whose input may alias its output is not vectorized
        for i in range(n):
            row = offset_pointer(rows, i * k)
            row_factor = factor[i]
            for c in range(k):
                row[c] *= row_factor
    if has_zero_factor:  # 0 · NaN must be 0
        for i in range(n):
            if factor[i] == 0:
                for c in range(k):
                    rows[i * k + c] = 0


@inline
def _to_sort_key(bits: int, prototype: float) -> int:
    """Map a float's bits to an integer with the same ordering. This is its own inverse.

    LLVM vectorizes a maximum of integers, but not of floats.
    """
    magnitude_mask = ~to_bits(cast_like(prototype, -0.0))
    return cast_like(bits, bits ^ magnitude_mask) if bits < cast_like(bits, 0) else bits


@inline
def _compute_deficit(maximum: float, z: float) -> float:
    return cast_like(z, 0) if z == maximum else maximum - z


@subroutine
def compute_deficits(n: int, k: int, tile: Pointer, max_logit: Pointer) -> None:
    """Replace each logit by its deficit."""
    maximum = allocate_stack_like(BLOCK_SIZE, tile)
    minus_infinity = cast_like(tile[0], -math.inf)
    if k <= MAX_TRANSPOSED_CLASSES:
        for i in range(n):
            maximum[i] = tile[i]
        for c in range(1, k):
            for i in range(n):
                z = tile[c * n + i]
                row_maximum = maximum[i]
                maximum[i] = z if z > row_maximum else row_maximum
        for c in range(k):
            for i in range(n):
                tile[c * n + i] = _compute_deficit(maximum[i], tile[c * n + i])
    else:
        for i in range(n):
            row = offset_pointer(tile, i * k)
            key = _to_sort_key(to_bits(minus_infinity), minus_infinity)
            for c in range(k):
                key = cast_like(key, max(key, _to_sort_key(to_bits(row[c]), minus_infinity)))
            row_maximum = from_bits(minus_infinity, _to_sort_key(key, minus_infinity))
            maximum[i] = row_maximum
            for c in range(k):
                row[c] = _compute_deficit(row_maximum, row[c])
    for i in range(n):
        max_logit[i] = maximum[i]


@subroutine
def exponentiate_tile(size: int, tile: Pointer, source: Pointer, output: Pointer) -> None:
    """This stage is compute-bound, so it also prefetches the next tile's input and output."""
    for start in range(0, size, 64):
        for offset in range(0, 64, CACHE_LINE_BYTES // get_itemsize(tile)):
            prefetch(source, size + start + offset)
            prefetch(output, size + start + offset)
        for index in range(start, min(size, start + 64)):
            tile[index] = exp_negative(tile[index])


@inline
def _sum_accumulators(sums: Pointer) -> float:
    lanes = load_vector(sums, 0)
    for start in range(LANE_COUNT, _ACCUMULATOR_COUNT, LANE_COUNT):
        lanes = muladd(load_vector(sums, start), broadcast_scalar(1.0), lanes)
    store_vector(sums, 0, lanes)
    total = 0.0
    for lane in range(LANE_COUNT):
        total += sums[lane]
    return total


@subroutine
def sum_by_argmax(
    n: int, k: int, e: Pointer, values: Pointer, argmax_sum: Pointer, other_sum: Pointer
) -> None:
    """Each row's sum of `values` over its argmax classes, where e is 1, and over the others."""
    zero = cast_like(e[0], 0)
    one = cast_like(e[0], 1)
    if k <= MAX_TRANSPOSED_CLASSES:
        for i in range(n):
            argmax_sum[i] = other_sum[i] = 0.0
        for c in range(k):
            for i in range(n):
                value = values[c * n + i]
                argmax_value = value if e[c * n + i] == one else zero
                argmax_sum[i] += argmax_value
                other_sum[i] += value - argmax_value
        return
    # The summation order is explicit. LLVM's varies between copies of a function, which would make
    # the gradient's last bits vary between processes.
    argmax_lanes = allocate_stack_float64(_ACCUMULATOR_COUNT)
    other_lanes = allocate_stack_float64(_ACCUMULATOR_COUNT)
    for i in range(n):
        for lane in range(_ACCUMULATOR_COUNT):
            argmax_lanes[lane] = other_lanes[lane] = 0.0
        for start in range(i * k, (i + 1) * k, _ACCUMULATOR_COUNT):
            for lane in range(min(_ACCUMULATOR_COUNT, (i + 1) * k - start)):
                value = values[start + lane]
                argmax_value = value if e[start + lane] == one else zero
                argmax_lanes[lane] += argmax_value
                other_lanes[lane] += value - argmax_value
        argmax_sum[i] = _sum_accumulators(argmax_lanes)
        other_sum[i] = _sum_accumulators(other_lanes)


@subroutine
def average_deficits(n: int, k: int, deficits: Pointer, t: Pointer, label_deficit: Pointer) -> bool:
    """Each row's mean deficit under the soft labels t. Return whether any t is negative or NaN."""
    if k <= MAX_TRANSPOSED_CLASSES:
        for i in range(n):
            label_deficit[i] = 0.0
        for c in range(k):
            for i in range(n):
                label_deficit[i] += multiply_or_zero(t[c * n + i], deficits[c * n + i])
    else:
        for i in range(n):
            total = 0.0
            for index in range(i * k, (i + 1) * k):
                total = add_reassociable(total, multiply_or_zero(t[index], deficits[index]))
            label_deficit[i] = total
    has_invalid = False
    for index in range(n * k):
        has_invalid |= not t[index] >= 0
    return has_invalid


@inline
def _compute_gradient_numerator(
    e: float, t: float, argmax_sum: float, other_sum: float, remainder: float
) -> float:
    at_argmax = (other_sum + (argmax_sum - t)) - t * remainder
    elsewhere = (argmax_sum + other_sum) * e - t * (1 + remainder)
    return at_argmax if e == 1 else elsewhere


@subroutine
def subtract_soft_labels(
    n: int,
    k: int,
    e: Pointer,
    t: Pointer,
    argmax_sum: Pointer,
    other_sum: Pointer,
    remainder: Pointer,
) -> None:
    """Turn e into the gradient times 1 + remainder, with no cancellation at the argmax."""
    if k <= MAX_TRANSPOSED_CLASSES:
        for c in range(k):
            for i in range(n):
                e[c * n + i] = _compute_gradient_numerator(
                    e[c * n + i], t[c * n + i], argmax_sum[i], other_sum[i], remainder[i]
                )
        return
    for i in range(n):
        sums = argmax_sum[i], other_sum[i], remainder[i]
        for index in range(i * k, (i + 1) * k):
            e[index] = _compute_gradient_numerator(e[index], t[index], *sums)
