"""Matches a model's predicted class rates to those of the rows that it was just trained on.

Steps favor the latest rows, which leaves a rare class's rate off by their sampling noise.
"""

import numpy as np
from scipy.special import expit, softmax

MAX_CURVATURE = 1500.0  # of a class, summed over all rows; more leaves under 1.5% of noise
MIN_BATCH_FRACTION = 0.2  # of all rows; a smaller batch says too little beside the rest
MAX_ITERATIONS = 20
TOLERANCE = 1e-3


def compute_intercept_shift(
    logits: np.ndarray, weight: np.ndarray, class_totals: np.ndarray, history: np.ndarray
) -> np.ndarray:
    """Newton's method on the intercepts. `history` is the curvature of all earlier rows.

    `logits` may be a sample, whose `weight` is scaled to the `class_totals` of the batch.
    """
    is_binary = logits.shape[1] == 1
    weight = weight * (class_totals.sum() / weight.sum())
    observed = class_totals[1:] if is_binary else class_totals
    prior = history + 0.5  # keeps the shift finite for a class with no rows
    shift = np.zeros(logits.shape[1])
    for _ in range(MAX_ITERATIONS):
        probabilities = expit(logits + shift) if is_binary else softmax(logits + shift, axis=1)
        predicted = weight @ probabilities
        # For a softmax, `predicted` bounds the Hessian, so that the classes can step together.
        curvature = predicted - weight @ probabilities**2 if is_binary else predicted
        step = ((observed - predicted - prior * shift) / (curvature + prior)).clip(-1, 1)
        shift += step
        if np.abs(step).max() < TOLERANCE:
            break
    return shift
