"""An exact line search: safeguarded Newton's method on a convex function of the step size."""

import math
from collections.abc import Callable

MAX_EVALUATIONS = 60
ROUNDING_TOLERANCE = 1e-13  # the relative increase of an objective that rounding may cause
# The strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, 2006, section 3.1).
SUFFICIENT_DECREASE = 0.1
CURVATURE_CONDITION = 0.05
MAX_UNEVALUATED_CORRECTION = 0.1  # the last Newton correction, relative to the step size
MIN_BRACKET_RATIO = 0.99
MAX_NEWTON_GROWTH = 16  # of the step size, in one evaluation
EXPANSION_FACTOR = 4
CONTRACTION_FACTOR = 16


def _choose_fallback_step_size(lower: float, upper: float) -> float:
    """Geometric bisection, or a move away from the only end of the bracket that is known."""
    if upper == math.inf:
        return EXPANSION_FACTOR * lower
    return math.sqrt(lower * upper) if lower else upper / CONTRACTION_FACTOR


def search_step_size(
    evaluate: Callable[[float], tuple[float, float, float]],
    initial_derivative: float,
    step_size: float,
    expansion_limit: float = math.inf,
) -> float:
    """Start at `step_size`, and return the first result beyond `expansion_limit` at the latest.

    `evaluate` returns the function's increase less its rounding tolerance, and two derivatives.
    """
    lower = 0.0
    upper = math.inf
    for _ in range(MAX_EVALUATIONS):
        increase, derivative, curvature = evaluate(step_size)
        if derivative < 0:
            lower = step_size
        else:  # also for NaN
            upper = step_size
        candidate = step_size - derivative / curvature if curvature > 0 else math.nan
        # A small positive derivative may still be far past the minimum.
        if abs(derivative) <= -CURVATURE_CONDITION * initial_derivative and (
            derivative <= 0 or increase <= SUFFICIENT_DECREASE * step_size * initial_derivative
        ):
            is_close = abs(candidate - step_size) < MAX_UNEVALUATED_CORRECTION * step_size
            return candidate if is_close else step_size
        # At a nondifferentiable minimum, the curvature condition never holds.
        if lower > min(MIN_BRACKET_RATIO * upper, expansion_limit):
            break
        if not lower < candidate < min(upper, MAX_NEWTON_GROWTH * step_size):
            candidate = _choose_fallback_step_size(lower, upper)
        step_size = candidate
    return lower
