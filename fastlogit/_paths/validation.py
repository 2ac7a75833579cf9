"""Validates the parameters that `compute_regularization_path` and LogisticRegressionCV share."""

import warnings
from typing import Any

import numpy as np

from fastlogit._paths.problem import FeaturePenalty, SolverOptions
from fastlogit._validation import checks, parameters, scalars

MIN_C = 1e-300  # the reciprocal must be finite


def validate_grid(Cs: Any) -> int | np.ndarray:
    """A count, or a float64 vector."""
    if np.ndim(Cs) == 0:
        if scalars.is_integer(Cs) and Cs >= 1:
            return int(Cs)
        raise ValueError(f"Cs must be an integer of at least 1 or a sequence, got {Cs!r}")
    values = checks.as_real_array(Cs, "Cs").astype(np.float64)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"Cs must be a non-empty sequence of numbers, got {Cs!r:.80}")
    if (is_invalid := ~(values >= MIN_C)).any():
        found = checks.format_first_match(values, is_invalid, "Cs")
        raise ValueError(f"Cs must be above 0, got {found}")
    return values


def validate_options(fit_intercept: Any, tol: Any, max_iter: Any) -> SolverOptions:
    return SolverOptions(
        scalars.check_bool(fit_intercept, "fit_intercept"),
        scalars.check_non_negative(tol, "tol"),
        scalars.check_integer(max_iter, "max_iter", 0),
    )


def validate_feature_penalty(
    penalty_factor: Any, lower_bounds: Any, upper_bounds: Any, n_features: int, n_logits: int
) -> FeaturePenalty:
    factors = parameters.validate_penalty_factor(penalty_factor, n_features)
    bounds = parameters.validate_bounds(lower_bounds, upper_bounds, (n_logits, n_features))
    return FeaturePenalty.create(
        (n_features, n_logits), factors, bounds and [bound.T for bound in bounds]
    )


def warn_if_not_converged(Cs: np.ndarray, is_converged: np.ndarray, options: SolverOptions) -> None:
    """`is_converged` has an element for each of `Cs`."""
    if not is_converged.all():
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(
            f"the fits for C in {Cs[~is_converged].tolist()!r:.200} did not converge to "
            f"tol={options.tol} in max_iter={options.max_iter} iterations; raise max_iter, remove "
            "nearly collinear columns, or lower Cs",
            ConvergenceWarning,
            stacklevel=3,
        )
