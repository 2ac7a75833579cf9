"""Kernels over vectors with one element for each row.

Each stage is a separate loop over a block: short dependency chains overlap better than one long
one, and every input is buffered before any output, which may alias it, is written.
"""

import math

from fastlogit._backends.contract import (
    INVALID_LABEL,
    INVALID_WEIGHT,
    LABEL_BELOW_ONE,
    LABEL_MINUS_ONE,
    LOGIT,
    SIGMOID,
    SOFTPLUS,
    LineSearchResult,
    LossResult,
)
from fastlogit._jit.decorators import parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    allocate_stack_like,
    cast_like,
    is_not_null,
    muladd,
    null_pointer,
    offset_pointer,
)
from fastlogit._jit.scalar_math import (
    compute_error_probability,
    compute_logistic_gradient,
    compute_logistic_hessian,
    compute_logistic_loss,
    compute_sigmoid,
    compute_softplus,
    exp_negative,
    logit,
    multiply_or_zero,
)

BLOCK_SIZE = 256  # rows processed at once, in stack buffers
GRAIN_SIZE = 4096  # the minimum number of elements in an elementwise task
CACHE_LINE_BYTES = 64


@parallel_kernel
def apply_function(start: int, stop: int, function: int, source: Pointer, out: Pointer) -> None:
    x = allocate_stack_like(BLOCK_SIZE, source)
    e = allocate_stack_like(BLOCK_SIZE, source)
    one = cast_like(source[0], 1)
    for row in range(start, stop, BLOCK_SIZE):
        n = min(BLOCK_SIZE, stop - row)
        if function == LOGIT:
            for i in range(n):
                x[i] = logit(source[row + i])
            for i in range(n):
                out[row + i] = x[i]
            continue
        for i in range(n):
            x[i] = source[row + i]
            e[i] = exp_negative(abs(x[i]))
        if function == SIGMOID:
            for i in range(n):
                out[row + i] = compute_sigmoid(x[i], e[i])
        else:
            sign = one if function == SOFTPLUS else -one  # log_sigmoid(x) = -softplus(-x)
            for i in range(n):
                out[row + i] = sign * compute_softplus(sign * x[i], e[i])


@subroutine
def evaluate_logistic_block(
    n: int,
    y: Pointer,
    logits: Pointer,
    weight: Pointer,
    scale: float,
    compute_sum: bool,
    loss: Pointer,
    grad: Pointer,
    hess: Pointer,
) -> tuple[float, int]:
    """Return the weighted loss, if `compute_sum`, and the labels' status.

    Outputs are multiplied by scale · weight. The type of `loss` selects the precision.
    """
    z = allocate_stack_like(BLOCK_SIZE, loss)
    e = allocate_stack_like(BLOCK_SIZE, loss)
    error_probability = allocate_stack_like(BLOCK_SIZE, loss)
    factor = allocate_stack_like(BLOCK_SIZE, loss)
    row_loss = allocate_stack_like(BLOCK_SIZE, loss)
    has_minus_one = has_below_one = has_invalid = False
    for i in range(n):
        t = y[i]
        is_minus_one = t == cast_like(t, -1)
        is_below_one = (t >= cast_like(t, 0)) & (t < cast_like(t, 1))
        has_minus_one |= is_minus_one
        has_below_one |= is_below_one
        has_invalid |= not (is_minus_one | is_below_one | (t == cast_like(t, 1)))
        error_probability[i] = compute_error_probability(t, logits[i])
    for i in range(n):
        z[i] = logits[i]
        e[i] = exp_negative(abs(z[i]))
        factor[i] = scale
    if is_not_null(weight):
        for i in range(n):
            factor[i] = scale * weight[i]
    if compute_sum or is_not_null(loss):
        for i in range(n):
            row_loss[i] = compute_logistic_loss(z[i], e[i], error_probability[i])
    total = 0.0
    if compute_sum and is_not_null(weight):
        for i in range(n):
            term = multiply_or_zero(weight[i], cast_like(total, row_loss[i]))
            total = add_reassociable(total, term)
    elif compute_sum:
        for i in range(n):
            total = add_reassociable(total, row_loss[i])
    if is_not_null(loss):
        for i in range(n):
            loss[i] = multiply_or_zero(factor[i], row_loss[i])
    if is_not_null(grad):
        for i in range(n):
            gradient = compute_logistic_gradient(z[i], e[i], error_probability[i])
            grad[i] = multiply_or_zero(factor[i], gradient)
    if is_not_null(hess):
        for i in range(n):
            hess[i] = multiply_or_zero(factor[i], compute_logistic_hessian(e[i]))
    status = LABEL_MINUS_ONE if has_minus_one else 0
    status |= LABEL_BELOW_ONE if has_below_one else 0
    status |= INVALID_LABEL if has_invalid else 0
    return total, status


@subroutine
def read_weights(n: int, source: Pointer, weight: Pointer) -> tuple[float, int]:
    """Convert weights to float64. Return their sum and status."""
    total = 0.0
    has_invalid = False
    for i in range(n):
        weight[i] = source[i]
        total = add_reassociable(total, weight[i])
        has_invalid |= not ((weight[i] >= 0) & (weight[i] < math.inf))
    return total, INVALID_WEIGHT if has_invalid else 0


@parallel_kernel(result_class=LossResult)
def sum_weights(start: int, stop: int, weights: Pointer) -> LossResult:
    weight = allocate_stack_float64(BLOCK_SIZE)
    weight_sum = 0.0
    status = 0
    for row in range(start, stop, BLOCK_SIZE):
        n = min(BLOCK_SIZE, stop - row)
        block_weight, block_status = read_weights(n, offset_pointer(weights, row), weight)
        weight_sum += block_weight
        status |= block_status
    return LossResult(0.0, weight_sum, status)


@parallel_kernel(result_class=LossResult)
def evaluate_logistic_loss(
    start: int,
    stop: int,
    y: Pointer,
    logits: Pointer,
    weights: Pointer,
    scale: float,
    compute_sum: bool,
    loss: Pointer,
    grad: Pointer,
    hess: Pointer,
) -> LossResult:
    weight = allocate_stack_float64(BLOCK_SIZE) if is_not_null(weights) else null_pointer()
    loss_sum = weight_sum = 0.0
    status = 0
    for row in range(start, stop, BLOCK_SIZE):
        n = min(BLOCK_SIZE, stop - row)
        if is_not_null(weights):
            block_weight, block_status = read_weights(n, offset_pointer(weights, row), weight)
            weight_sum += block_weight
            status |= block_status
        block_loss, block_status = evaluate_logistic_block(
            n,
            offset_pointer(y, row),
            offset_pointer(logits, row),
            weight,
            scale,
            compute_sum,
            offset_pointer(loss, row),
            offset_pointer(grad, row),
            offset_pointer(hess, row),
        )
        loss_sum += block_loss
        status |= block_status
    return LossResult(loss_sum, weight_sum, status)


@parallel_kernel(result_class=LineSearchResult)
def evaluate_line_search(
    start: int,
    stop: int,
    y: Pointer,
    logits: Pointer,
    direction: Pointer,
    step: float,
    weights: Pointer,
) -> LineSearchResult:
    z = allocate_stack_float64(BLOCK_SIZE)
    grad = allocate_stack_float64(BLOCK_SIZE)
    hess = allocate_stack_float64(BLOCK_SIZE)
    loss = derivative = curvature = 0.0
    status = 0
    for row in range(start, stop, BLOCK_SIZE):
        n = min(BLOCK_SIZE, stop - row)
        for i in range(n):
            z[i] = muladd(step, direction[row + i], logits[row + i])
        weight = offset_pointer(weights, row)
        block_loss, block_status = evaluate_logistic_block(
            n, offset_pointer(y, row), z, weight, 1.0, True, null_pointer(), grad, hess
        )
        loss += block_loss
        status |= block_status
        for i in range(n):
            change = direction[row + i]
            derivative = add_reassociable(derivative, grad[i] * change)
            curvature = add_reassociable(curvature, hess[i] * change * change)
    return LineSearchResult(loss, derivative, curvature, status)
