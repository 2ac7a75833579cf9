"""Lower limits on estimated curvature, which keep steps bounded despite rounding errors."""

import numpy as np

TINY = 1e-300  # replaces 0 as a divisor
MIN_DIAGONAL = 1e-200  # of a Hessian; a gradient divided by it does not overflow

# Relative to a column's second moment Σ h·x², where h is a row's curvature.
VARIANCE_RESOLUTION = 1e-12  # of a variance that is computed from uncentered moments
CONSTANT_VARIANCE = 1e-26  # a smaller variance of a centered column is rounding error
MIN_CURVATURE = 1e-19  # bounds the step that a gradient's rounding error causes
CONSTANT_COLUMN_CURVATURE = 1e-8

IMPLICIT_INTERCEPT_FACTOR = 1e-14  # multiplies CONSTANT_COLUMN_CURVATURE


def compute_diagonal_damping(
    variances: np.ndarray,
    second_moments: np.ndarray,
    full_variances: np.ndarray,
    features: np.ndarray | None,
) -> np.ndarray:
    """What to add to `variances`, the diagonal of a Hessian block of centered columns.

    A sample of rows may miss a column's few large entries, so `full_variances` holds the variances
    over all rows, or 0 if the block has all rows. A constant column gets a large curvature, since
    its gradient is rounding error. A model with no intercept passes each element's feature index
    in `features`, and its largest constant column is left free to act as the intercept.
    """
    estimates = np.maximum(variances, full_variances / 2)
    is_constant = estimates <= CONSTANT_VARIANCE * second_moments
    constant_curvatures = CONSTANT_COLUMN_CURVATURE * second_moments
    if features is not None and is_constant.any():
        implicit_intercept = features[(second_moments * is_constant).argmax()]
        constant_curvatures[features == implicit_intercept] *= IMPLICIT_INTERCEPT_FACTOR
    curvatures = estimates + MIN_CURVATURE * second_moments
    return np.where(is_constant, constant_curvatures, curvatures) - variances
