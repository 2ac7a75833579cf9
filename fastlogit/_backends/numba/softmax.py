"""The softmax loss, its gradient and the probabilities, a tile of rows at a time.

With e = exp(logit - maximum logit), a row's sum of e is represented as 1 + remainder, so that a
remainder far below the rounding error of 1 still affects the loss and the gradient.
"""

import math

from fastlogit._backends.contract import INVALID_LABEL, ROW_SUM_TOLERANCE, LossResult
from fastlogit._backends.numba.elementwise import BLOCK_SIZE, read_weights
from fastlogit._backends.numba.softmax_tiles import (
    MAX_TRANSPOSED_CLASSES,
    TILE_SIZE,
    average_deficits,
    compute_deficits,
    exponentiate_tile,
    get_tile_index,
    load_tile,
    store_tile,
    subtract_soft_labels,
    sum_by_argmax,
)
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    allocate_stack_like,
    is_not_null,
    muladd,
    offset_pointer,
)
from fastlogit._jit.scalar_math import log_from_exponent, multiply_or_zero, split_exponent


def get_tile_row_count(n_classes: int) -> int:
    if n_classes <= MAX_TRANSPOSED_CLASSES:
        return min(BLOCK_SIZE, TILE_SIZE // n_classes // 64 * 64)
    return max(1, TILE_SIZE // n_classes)


@inline
def _log1p_positive(x: float) -> float:
    """log(1 + x) for finite x >= 0."""
    exponent, f = split_exponent(1 + x)
    return log_from_exponent(exponent if x > 1 else 0.0, f if x > 1 else x)


@subroutine
def _compute_losses(
    n: int, label_sum: Pointer, remainder: Pointer, weight: Pointer, loss: Pointer
) -> float:
    """Replace the label's deficit in `loss` by each row's weighted loss, and return their sum."""
    total = 0.0
    for i in range(n):
        row_loss = muladd(label_sum[i], _log1p_positive(remainder[i]), loss[i])
        loss[i] = multiply_or_zero(weight[i], row_loss)
    for i in range(n):
        total = add_reassociable(total, loss[i])
    return total


@parallel_kernel(result_class=LossResult)
def evaluate_softmax_loss(
    start: int,
    stop: int,
    tile_row_count: int,
    k: int,
    class_indices: Pointer | None,
    soft_labels: Pointer | None,
    logits: Pointer,
    weights: Pointer,
    scale: float,
    losses: Pointer,
    gradients: Pointer,
    probabilities: Pointer,
) -> LossResult:
    """For k classes. One of the label arguments is None, and Numba prunes its branches."""
    e_buffer = allocate_stack_like(TILE_SIZE, logits)
    label_buffer = allocate_stack_like(TILE_SIZE, logits)
    weight = allocate_stack_float64(BLOCK_SIZE)
    max_logit = allocate_stack_float64(BLOCK_SIZE)
    loss = allocate_stack_float64(BLOCK_SIZE)
    remainder = allocate_stack_float64(BLOCK_SIZE)
    argmax_sum = allocate_stack_float64(BLOCK_SIZE)
    other_sum = allocate_stack_float64(BLOCK_SIZE)
    label_sum = allocate_stack_float64(BLOCK_SIZE)
    factor = allocate_stack_float64(BLOCK_SIZE)
    loss_sum = weight_sum = 0.0
    status = 0
    for i in range(tile_row_count):
        weight[i] = label_sum[i] = 1.0
    for row in range(start, stop, tile_row_count):
        n = min(tile_row_count, stop - row)
        z = offset_pointer(logits, row * k)
        grad = offset_pointer(gradients, row * k)
        proba = offset_pointer(probabilities, row * k)
        output = grad if is_not_null(grad) else proba
        e = e_buffer if k <= MAX_TRANSPOSED_CLASSES else output
        has_invalid = False
        if is_not_null(weights):
            block_weight, block_status = read_weights(n, offset_pointer(weights, row), weight)
            weight_sum += block_weight
            status |= block_status

        load_tile(n, k, z, e)
        compute_deficits(n, k, e, max_logit)
        if class_indices is not None:
            classes = offset_pointer(class_indices, row)
            has_labels = is_not_null(class_indices)
            if has_labels:
                for i in range(n):
                    has_invalid |= (classes[i] < 0) | (classes[i] >= k)
                if has_invalid:
                    status |= INVALID_LABEL
                    continue
                for i in range(n):
                    loss[i] = e[get_tile_index(n, k, i, classes[i])]
        if soft_labels is not None:
            t = offset_pointer(soft_labels, row * k)
            has_labels = True
            if k <= MAX_TRANSPOSED_CLASSES:
                load_tile(n, k, t, label_buffer)
                t = label_buffer
            has_invalid = average_deficits(n, k, e, t, loss)

        exponentiate_tile(n * k, e, z, output)
        sum_by_argmax(n, k, e, e, argmax_sum, other_sum)
        for i in range(n):
            n_ties = argmax_sum[i] - 1
            # The softmax is undefined if all logits are -inf, or if several are +inf.
            is_undefined = (max_logit[i] == -math.inf) | ((max_logit[i] == math.inf) & (n_ties > 0))
            remainder[i] = math.nan if is_undefined else n_ties + other_sum[i]
            factor[i] = 1 / (1 + remainder[i])
        if is_not_null(proba):
            store_tile(n, k, e, factor, proba)
        if soft_labels is not None:
            sum_by_argmax(n, k, e, t, argmax_sum, other_sum)
            for i in range(n):
                label_sum[i] = argmax_sum[i] + other_sum[i]
                has_invalid |= not abs(label_sum[i] - 1) <= ROW_SUM_TOLERANCE
            status |= INVALID_LABEL if has_invalid else 0
        if has_labels:
            loss_sum += _compute_losses(n, label_sum, remainder, weight, loss)
        if is_not_null(losses):
            for i in range(n):
                losses[row + i] = scale * loss[i]
        if is_not_null(grad):
            if class_indices is not None:
                for i in range(n):
                    index = get_tile_index(n, k, i, classes[i])
                    e[index] = (e[index] - 1.0) - remainder[i]
            if soft_labels is not None:
                subtract_soft_labels(n, k, e, t, argmax_sum, other_sum, remainder)
            for i in range(n):
                factor[i] = multiply_or_zero(scale * weight[i], factor[i])
            store_tile(n, k, e, factor, grad)
    return LossResult(loss_sum, weight_sum, status)
