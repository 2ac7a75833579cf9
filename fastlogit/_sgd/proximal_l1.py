"""The proximal operator of the L1 penalty, in the metric of a whitened Newton step."""

import numpy as np

from fastlogit._jit.decorators import serial_kernel
from fastlogit._jit.intrinsics import Pointer, add_reassociable, offset_pointer
from fastlogit._sgd.whitening import Whitening

MAX_SWEEPS = 20
SWEEP_TOLERANCE = 1e-4  # of the first sweep's decrease


@serial_kernel
def _descend_coordinates(
    n_logits: int,
    n_features: int,
    rank: int,
    factor: Pointer,
    residual_std: Pointer,
    l1: float,
    all_curvature: Pointer,
    all_subgradient: Pointer,
    all_coef: Pointer,
    all_gradient: Pointer,
) -> None:
    """For each class, with H = L·diag(curvature)·Lᵀ and `gradient` = diag(curvature)·Lᵀ·change."""
    for output in range(n_logits):
        curvature = offset_pointer(all_curvature, output * n_features)
        subgradient = offset_pointer(all_subgradient, output * n_features)
        coef = offset_pointer(all_coef, output * n_features)
        gradient = offset_pointer(all_gradient, output * n_features)
        first_decrease = 0.0
        for sweep in range(MAX_SWEEPS):
            decrease = 0.0
            for j in range(n_features):
                row = offset_pointer(factor, j * rank)
                own = residual_std[j - rank] if j >= rank else 0.0
                slope = own * gradient[j] - subgradient[j]
                diagonal = own * own * curvature[j]
                for k in range(min(j + 1, rank)):
                    slope = add_reassociable(slope, row[k] * gradient[k])
                    diagonal = add_reassociable(diagonal, row[k] * row[k] * curvature[k])
                free = coef[j] * diagonal - slope
                change = (free - min(max(free, -l1), l1)) / diagonal - coef[j]
                coef[j] += change
                gradient[j] += change * own * curvature[j]
                for k in range(min(j + 1, rank) if change else 0):
                    gradient[k] += change * row[k] * curvature[k]
                decrease += change * change * diagonal
            first_decrease = first_decrease if sweep else decrease
            if decrease <= SWEEP_TOLERANCE * first_decrease:
                break


def apply_l1(
    whitening: Whitening,
    curvature: np.ndarray,
    l1: float,
    coef: np.ndarray,
    subgradient: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the `subgradient` that earlier steps applied by that of a penalty of `l1`.

    Returns the new coefficients and subgradient. Both have a row for the intercept, as does the
    whitened `curvature`. What coordinate descent leaves undone is applied by later calls.
    """
    factor = whitening.factor
    n_features, rank = factor.shape
    by_class = [array[1:].T.copy() for array in (curvature, subgradient, coef)]
    gradient = np.zeros_like(by_class[0])
    matrix = n_features, rank, factor, whitening.residual_std
    _descend_coordinates(len(gradient), *matrix, l1, *by_class, gradient)
    features = by_class[2].T
    intercept = coef[0] - whitening.mean @ (features - coef[1:])
    subgradient = subgradient.copy()
    subgradient[1:] -= factor @ gradient.T[:rank]
    subgradient[1 + rank :] -= whitening.residual_std[:, None] * gradient.T[rank:]
    return np.vstack((intercept, features)), subgradient


def remove_common_shift(coef: np.ndarray, l1: float, l2: float) -> np.ndarray:
    """A shift of all classes changes only the penalty, which would take long to remove it."""
    if coef.shape[1] == 1:
        return coef
    shifted = coef - np.sort(coef, axis=1)[:, coef.shape[1] // 2, None]
    gain = l1 * (abs(coef) - abs(shifted)) + l2 / 2 * (coef * coef - shifted * shifted)
    is_better = gain.sum(axis=1) > 1e-9 * l1 * abs(coef).sum(axis=1)
    is_better[0] = False
    return np.where(is_better[:, None], shifted, coef)
