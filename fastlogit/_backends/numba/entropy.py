"""Entropy, cross entropy and KL divergence of distributions given as counts, in float64.

One pass sums the counts and another sums the terms. Both process a strip of lanes, which are either
different distributions (`across_distributions`) or adjacent classes of one.

a and b are the counts p and q times powers of two that bring their sums near 1. Logarithms use the
exponents and mantissas of p and q themselves, so no ratio overflows or underflows.
"""

import math
from typing import NamedTuple

from fastlogit._backends.contract import INVALID_PROBABILITY, Distributions, StatusResult
from fastlogit._backends.numba.elementwise import GRAIN_SIZE
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    evaluate_polynomial,
    from_bits,
    is_not_null,
    muladd,
    offset_pointer,
    to_bits,
)
from fastlogit._jit.polynomials import ATANH_FLOAT32, ATANH_FLOAT64
from fastlogit._jit.scalar_math import log1p_small, split_exponent
from fastlogit._threads import ThreadContext

STRIP_SIZE = 64
_COUNT_PASS, _CROSS_ENTROPY_PASS, _DIVERGENCE_PASS = range(3)
_LN2 = math.log(2)

# The offset of each field of a strip's state: three accumulators, whose meaning each pass
# documents, the constants of each lane's distributions, and the current counts.
SUM_0, SUM_1, SUM_2 = range(0, 3 * STRIP_SIZE, STRIP_SIZE)
P_SCALE, Q_SCALE, EXPONENT, FRACTION = range(3 * STRIP_SIZE, 7 * STRIP_SIZE, STRIP_SIZE)
DOMINANCE_THRESHOLD = 7 * STRIP_SIZE
C_HIGH, C_LOW, C_CORRECTION, P, Q = range(8 * STRIP_SIZE, 13 * STRIP_SIZE, STRIP_SIZE)
ACCUMULATORS_SIZE = 3 * STRIP_SIZE
STATE_SIZE = 13 * STRIP_SIZE


class Operands(NamedTuple):
    p: Distributions
    q: Distributions
    n_classes: int
    across_distributions: bool
    class_context: ThreadContext  # for the classes of one distribution


@inline
def split_exponent_subnormal(x: float) -> tuple[float, float]:
    """`split_exponent`, extended to subnormal numbers."""
    is_tiny = x < 2.0**-1000
    k, f = split_exponent(x * (2.0**64 if is_tiny else 1.0))
    return k - (64.0 if is_tiny else 0.0), f


@inline
def _get_exponent(x: float) -> float:
    return split_exponent(x)[0]


@inline
def _compute_atanh_tail(s: float) -> float:
    """2 atanh(s) - 2 s, for |s| <= 1/3. With s = (x - y) / (x + y), 2 atanh(s) is log(x / y)."""
    return s * (s * s) * evaluate_polynomial(s * s, ATANH_FLOAT32, ATANH_FLOAT64)


@inline
def _round_to_26_bits(x: float) -> float:
    """Products of 26-bit numbers are exact without FMA."""
    return from_bits(x, (to_bits(x) + (1 << 26)) >> 27 << 27)


@inline
def _compute_scale(total: float) -> float:
    """The power of two that brings a sum near 1, limited to the range of normal numbers."""
    total = total if total > 2.0**-1022 else 2.0**-1022
    total = total if total < 2.0**1022 else 2.0**1022
    return from_bits(total, to_bits(2.0**1023) - (to_bits(total) & to_bits(math.inf)))


@inline
def _add_cross_entropy_term(state: Pointer, i: int) -> None:
    """Add a · log(Σq / q) to SUM_0.

    That would cancel for a dominant class, so SUM_2 gets its a instead, and SUM_1 the other
    classes' b. EXPONENT and FRACTION are split_exponent(Σq).
    """
    p = state[P + i]
    q = state[Q + i]
    a = p * state[P_SCALE + i]
    b = q * state[Q_SCALE + i]
    k, f = split_exponent_subnormal(q)
    s = (state[FRACTION + i] - f) / (2 + state[FRACTION + i] + f)
    term = a * muladd(state[EXPONENT + i] - k, _LN2, 2 * s + _compute_atanh_tail(s))
    term = term if q > 0 else math.inf if p > 0 else 0.0
    is_dominant = b > state[DOMINANCE_THRESHOLD + i]
    terms = (0.0, 0.0, a) if is_dominant else (term, b, 0.0)
    state[SUM_0 + i] += terms[0]
    state[SUM_1 + i] += terms[1]
    state[SUM_2 + i] += terms[2]


@inline
def _add_divergence_term(state: Pointer, i: int) -> None:
    """Add a · log(a / cb) - d, which is never negative, to SUM_0 and d = a - cb to SUM_1.

    c is about Σa / Σb, and log(a / cb) is log(p / q) + EXPONENT · ln 2 - FRACTION.
    """
    p = state[P + i]
    q = state[Q + i]
    a = p * state[P_SCALE + i]
    b = q * state[Q_SCALE + i]
    b_high = _round_to_26_bits(b)
    b_low = b - b_high
    correction = state[C_CORRECTION + i] * b
    d = muladd(-state[C_HIGH + i], b_low, muladd(-state[C_HIGH + i], b_high, a))
    d = muladd(-state[C_LOW + i], b_low, muladd(-state[C_LOW + i], b_high, d)) - correction
    d = 0.0 if abs(d) < 2.0**-44 * abs(correction) else d  # only the correction's rounding error
    p_exponent, p_fraction = split_exponent_subnormal(p)
    q_exponent, q_fraction = split_exponent_subnormal(q)
    a_plus_cb = 2 * a - d
    is_close = a_plus_cb > 3 * abs(d)  # a / cb is in (1/2, 2)
    numerator = d if is_close else p_fraction - q_fraction
    s = numerator / (a_plus_cb if is_close else 2 + p_fraction + q_fraction)
    tail = _compute_atanh_tail(s)
    exponent = p_exponent - q_exponent + state[EXPONENT + i]
    log_ratio = muladd(exponent, _LN2, 2 * s + tail - state[FRACTION + i])
    term = muladd(s, d, a * tail) if is_close else muladd(a, log_ratio, -d)
    state[SUM_0 + i] += term if q > 0 else math.inf if p > 0 else 0.0
    state[SUM_1 + i] += d


@subroutine
def _add_strip(
    operands: Operands, pass_kind: int, row: int, class_index: int, n: int, state: Pointer
) -> None:
    n = min(n, STRIP_SIZE)  # tells LLVM that the fields do not overlap
    has_q = is_not_null(operands.q.values)
    for operand in range(2 if has_q else 1):
        values, starts, stride = operands.p if operand == 0 else operands.q
        counts = offset_pointer(state, P if operand == 0 else Q)
        start = starts[row] + class_index * stride
        if operands.across_distributions:
            for i in range(n):
                counts[i] = values[starts[row + i] + class_index * stride]
        else:
            for i in range(n):
                counts[i] = values[start + i * stride]
    if not has_q:
        for i in range(n):
            state[Q + i] = state[P + i]
    if pass_kind == _COUNT_PASS:  # Σa, Σb and the sum of the negative counts
        for i in range(n):
            p = state[P + i]
            q = state[Q + i]
            state[SUM_0 + i] += p * state[P_SCALE + i]
            state[SUM_1 + i] += q * state[Q_SCALE + i]
            state[SUM_2 + i] += (p if p < 0 else 0.0) + (q if q < 0 else 0.0)
    elif pass_kind == _CROSS_ENTROPY_PASS:
        for i in range(n):
            _add_cross_entropy_term(state, i)
    else:
        for i in range(n):
            _add_divergence_term(state, i)


@parallel_kernel
def _sum_class_range(
    start: int, stop: int, operands: Operands, pass_kind: int, row: int, constants: Pointer
) -> tuple[float, float, float]:
    state = allocate_stack_float64(STATE_SIZE)
    for field in range(0, EXPONENT if pass_kind == _COUNT_PASS else P, STRIP_SIZE):
        value = constants[field] if field > SUM_2 else 0.0
        for i in range(STRIP_SIZE):
            state[field + i] = value
    for class_index in range(start, stop, STRIP_SIZE):
        _add_strip(operands, pass_kind, row, class_index, stop - class_index, state)
    sum_0 = sum_1 = sum_2 = 0.0
    for i in range(STRIP_SIZE):
        sum_0 = add_reassociable(sum_0, state[SUM_0 + i])
        sum_1 = add_reassociable(sum_1, state[SUM_1 + i])
        sum_2 = add_reassociable(sum_2, state[SUM_2 + i])
    return sum_0, sum_1, sum_2


@subroutine
def _run_pass(operands: Operands, pass_kind: int, row: int, n: int, state: Pointer) -> None:
    """Set the accumulators of n distributions; n is 1 unless `across_distributions`."""
    n_classes = operands.n_classes
    if not operands.across_distributions:
        state[SUM_0], state[SUM_1], state[SUM_2], _ = _sum_class_range(
            operands.class_context, n_classes, GRAIN_SIZE, operands, pass_kind, row, state
        )
        return
    # Summation in two levels reduces the rounding error.
    totals = allocate_stack_float64(ACCUMULATORS_SIZE)
    for index in range(ACCUMULATORS_SIZE):
        totals[index] = 0.0
    for start in range(0, n_classes, STRIP_SIZE):
        for index in range(ACCUMULATORS_SIZE):
            state[index] = 0.0
        for class_index in range(start, min(start + STRIP_SIZE, n_classes)):
            _add_strip(operands, pass_kind, row, class_index, n, state)
        for index in range(ACCUMULATORS_SIZE):
            totals[index] += state[index]
            state[index] = totals[index]


@inline
def _sum_counts(
    operands: Operands, row: int, n: int, state: Pointer, a_sum: Pointer, b_sum: Pointer
) -> bool:
    """Set the scales, Σa and Σb. Return whether any distribution is invalid."""
    has_overflow = has_invalid = False
    for i in range(n):
        state[P_SCALE + i] = state[Q_SCALE + i] = 1.0
    _run_pass(operands, _COUNT_PASS, row, n, state)
    for i in range(n):
        state[P_SCALE + i] = _compute_scale(state[SUM_0 + i])
        state[Q_SCALE + i] = _compute_scale(state[SUM_1 + i])
        a_sum[i] = state[SUM_0 + i] * state[P_SCALE + i]
        b_sum[i] = state[SUM_1 + i] * state[Q_SCALE + i]
        has_overflow |= (a_sum[i] == math.inf) | (b_sum[i] == math.inf)
    if has_overflow:
        _run_pass(operands, _COUNT_PASS, row, n, state)
        for i in range(n):
            a_sum[i] = state[SUM_0 + i]
            b_sum[i] = state[SUM_1 + i]
    for i in range(n):
        has_invalid |= (state[SUM_2 + i] < 0) | (a_sum[i] == 0) | (b_sum[i] == 0)
        has_invalid |= (a_sum[i] == math.inf) | (b_sum[i] == math.inf)
    return has_invalid


@inline
def _compute_cross_entropies(
    operands: Operands, row: int, n: int, state: Pointer, b_sum: Pointer
) -> None:
    """This and `_compute_divergences` leave Σa times the result in SUM_0."""
    for i in range(n):
        k, state[FRACTION + i] = split_exponent(b_sum[i])
        state[EXPONENT + i] = k - _get_exponent(state[Q_SCALE + i])
        state[DOMINANCE_THRESHOLD + i] = 0.6 * b_sum[i]
    _run_pass(operands, _CROSS_ENTROPY_PASS, row, n, state)
    for i in range(n):
        state[SUM_0 + i] -= state[SUM_2 + i] * log1p_small(-state[SUM_1 + i] / b_sum[i])


@inline
def _compute_divergences(
    operands: Operands, row: int, n: int, state: Pointer, a_sum: Pointer, b_sum: Pointer
) -> None:
    for i in range(n):
        c = a_sum[i] / b_sum[i]
        k, f = split_exponent(c)
        scale_exponent = _get_exponent(state[P_SCALE + i]) - _get_exponent(state[Q_SCALE + i])
        state[FRACTION + i] = log1p_small(f)
        state[EXPONENT + i] = scale_exponent - k
        state[C_HIGH + i] = _round_to_26_bits(c)
        state[C_LOW + i] = c - _round_to_26_bits(c)
        state[C_CORRECTION + i] = 0.0
    _run_pass(operands, _DIVERGENCE_PASS, row, n, state)
    # The rounding of c adds (Σd)² / 2Σa. Where that is significant, Σd / Σb corrects c.
    needs_refinement = False
    for i in range(n):
        d_sum = state[SUM_1 + i]
        is_significant = d_sum * d_sum > 2.0**-53 * a_sum[i] * state[SUM_0 + i]
        state[C_CORRECTION + i] = d_sum / b_sum[i] if is_significant else 0.0
        needs_refinement |= is_significant
    if needs_refinement:
        _run_pass(operands, _DIVERGENCE_PASS, row, n, state)


@parallel_kernel(result_class=StatusResult)
def compute_entropy(
    start: int, stop: int, operands: Operands, is_divergence: bool, log_base: float, out: Pointer
) -> StatusResult:
    step = STRIP_SIZE if operands.across_distributions else 1
    state = allocate_stack_float64(STATE_SIZE)
    a_sum = allocate_stack_float64(STRIP_SIZE)
    b_sum = allocate_stack_float64(STRIP_SIZE)
    for index in range(STATE_SIZE):
        state[index] = 0.0
    for row in range(start, stop, step):
        n = min(step, stop - row)
        if _sum_counts(operands, row, n, state, a_sum, b_sum):
            return StatusResult(INVALID_PROBABILITY)
        if is_divergence:
            _compute_divergences(operands, row, n, state, a_sum, b_sum)
        else:
            _compute_cross_entropies(operands, row, n, state, b_sum)
        for i in range(n):
            total = state[SUM_0 + i] if state[SUM_0 + i] > 0 else 0.0
            out[row + i] = (total + 0 * b_sum[i]) / a_sum[i] / log_base  # 0 * b_sum propagates NaN
    return StatusResult(0)
