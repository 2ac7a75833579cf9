"""The logistic loss from probabilities, computed in float64 for either dtype."""

import math

from fastlogit._backends.contract import INVALID_PROBABILITY, LossResult
from fastlogit._backends.numba.elementwise import (
    BLOCK_SIZE,
    evaluate_logistic_block,
    read_weights,
)
from fastlogit._backends.numba.entropy import split_exponent_subnormal
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    is_not_null,
    null_pointer,
    offset_pointer,
)
from fastlogit._jit.scalar_math import (
    compute_error_probability,
    log_from_exponent,
    multiply_or_zero,
    split_exponent,
)


@inline
def _compute_probability_loss(t: float, p: float) -> float:
    k, f = split_exponent(1 - p)
    log_p = log_from_exponent(*split_exponent_subnormal(p))
    log_q = log_from_exponent(0.0 if p < 0.5 else k, -p if p < 0.5 else f)  # 1 - p may be inexact
    log_p = log_p if p > 0 else -math.inf
    log_q = log_q if p < 1 else -math.inf
    # 0 * p propagates NaN.
    return 0 * p - multiply_or_zero(t, log_p) - multiply_or_zero(1 - t, log_q)


@parallel_kernel(result_class=LossResult)
def evaluate_probability_loss(
    start: int, stop: int, y: Pointer, proba: Pointer, weights: Pointer, out: Pointer
) -> LossResult:
    p = allocate_stack_float64(BLOCK_SIZE)
    weight = allocate_stack_float64(BLOCK_SIZE)
    loss = allocate_stack_float64(BLOCK_SIZE)
    null = null_pointer()
    loss_sum = weight_sum = 0.0
    status = 0
    has_invalid = False
    for i in range(BLOCK_SIZE):
        weight[i] = 1.0
    for row in range(start, stop, BLOCK_SIZE):
        n = min(BLOCK_SIZE, stop - row)
        if is_not_null(weights):
            block_weight, block_status = read_weights(n, offset_pointer(weights, row), weight)
            weight_sum += block_weight
            status |= block_status
        for i in range(n):
            p[i] = proba[row + i]
            has_invalid |= (p[i] < 0) | (p[i] > 1)
        # With no outputs, this only validates the labels.
        labels = offset_pointer(y, row)
        _, label_status = evaluate_logistic_block(n, labels, p, null, 1.0, False, null, null, null)
        status |= label_status
        for i in range(n):
            t = compute_error_probability(labels[i], 0.0)  # maps -1 to 0
            loss[i] = multiply_or_zero(weight[i], _compute_probability_loss(t, p[i]))
        for i in range(n):
            loss_sum = add_reassociable(loss_sum, loss[i])
        if is_not_null(out):
            for i in range(n):
                out[row + i] = loss[i]
    return LossResult(loss_sum, weight_sum, status | (INVALID_PROBABILITY if has_invalid else 0))
