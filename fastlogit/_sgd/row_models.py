"""Each model's loss on a range of shuffled rows, with its gradient added to an accumulator.

`coef` and `gradient` hold `width` numbers for each slot: 0 is the intercept's, and j + 1 is that of
column j. A sparse row also sets the bits of its slots in `marks`, unless that is null.
"""

from typing import NamedTuple

import numpy as np

from fastlogit._jit import simd  # noqa: F401  (it defines the operators on vectors)
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import (
    LANE_COUNT,
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    broadcast_scalar,
    cast_like,
    get_itemsize,
    is_not_null,
    load_value_or_one,
    load_vector,
    muladd,
    null_unless,
    offset_pointer,
    prefetch,
    store_vector,
    sum_lanes,
)
from fastlogit._jit.scalar_math import (
    compute_error_probability,
    compute_logistic_gradient,
    compute_logistic_loss,
    exp_negative,
    log_from_exponent,
    split_exponent,
)
from fastlogit._sgd.batch import RowMatrix
from fastlogit._sgd.bitmaps import mark_slot
from fastlogit._sgd.survey_kernels import CHUNK_BITS

TILE_ROWS = 16  # whose losses are computed together, in vector lanes
PREFETCH_ROWS = 6
MAX_PREFETCH_BYTES = 2048
MAX_CACHED_COLUMNS = 1 << 16  # the gradient of more columns is prefetched


class ShuffledRows(NamedTuple):
    X: RowMatrix
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    order: np.ndarray
    row_count: int


class Entries(NamedTuple):
    """Of one row. `values` is null if all are 1, and `indices` if the row is dense."""

    size: int
    values: Pointer
    indices: Pointer


class Target(NamedTuple):
    y: float
    weight: float
    offset: float


class Accumulator(NamedTuple):
    """One thread's. `logits` and `residuals` start at position `first` of the order."""

    width: int
    coef: np.ndarray
    gradient: np.ndarray
    marks: np.ndarray
    first: int
    logits: np.ndarray
    residuals: np.ndarray
    scratch: np.ndarray


@inline
def get_entries(X: RowMatrix, row: int) -> Entries:
    if not is_not_null(X.indptr):
        return Entries(X.n_columns, offset_pointer(X.values, row * X.n_columns), X.indices)
    start = X.indptr[row]
    count = cast_like(row, X.indptr[row + 1] - start)
    is_flagged = not is_not_null(X.value_flags)
    if is_not_null(X.value_flags):
        for chunk in range(start >> CHUNK_BITS, ((start + count - 1) >> CHUNK_BITS) + 1):
            is_flagged |= X.value_flags[chunk] != 0
    return Entries(
        count,
        null_unless(is_flagged, offset_pointer(X.values, start)),
        offset_pointer(X.indices, start),
    )


@inline
def get_value(values: Pointer, k: int) -> float:
    return load_value_or_one(values, k) if is_not_null(values) else 1.0


@inline
def _get_slot(indices: Pointer, k: int) -> int:
    return 1 + (indices[k] if is_not_null(indices) else k)


@inline
def _prefetch_array(pointer: Pointer, count: int) -> None:
    if is_not_null(pointer):
        step = 64 // get_itemsize(pointer)
        for k in range(0, min(count + step - 1, MAX_PREFETCH_BYTES // get_itemsize(pointer)), step):
            prefetch(pointer, k)


@inline
def prefetch_row(X: RowMatrix, row: int) -> None:
    count, values, indices = get_entries(X, row)
    _prefetch_array(values, count)
    _prefetch_array(indices, count)


@inline
def read_row(rows: ShuffledRows, position: int) -> tuple[Entries, Target]:
    """It also prefetches the rows that follow."""
    distant = rows.order[min(position + 2 * PREFETCH_ROWS, rows.row_count - 1)]
    prefetch(rows.y, distant)
    if is_not_null(rows.X.indptr):
        prefetch(rows.X.indptr, distant)
    if is_not_null(rows.weight):
        prefetch(rows.weight, distant)
    if is_not_null(rows.offset):
        prefetch(rows.offset, distant)
    prefetch_row(rows.X, rows.order[min(position + PREFETCH_ROWS, rows.row_count - 1)])
    row = rows.order[position]
    weight = rows.weight[row] if is_not_null(rows.weight) else 1.0
    offset = rows.offset[row] if is_not_null(rows.offset) else 0.0
    return get_entries(rows.X, row), Target(rows.y[row], weight, offset)


@inline
def _evaluate_binary_loss(z: float, y: float, weight: float) -> tuple[float, float]:
    """Returns the loss and the residual."""
    decay = exp_negative(abs(z))
    error_probability = compute_error_probability(y, z)
    loss = compute_logistic_loss(z, decay, error_probability)
    return weight * loss, weight * compute_logistic_gradient(z, decay, error_probability)


@inline
def _dot_entries(
    count: int, values: Pointer, indices: Pointer, coef: Pointer, upcoming: Pointer
) -> float:
    """In the precision of `coef`. It prefetches the same elements of `upcoming`."""
    even = odd = cast_like(coef[0], 0)
    for k in range(0, count - 1, 2):
        even = muladd(coef[indices[k]], load_value_or_one(values, k), even)
        odd = muladd(coef[indices[k + 1]], load_value_or_one(values, k + 1), odd)
        prefetch(upcoming, indices[k])
        prefetch(upcoming, indices[k + 1])
    if count & 1:
        even = muladd(coef[indices[count - 1]], load_value_or_one(values, count - 1), even)
    return even + odd


@inline
def _dot_sparse(entries: Entries, coef: Pointer, upcoming: Pointer) -> float:
    """Each case has its own loop, as LLVM would leave the tests inside it."""
    count, values, indices = entries
    if not is_not_null(values):
        return _dot_entries(count, None, indices, coef, upcoming if is_not_null(upcoming) else coef)
    if is_not_null(upcoming):
        return _dot_entries(count, values, indices, coef, upcoming)
    return _dot_entries(count, values, indices, coef, None)


@inline
def _scatter_sparse(entries: Entries, residual: float, gradient: Pointer, marks: Pointer) -> None:
    count, values, indices = entries
    factor = cast_like(gradient[0], residual)
    for k in range(count):
        slot = indices[k] + 1
        if is_not_null(values):
            gradient[slot] = muladd(factor, values[k], gradient[slot])
        else:
            gradient[slot] += factor
        if is_not_null(marks):
            mark_slot(marks, slot)


@subroutine
def accumulate_linear(rows: ShuffledRows, start: int, stop: int, out: Accumulator) -> float:
    """Returns the summed loss, as the other models do."""
    X = rows.X
    y = allocate_stack_float64(TILE_ROWS)
    weight = allocate_stack_float64(TILE_ROWS)
    coef = offset_pointer(out.coef, 1)
    gradient = offset_pointer(out.gradient, 1)
    upcoming = null_unless(X.n_columns > MAX_CACHED_COLUMNS, gradient)
    loss = 0.0
    for first in range(start, stop, TILE_ROWS):
        size = min(TILE_ROWS, stop - first)
        logits = offset_pointer(out.logits, first - out.first)
        residuals = offset_pointer(out.residuals, first - out.first)
        for i in range(size):
            entries, (y[i], weight[i], offset) = read_row(rows, first + i)
            z = 0.0
            if is_not_null(X.indptr):
                z = _dot_sparse(entries, coef, upcoming)
            else:
                for k in range(X.n_columns):
                    z = add_reassociable(z, load_value_or_one(entries.values, k) * coef[k])
            logits[i] = z + out.coef[0] + offset
        for i in range(size):
            row_loss, residuals[i] = _evaluate_binary_loss(logits[i], y[i], weight[i])
            loss = add_reassociable(loss, row_loss)
        for i in range(size):
            entries = get_entries(X, rows.order[first + i])
            residual = residuals[i]
            out.gradient[0] += residual
            if is_not_null(X.indptr):
                _scatter_sparse(entries, residual, out.gradient, out.marks)
            else:
                for k in range(X.n_columns):
                    gradient[k] = muladd(
                        load_value_or_one(entries.values, k), residual, gradient[k]
                    )
    return loss


@inline
def _mark_entries(entries: Entries, out: Accumulator) -> None:
    count, _, indices = entries
    for k in range(count if is_not_null(indices) and is_not_null(out.marks) else 0):
        slot = indices[k] + 1
        prefetch(out.coef, slot * out.width)
        prefetch(out.coef, (slot + 1) * out.width - 1)
        prefetch(out.gradient, slot * out.width)
        prefetch(out.gradient, (slot + 1) * out.width - 1)
        mark_slot(out.marks, slot)


@subroutine
def accumulate_softmax(rows: ShuffledRows, start: int, stop: int, out: Accumulator) -> float:
    width = out.width
    loss = 0.0
    for position in range(start, stop):
        entries, (label, weight, _) = read_row(rows, position)
        count, values, indices = entries
        _mark_entries(entries, out)
        z = offset_pointer(out.logits, (position - out.first) * width)
        residuals = offset_pointer(out.residuals, (position - out.first) * width)
        for c in range(width):
            z[c] = out.coef[c]
        for k in range(count):
            _add_scaled(
                width,
                get_value(values, k),
                offset_pointer(out.coef, width * _get_slot(indices, k)),
                z,
            )
        true_class = int(label)
        max_logit = z[true_class]
        for c in range(width):
            max_logit = max(max_logit, z[c])
        total = 0.0
        for c in range(width):
            residuals[c] = exp_negative(max_logit - z[c])
            total = add_reassociable(total, residuals[c])
        for c in range(width):
            residuals[c] = weight * (residuals[c] / total - (1.0 if c == true_class else 0.0))
            out.gradient[c] += residuals[c]
        for k in range(count):
            target = offset_pointer(out.gradient, width * _get_slot(indices, k))
            _add_scaled(width, get_value(values, k), residuals, target)
        loss += weight * (max_logit - z[true_class] + log_from_exponent(*split_exponent(total)))
    return loss


@inline
def _add_scaled(count: int, factor: float, source: Pointer, target: Pointer) -> None:
    """Explicit vectors, as LLVM's loops only pay off for dozens of elements."""
    for k in range(0, count - LANE_COUNT + 1, LANE_COUNT):
        store_vector(target, k, load_vector(target, k) + load_vector(source, k) * factor)
    for k in range(count - (count & (LANE_COUNT - 1)), count):
        target[k] += factor * source[k]


@inline
def compute_fm_logit(entries: Entries, width: int, coef: Pointer, sums: Pointer) -> float:
    """Σ over pairs of ⟨vᵢ, vⱼ⟩ xᵢ xⱼ is half of (Σ v x)² less Σ (v x)². `sums` gets Σ v x."""
    count, values, indices = entries
    n_factors = width - 1
    z = coef[0]
    for k in range(count):
        z = muladd(get_value(values, k), coef[width * _get_slot(indices, k)], z)
    pairs = broadcast_scalar(0.0)
    for f in range(0, n_factors - LANE_COUNT + 1, LANE_COUNT):
        total = squares = broadcast_scalar(0.0)
        for k in range(count):
            term = load_vector(coef, width * _get_slot(indices, k) + 1 + f) * get_value(values, k)
            total = total + term
            squares = squares + term * term
        store_vector(sums, f, total)
        pairs = pairs + (total * total - squares)
    for f in range(n_factors - (n_factors & (LANE_COUNT - 1)), n_factors):
        sums[f] = square_sum = 0.0
        for k in range(count):
            value = coef[width * _get_slot(indices, k) + 1 + f] * get_value(values, k)
            sums[f] += value
            square_sum += value * value
        z += (sums[f] * sums[f] - square_sum) / 2
    return z + sum_lanes(pairs) / 2


@subroutine
def accumulate_fm(rows: ShuffledRows, start: int, stop: int, out: Accumulator) -> float:
    width = out.width
    sums = out.scratch
    loss = 0.0
    for position in range(start, stop):
        entries, (y, weight, offset) = read_row(rows, position)
        count, values, indices = entries
        _mark_entries(entries, out)
        z = compute_fm_logit(entries, width, out.coef, sums) + offset
        row_loss, residual = _evaluate_binary_loss(z, y, weight)
        out.logits[position - out.first] = z
        out.residuals[position - out.first] = residual
        out.gradient[0] += residual
        loss += row_loss
        for k in range(count):
            value = get_value(values, k)
            slope = residual * value
            first = width * _get_slot(indices, k)
            out.gradient[first] += slope
            factors = offset_pointer(out.coef, first + 1)
            target = offset_pointer(out.gradient, first + 1)
            for f in range(0, width - LANE_COUNT, LANE_COUNT):
                others = load_vector(sums, f) - load_vector(factors, f) * value
                store_vector(target, f, load_vector(target, f) + others * slope)
            for f in range(width - 1 - ((width - 1) & (LANE_COUNT - 1)), width - 1):
                target[f] += slope * (sums[f] - value * factors[f])
    return loss
