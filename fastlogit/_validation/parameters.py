"""Validates the parameters that define a penalty, with no import of scikit-learn."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from fastlogit._validation import checks
from fastlogit._validation.scalars import (
    check_choice,
    check_fraction,
    check_non_negative,
    check_positive,
)

PENALTY_NAMES = ("deprecated", "l1", "l2", "elasticnet", "none", None)
DEFAULT_C = 1.0


class PenaltyStrengths(NamedTuple):
    """The factors of ‖w‖₁ and ‖w‖²/2 in an objective with the summed loss."""

    l1: float
    l2: float


def compute_penalties(
    C: Any, l1_ratio: Any, penalty: Any = "deprecated", alpha: Any = None
) -> PenaltyStrengths:
    """From the `LogisticRegression` parameters of the same names."""
    check_choice(penalty, PENALTY_NAMES, "penalty")
    strength = 0.0 if math.inf == C else 1 / check_positive(C, "C")
    if alpha is not None:
        if C != DEFAULT_C:
            raise ValueError(f"pass either C or alpha = 1/C, got C={C!r} and alpha={alpha!r}")
        strength = check_non_negative(alpha, "alpha")
    if l1_ratio is None and penalty == "elasticnet":
        raise ValueError("penalty='elasticnet' needs an l1_ratio, got l1_ratio=None")
    requested_ratio = check_fraction(l1_ratio or 0.0, "l1_ratio")
    if penalty in (None, "none"):
        if strength not in (0, 1 / DEFAULT_C):
            ignored = f"C={C!r}" if alpha is None else f"alpha={alpha!r}"
            warnings.warn(f"penalty={penalty!r} overrides {ignored}", stacklevel=4)
        return PenaltyStrengths(0.0, 0.0)
    ratio = {"l1": 1.0, "l2": 0.0}.get(penalty, requested_ratio)
    if requested_ratio not in (0, ratio):
        warnings.warn(f"penalty={penalty!r} overrides l1_ratio={requested_ratio}", stacklevel=4)
    return PenaltyStrengths(strength * ratio, strength * (1 - ratio))


def validate_penalty_factor(penalty_factor: Any, n_features: int) -> np.ndarray | None:
    """A float64 vector with an element for each feature, or None for None."""
    if penalty_factor is None:
        return None
    factors = checks.as_real_array(penalty_factor, "penalty_factor").astype(np.float64)
    checks.check_shape(factors, (n_features,), "penalty_factor", "the features of X")
    is_invalid = ~(np.isfinite(factors) & (factors >= 0))
    if is_invalid.any():
        element = checks.format_first_match(factors, is_invalid, "penalty_factor")
        raise ValueError(f"penalty_factor must be finite and not negative, got {element}")
    return factors


def _validate_bound(
    value: Any, name: str, unbounded: float, coef_shape: tuple[int, int]
) -> np.ndarray:
    bound = checks.as_real_array(unbounded if value is None else value, name).astype(np.float64)
    if bound.shape not in ((), coef_shape[1:], coef_shape):
        raise ValueError(
            f"{name} must be a number or have shape {coef_shape[1:]} or {coef_shape} to match "
            f"coef_, got shape {bound.shape}"
        )
    is_invalid = np.isnan(bound) | (bound == -unbounded)
    if is_invalid.any():
        element = checks.format_first_match(bound, is_invalid, name)
        raise ValueError(f"{name} must be finite or {unbounded}, got {element}")
    return bound


def validate_bounds(
    lower_bounds: Any, upper_bounds: Any, coef_shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Both as read-only float64 arrays of `coef_shape`, or None if no bound is finite."""
    if lower_bounds is None and upper_bounds is None:
        return None
    lower = _validate_bound(lower_bounds, "lower_bounds", -math.inf, coef_shape)
    upper = _validate_bound(upper_bounds, "upper_bounds", math.inf, coef_shape)
    is_crossed = lower > upper
    if is_crossed.any():
        lower, upper = np.broadcast_arrays(lower, upper)
        raise ValueError(
            "lower_bounds must not exceed upper_bounds, got "
            f"{checks.format_first_match(lower, is_crossed, 'lower_bounds')} and "
            f"{checks.format_first_match(upper, is_crossed, 'upper_bounds')}"
        )
    if np.isinf(lower).all() and np.isinf(upper).all():
        return None
    return np.broadcast_to(lower, coef_shape), np.broadcast_to(upper, coef_shape)
