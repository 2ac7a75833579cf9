"""Rounds a solution to float32, where that leaves it at the minimum."""

import numpy as np

from fastlogit._solvers.iterate import Problem

MAX_ROUNDING_INCREASE = 1e-7  # of the objective, relative to it


def round_to_float32(problem: Problem, parameters: np.ndarray) -> np.ndarray:
    """Returns `parameters` itself if rounding would cross a bound or increase the objective.

    Columns with large means or near collinearity need coefficients that cancel to more digits.
    """
    data_term = problem.data_term
    penalty = problem.create_penalty()
    with np.errstate(over="ignore"):
        rounded = parameters.astype(np.float32)
    coef = parameters[: -data_term.size.n_logits]
    rounded_coef = rounded[: coef.size].astype(np.float64)
    feasible_coef = rounded_coef.copy()
    penalty.clip_to_bounds(feasible_coef)
    if not (np.isfinite(rounded).all() and np.array_equal(feasible_coef, rounded_coef)):
        return parameters
    data_term.set_parameters(parameters)
    data_term.set_direction(rounded - parameters)
    objective = data_term.evaluate_step(0.0)[0] + penalty.compute_value(coef)
    rounded_objective = data_term.evaluate_step(1.0)[0] + penalty.compute_value(rounded_coef)
    return rounded if rounded_objective <= (1 + MAX_ROUNDING_INCREASE) * objective else parameters
