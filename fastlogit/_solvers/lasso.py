"""Newton's subproblem: a dense quadratic with an L1 penalty and bounds, by an active-set method."""

import numpy as np

from fastlogit._jit.decorators import serial_kernel
from fastlogit._jit.intrinsics import Pointer, add_reassociable, offset_pointer
from fastlogit._linalg.cholesky import CholeskyFactor, apply_givens_update
from fastlogit._solvers.penalty import Penalty

MAX_ROUNDS = 12
DECREASE_TOLERANCE = 1e-3  # of one round, relative to all rounds
MAX_DELETIONS_PER_CALL = 8  # Python handles Ctrl-C only between calls


@serial_kernel
def _advance_to_minimum(
    size: int,
    factor: Pointer,
    rhs: Pointer,
    lower: Pointer,
    upper: Pointer,
    coef: Pointer,
    step: Pointer,
) -> bool:
    """Follow Newton's step factor⁻¹·rhs, and return whether its end was reached.

    A coefficient that reaches `lower` or `upper` is fixed there and deleted from the factor.
    """
    for _ in range(MAX_DELETIONS_PER_CALL):
        step_size = 1.0
        blocking = -1
        for j in range(size - 1, -1, -1):
            row = offset_pointer(factor, j * size)
            known_terms = 0.0
            for k in range(j + 1, size):
                known_terms = add_reassociable(known_terms, row[k] * step[k])
            step[j] = (rhs[j] - known_terms) / row[j] if row[j] != 0 else 0.0
            new_value = coef[j] + step_size * step[j]
            if (step[j] < 0 and new_value < lower[j]) or (step[j] > 0 and new_value > upper[j]):
                limit = lower[j] if step[j] < 0 else upper[j]
                step_size = max(0.0, (limit - coef[j]) / step[j])
                blocking = j
        for j in range(size):
            coef[j] += step_size * step[j]
            rhs[j] *= 1 - step_size
        if blocking < 0:
            return True
        coef[blocking] = lower[blocking] if step[blocking] < 0 else upper[blocking]
        row = offset_pointer(factor, blocking * size)
        row[blocking] = 0.0
        apply_givens_update(size, factor, blocking + 1, row, rhs, rhs[blocking])
    return False


def solve_subproblem(
    matrix: np.ndarray, rows: np.ndarray, gradient: np.ndarray, penalty: Penalty, coef: np.ndarray
) -> np.ndarray:
    """The step from `coef`, for the Hessian matrix + rowsᵀ·rows.

    The Hessian and the gradient include the L2 term. Steps to 0 are exact.
    """
    if penalty.is_smooth:
        return CholeskyFactor(matrix, rows).solve(-gradient)
    new_coef = coef.copy()
    new_gradient = gradient
    total_decrease = 0.0
    for round_index in range(MAX_ROUNDS):
        is_free = penalty.find_free(new_coef)
        entering = np.flatnonzero(~is_free & penalty.find_violations(new_coef, new_gradient))
        # The last rows of the factor are the cheapest to delete.
        active = np.concatenate((np.flatnonzero(is_free), entering))
        if not (entering if round_index else active).size:
            break
        start = new_coef[active]
        segments = penalty.restrict_to(active).choose_segments(start, new_gradient[active])
        factor = CholeskyFactor(matrix[np.ix_(active, active)], rows[:, active])
        rhs = factor.solve_lower(-new_gradient[active] - segments.l1_gradient)
        scaled_start = start / factor.scale
        lower = segments.lower / factor.scale
        upper = segments.upper / factor.scale
        scaled = scaled_start.copy()
        workspace = np.empty(active.size)
        arguments = active.size, factor.lower.T, rhs, lower, upper, scaled, workspace
        while not _advance_to_minimum(*arguments):
            pass
        step = (scaled - scaled_start) * factor.scale
        step = np.where(scaled == lower, segments.lower - start, step)
        step = np.where(scaled == upper, segments.upper - start, step)
        previous_coef = new_coef.copy()
        new_coef[active] += step
        penalty.snap_to_bounds(new_coef, previous_coef)

        previous_gradient = new_gradient
        new_gradient = gradient + matrix @ (new_coef - coef) + rows @ (new_coef - coef) @ rows
        mean_gradient = (previous_gradient[active] + new_gradient[active]) / 2
        decrease = -step @ (mean_gradient + segments.l1_gradient)
        total_decrease += decrease
        if round_index and decrease <= DECREASE_TOLERANCE * total_decrease:
            break
    return new_coef - coef
