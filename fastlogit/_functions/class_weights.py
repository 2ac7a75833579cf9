"""Rewrites a weight on the positive class as soft labels and row weights with the same loss."""

import numpy as np

from fastlogit._config import RuntimeConfig
from fastlogit._functions.logistic import check_labels
from fastlogit._jit.decorators import parallel_kernel
from fastlogit._jit.intrinsics import Pointer, cast_like
from fastlogit._validation import checks

_GRAIN_SIZE = 4096


@parallel_kernel
def _reweight_labels(
    start: int,
    stop: int,
    y: Pointer,
    pos_weight: Pointer,
    is_per_element: bool,
    labels: Pointer,
    weights: Pointer,
) -> tuple[int, int, int, int]:
    """The status is 1 if a label is outside [0, 1]."""
    constant_weight = pos_weight[0]
    zero = cast_like(constant_weight, 0)
    one = cast_like(constant_weight, 1)
    is_out_of_range = False
    for index in range(start, stop):
        target = cast_like(one, y[index])
        is_out_of_range |= not ((target >= zero) & (target <= one))
        target = target if target > zero else zero
        positive = target * (pos_weight[index] if is_per_element else constant_weight)
        total = (one - target) + positive
        labels[index] = positive / total if total > zero else zero
        weights[index] = total
    return 0, 0, 0, int(is_out_of_range)


def absorb_pos_weight(
    config: RuntimeConfig, y: np.ndarray, pos_weight: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return the new labels and weights, for a `pos_weight` that broadcasts to `y`."""
    is_per_element = pos_weight.size > 1
    if is_per_element:
        pos_weight = np.broadcast_to(pos_weight, y.shape)
    labels = np.empty(y.shape, dtype)
    weights = np.empty(y.shape, dtype)
    result = config.run_kernel(
        y.size,
        _reweight_labels,
        y.size,
        _GRAIN_SIZE,
        y.ravel(),
        checks.as_contiguous(pos_weight, dtype).ravel(),
        is_per_element,
        labels.ravel(),
        weights.ravel(),
    )
    if result.status:
        check_labels(y)  # -1 is valid, unless it is mixed with 0
    return labels, weights
