"""A row's softmax Hessian, weight · (diag(p) - p·pᵀ), applied with no cancellation.

If one class has nearly all the probability, 1 - p and v - p·v cancel, so both are computed relative
to that class. A row of weight 0 gives 0 even if its probabilities are NaN. Arrays are float64 in C
order, with one row for each row of X.
"""

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer, add_reassociable, is_not_null, offset_pointer

GRAIN_SIZE = 256  # rows


@inline
def _get_dominant_element(n_classes: int, p: Pointer, v: Pointer) -> float:
    """Return v at the class whose probability exceeds 1/2, or 0 if there is none."""
    element = 0.0
    for k in range(n_classes):
        element = add_reassociable(element, v[k] if p[k] > 0.5 else 0.0)
    return element


@parallel_kernel
def _apply_hessians(
    start: int,
    stop: int,
    n_classes: int,
    probabilities: Pointer,
    vectors: Pointer,
    weight: Pointer,
    out: Pointer,
) -> tuple[float]:
    """Write H·v to an optional `out`, or diag(H) if `vectors` is null. Return Σ vᵀ·H·v."""
    total = 0.0
    output_size = n_classes if is_not_null(out) else 0
    for row in range(start, stop):
        p = offset_pointer(probabilities, row * n_classes)
        v = offset_pointer(vectors, row * n_classes)
        result = offset_pointer(out, row * n_classes)
        row_weight = weight[row] if is_not_null(weight) else 1.0
        if row_weight == 0:
            for k in range(output_size):
                result[k] = 0
        elif is_not_null(vectors):
            origin = _get_dominant_element(n_classes, p, v)
            mean = 0.0
            mean_square = 0.0
            for k in range(n_classes):
                deviation = v[k] - origin
                mean = add_reassociable(mean, p[k] * deviation)
                mean_square = add_reassociable(mean_square, p[k] * deviation * deviation)
            total += row_weight * (mean_square - mean * mean)
            for k in range(output_size):
                result[k] = row_weight * p[k] * ((v[k] - origin) - mean)
        else:
            complement = 0.0  # 1 - p of the dominant class
            for k in range(n_classes):
                complement = add_reassociable(complement, 0.0 if p[k] > 0.5 else p[k])
            for k in range(n_classes):
                result[k] = row_weight * p[k] * (complement if p[k] > 0.5 else 1 - p[k])
    return (total,)


def _run_kernel(
    probabilities: np.ndarray, vectors: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> float:
    n_rows, n_classes = probabilities.shape
    arguments = n_classes, probabilities.ravel(), vectors.ravel(), weight, out.ravel()
    config = get_active_config()
    return config.run_kernel(
        probabilities.size, _apply_hessians, n_rows, GRAIN_SIZE, *arguments
    ).total


def multiply_hessians(
    probabilities: np.ndarray, vectors: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return each row's Hessian times its row of `vectors`."""
    products = np.empty_like(probabilities)
    _run_kernel(probabilities, vectors, weight, products)
    return products


def compute_diagonals(probabilities: np.ndarray, weight: np.ndarray) -> np.ndarray:
    diagonals = np.empty_like(probabilities)
    _run_kernel(probabilities, ABSENT, weight, diagonals)
    return diagonals


def compute_quadratic_form(
    probabilities: np.ndarray, direction: np.ndarray, weight: np.ndarray
) -> float:
    """Return the second derivative of the summed loss along `direction`."""
    return _run_kernel(probabilities, direction, weight, ABSENT)
