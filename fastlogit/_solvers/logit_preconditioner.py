"""An approximate Hessian for one logit's parameters.

Columns are centered on their curvature-weighted means, which removes the Hessian's largest
eigenvalue. The intercept and some columns get a dense block, and the other columns a diagonal.
"""

import functools

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import parallel_kernel
from fastlogit._jit.intrinsics import Pointer, add_reassociable, muladd
from fastlogit._jit.scalar_math import exp_negative, log_from_exponent, split_exponent
from fastlogit._linalg.cholesky import CholeskyFactor
from fastlogit._linalg.vectors import GRAIN_SIZE, add_scaled
from fastlogit._solvers.damping import TINY, VARIANCE_RESOLUTION, compute_diagonal_damping
from fastlogit._solvers.penalty import Strength, compute_l2_gap_bound, select_strength

DIAGONAL_WORK = 4  # for one column, in matrix entries


@parallel_kernel
def _compute_inverse_diagonal(
    start: int,
    stop: int,
    first_moments: Pointer,
    second_moments: Pointer,
    total_curvature: float,
    l2: Pointer,
    l2_stride: int,
    frequency_exponent: float,
    centers: Pointer,
    inverse_diagonal: Pointer,
) -> None:
    for j in range(start, stop):
        first = first_moments[j]
        second = second_moments[j]
        centers[j] = first / total_curvature
        variance = max(second - centers[j] * first, VARIANCE_RESOLUTION * second)
        if frequency_exponent > 0 and variance > 0:
            # Divide by (1 + the column's curvature-weighted frequency) ** frequency_exponent.
            exponent, mantissa = split_exponent(1 + first * first / second)
            variance *= exp_negative(frequency_exponent * log_from_exponent(exponent, mantissa))
        diagonal = variance + l2[j * l2_stride]
        inverse_diagonal[j] = 1 / diagonal if diagonal > TINY else 0.0


@parallel_kernel
def _solve_diagonal(
    start: int,
    stop: int,
    gradient: Pointer,
    intercept_gradient: float,
    centers: Pointer,
    inverse_diagonal: Pointer,
    out: Pointer,
) -> tuple[float]:
    """Returns the solution's contribution to the mean logit."""
    mean_logit = 0.0
    for j in range(start, stop):
        out[j] = muladd(-intercept_gradient, centers[j], gradient[j]) * inverse_diagonal[j]
        mean_logit = add_reassociable(mean_logit, centers[j] * out[j])
    return (mean_logit,)


class LogitPreconditioner:
    """Vectors have an element for each feature, then the intercept. Call `set_block` first."""

    def __init__(
        self,
        first_moments: np.ndarray,
        second_moments: np.ndarray,
        l2: Strength,
        frequency_exponent: float,
        fit_intercept: bool,
    ) -> None:
        n_features = first_moments.size - 1
        self.total_curvature = max(float(first_moments[-1]), TINY)
        self.centers = np.empty(n_features)
        self._inverse_diagonal = np.empty(n_features)
        self._first_moments = first_moments
        self._second_moments = second_moments
        self._l2 = l2
        self._fit_intercept = fit_intercept
        get_active_config().run_kernel(
            DIAGONAL_WORK * n_features,
            _compute_inverse_diagonal,
            n_features,
            GRAIN_SIZE,
            first_moments,
            second_moments,
            self.total_curvature,
            np.array(l2, np.float64, ndmin=1),
            np.ndim(l2),
            frequency_exponent,
            self.centers,
            self._inverse_diagonal,
        )

    def set_block(self, columns: np.ndarray, block: np.ndarray, is_sampled: bool) -> None:
        """`block` is the loss's Hessian in the centered `columns` and the intercept."""
        second_moments = self._second_moments[columns]
        centers = self.centers[columns]
        full_variances = np.zeros(columns.size)
        if is_sampled:
            full_variances = second_moments * (1 - VARIANCE_RESOLUTION)
            full_variances -= centers * self._first_moments[columns]
        diagonal = block.reshape(-1)[:: len(block) + 1][:-1]
        variances = diagonal - block[-1, :-1] ** 2 / max(block[-1, -1], TINY)
        features = None if self._fit_intercept else columns
        damping = compute_diagonal_damping(variances, second_moments, full_variances, features)
        diagonal += damping + select_strength(self._l2, columns)
        self._inverse_diagonal[columns] = 0
        self._columns = columns
        self._block = block
        # The derivatives of the uncentered intercept with respect to the block's variables.
        self._intercept_jacobian = np.append(-centers, 1)

    @functools.cached_property
    def block_factor(self) -> CholeskyFactor:
        return CholeskyFactor(self._block)

    @functools.cached_property
    def _intercept_response(self) -> np.ndarray:
        """The solution for a unit Lagrange multiplier on the constraint intercept = 0."""
        unit_vector = np.zeros(self.centers.size + 1)
        unit_vector[-1] = 1
        return self._solve_with_intercept(unit_vector)

    def _solve_with_intercept(self, gradient: np.ndarray) -> np.ndarray:
        n_features = self.centers.size
        intercept_gradient = float(gradient[-1])
        solution = np.empty(gradient.size)
        result = get_active_config().run_kernel(
            n_features,
            _solve_diagonal,
            n_features,
            GRAIN_SIZE,
            gradient,
            intercept_gradient,
            self.centers,
            self._inverse_diagonal,
            solution,
        )
        block_gradient = intercept_gradient * self._intercept_jacobian
        block_gradient[:-1] += gradient[self._columns]
        block_solution = self.block_factor.solve(block_gradient)
        solution[self._columns] = block_solution[:-1]
        solution[-1] = block_solution @ self._intercept_jacobian - result.total
        return solution

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        solution = self._solve_with_intercept(gradient)
        if not self._fit_intercept:
            response = self._intercept_response
            if response[-1] > 0:
                add_scaled(solution, -solution[-1] / response[-1], response, out=solution)
            solution[-1] = 0
        return solution

    def compute_gap_bound(self, gradient: np.ndarray, loss: float) -> float:
        """The bound from strong convexity for centered columns, plus the intercept's decrement."""
        intercept_gradient = float(gradient[-1])
        curvature = min(self.total_curvature, max(loss, TINY))  # Σ h never exceeds the loss
        centered_gradient = add_scaled(gradient[:-1], -intercept_gradient, self.centers)
        intercept_decrement = intercept_gradient * intercept_gradient / curvature
        return compute_l2_gap_bound(centered_gradient, self._l2) + intercept_decrement
