"""A proximal quasi-Newton method for few coefficients, whose dense Hessian serves many penalties.

On tall data a Hessian costs many passes over X, so it is estimated from a sample of the rows,
corrected by BFGS updates, and recomputed only when the logits have moved.
"""

import numpy as np

from fastlogit._linalg import cholesky
from fastlogit._objectives.data_term import LocalDataTerm
from fastlogit._paths import problem
from fastlogit._paths.problem import FeaturePenalty, Solution, SolverOptions, Strength
from fastlogit._paths.quadratic import Quadratic, minimize_quadratic

SAMPLED_ROWS_PER_COLUMN = 80
MIN_SAMPLED_ROWS = 5000
MAX_SAMPLING_ERROR = 0.4  # relative, on the Hessian's diagonal
MAX_LOGIT_DRIFT = 1.0  # a row's curvature changes by at most a factor of exp(this)
# Newton steps move an outlier's logit by about 1 while its curvature hides a larger decrease.
MAX_FINAL_LOGIT_CHANGE = 0.35
DECREASE_FACTOR = 0.4  # of `tol`, for the predicted decrease of the last step
SLOW_RATE = 0.2  # of successive predicted decreases; a slower one calls for a better Hessian
MAX_RIDGE_COST = 1e-2  # relative to the predicted decrease; beyond it, the ridge limits the step
MAX_STALLED_STEPS = 8
# Relative to a column's mean square.
CONSTANT_VARIANCE = 1e-26  # rounding errors account for this much
MIN_VARIANCE = 1e-19


class GramNewtonSolver:
    """Each call of `solve` starts from the last point that was evaluated.

    Vectors are flat and refer to centered columns, so that their intercepts are mean logits.
    """

    def __init__(
        self,
        data_term: LocalDataTerm,
        penalty: FeaturePenalty,
        fit_intercept: bool,
        initial_parameters: np.ndarray,
    ) -> None:
        self._data_term = data_term
        self._shape = initial_parameters.shape
        self._is_bounded = not penalty.is_uniform
        self._fit_intercept = fit_intercept
        n_rows = data_term.size.n_rows
        n_logits = self._shape[1]
        intercept_bounds = np.full(n_logits, np.inf if fit_intercept else 0.0)
        self._factors = np.append(penalty.factors, np.zeros(n_logits))
        self._lower = np.append(penalty.lower, -intercept_bounds)
        self._upper = np.append(penalty.upper, intercept_bounds)
        sampled_rows = max(MIN_SAMPLED_ROWS, SAMPLED_ROWS_PER_COLUMN * self._shape[0])
        # A sample would miss the rare columns of a sparse matrix.
        self._sample_fraction = min(1.0, sampled_rows / n_rows) if data_term.size.is_dense else 1.0

        data_term.set_parameters(initial_parameters.ravel())
        sums, squares = data_term.compute_hessian_moments()
        sums_by_logit = sums.reshape(self._shape)
        sums = sums_by_logit.sum(axis=1)
        self._squares = squares.reshape(self._shape).max(axis=1).repeat(n_logits)
        self._centers = np.zeros(len(sums) - 1)
        if fit_intercept and sums[-1] > 0:
            self._centers = sums[:-1] / sums[-1]
        parameters = initial_parameters.copy()
        parameters[-1] += self._centers @ parameters[:-1]
        self._parameters = parameters.ravel()
        self._refresh_hessian()
        centers = np.append(self._centers, 0)[:, None]
        diagonal = squares - (centers * (2 * sums_by_logit - centers * sums_by_logit[-1])).ravel()
        self._enlarge_sample(diagonal)
        self._loss, gradient = data_term.compute_loss_and_gradient()
        self._gradient = self._center_gradient(gradient)
        self._initial_loss = self._loss

    def _center_gradient(self, gradient: np.ndarray) -> np.ndarray:
        table = gradient.reshape(self._shape)
        table[:-1] -= self._centers[:, None] * table[-1]
        return gradient

    def _uncenter(self, vector: np.ndarray) -> np.ndarray:
        table = vector.reshape(self._shape).copy()
        table[-1] -= self._centers @ table[:-1]
        return table

    def _refresh_hessian(self) -> None:
        size, n_logits = self._shape
        hessian = self._data_term.compute_hessian(
            np.arange(size - 1),
            self._centers,
            np.ones((n_logits, size), bool),
            self._sample_fraction,
        )
        by_logit = hessian.reshape(n_logits, size, n_logits, size)
        self._hessian = np.ascontiguousarray(by_logit.transpose(1, 0, 3, 2)).reshape(hessian.shape)
        # The gradient of a constant column is rounding error, which must not cause a large step.
        diagonal = self._hessian.diagonal()
        is_constant = diagonal.reshape(self._shape).max(axis=1).repeat(n_logits)
        is_constant = is_constant <= CONSTANT_VARIANCE * self._squares
        floors = np.where(is_constant, 1e-8, MIN_VARIANCE) * self._squares
        self._hessian.flat[:: len(hessian) + 1] += floors + np.finfo(float).tiny
        self._logit_drift = 0.0

    def _enlarge_sample(self, diagonal: np.ndarray) -> None:
        """Add rows until the Hessian has about this diagonal, as it may not for rare features."""
        max_errors = MAX_SAMPLING_ERROR * diagonal + 1e-7 * self._squares
        while self._sample_fraction < 1:
            if (np.abs(self._hessian.diagonal() - diagonal) <= max_errors).all():
                return
            self._improve_hessian()

    def _improve_hessian(self) -> bool:
        """Recompute it, from more rows if it was current. Returns False if it was exact."""
        if self._logit_drift < MAX_FINAL_LOGIT_CHANGE:
            if self._sample_fraction == 1 and self._logit_drift == 0:
                return False
            self._sample_fraction = min(1.0, 4 * self._sample_fraction)
        self._refresh_hessian()
        return True

    def _update_hessian(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        """The BFGS update, unless the step's curvature is noise or far from the Hessian's."""
        predicted_change = self._hessian @ step
        curvature = step @ gradient_change
        predicted_curvature = step @ predicted_change
        is_resolved = curvature > problem.ROUNDING_TOLERANCE * self._loss
        if is_resolved and predicted_curvature / 8 < curvature < 8 * predicted_curvature:
            vectors = np.array([gradient_change, predicted_change])
            self._hessian += (vectors.T / [curvature, -predicted_curvature]) @ vectors

    def _create_quadratic(self, l1: np.ndarray, l2: np.ndarray) -> Quadratic:
        hessian = self._hessian.copy()
        hessian.flat[:: len(hessian) + 1] += l2
        gradient = self._gradient + l2 * self._parameters
        return Quadratic(self._parameters, gradient, hessian, l1, self._lower, self._upper)

    def _minimize_model(self, quadratic: Quadratic, strength: Strength) -> np.ndarray:
        if strength.l1 or self._is_bounded or not self._fit_intercept:
            return minimize_quadratic(quadratic)
        return quadratic.origin - cholesky.CholeskyFactor(quadratic.hessian).solve(
            quadratic.gradient
        )

    def _take_step(
        self, target: np.ndarray, l1: np.ndarray, l2: np.ndarray, objective: float, decrease: float
    ) -> tuple[float, float]:
        """Move toward `target`. Returns the step size, and the full step's largest logit change."""
        data_term = self._data_term
        step = target - self._parameters
        loss, gradient = data_term.move_and_evaluate(self._uncenter(target).ravel())
        logit_change = data_term.compute_max_logit_change()

        def compute_objective(step_size: float) -> float:
            trial_loss = loss
            if step_size != 1:
                if step_size == 0.5:  # the full step was rejected, and may have overflowed
                    data_term.set_parameters(self._uncenter(self._parameters).ravel())
                    data_term.set_direction(self._uncenter(step).ravel())
                trial_loss = data_term.evaluate_step(step_size)[0]
            return trial_loss + problem.compute_penalty(self._parameters + step_size * step, l1, l2)

        step_size = problem.search_step_size(compute_objective, objective, decrease)
        if not step_size:
            return 0.0, logit_change
        if step_size != 1:
            step *= step_size
            target = self._parameters + step
            data_term.apply_step(step_size)
            loss, gradient = data_term.compute_loss_and_gradient()
        gradient = self._center_gradient(gradient)
        self._update_hessian(step, gradient - self._gradient)
        self._parameters = target
        self._loss = loss
        self._gradient = gradient
        self._logit_drift += step_size * logit_change
        return step_size, logit_change

    def solve(self, strength: Strength, options: SolverOptions) -> Solution:
        """The solution is not converged if the Hessian is too ill-conditioned to confirm it."""
        l1 = strength.l1 * self._factors
        l2 = strength.l2 * self._factors
        last_decrease = np.inf
        is_local = False  # whether the last step left every row's curvature about the same
        stalled_count = 0
        n_iter = 0
        while n_iter < options.max_iter and stalled_count < MAX_STALLED_STEPS:
            n_iter += 1
            objective = self._loss + problem.compute_penalty(self._parameters, l1, l2)
            quadratic = self._create_quadratic(l1, l2)
            target = self._minimize_model(quadratic, strength)
            decrease = quadratic.compute_decrease(target)
            is_small = decrease <= DECREASE_FACTOR * options.tol * objective
            if (is_small and is_local) or decrease <= problem.MIN_DECREASE * objective:
                # This last step is not evaluated, which saves a pass.
                step = target - self._parameters
                ridge_cost = cholesky.MIN_RIDGE * (quadratic.hessian.diagonal() @ (step * step))
                noise = 1e-3 * problem.MIN_DECREASE * objective
                is_converged = bool(ridge_cost <= max(MAX_RIDGE_COST * decrease, noise))
                solution = target if is_converged else self._parameters
                return Solution(self._uncenter(solution), n_iter, is_converged)
            step_size, logit_change = self._take_step(target, l1, l2, objective, decrease)
            is_local = step_size == 1 and logit_change < MAX_FINAL_LOGIT_CHANGE
            if not any(strength) and self._loss <= problem.VANISHED_OBJECTIVE * self._initial_loss:
                return Solution(self._uncenter(self._parameters), n_iter, True)
            if step_size * decrease < problem.MIN_DECREASE * objective:
                stalled_count += 1
            is_slow = step_size < 1 or decrease > SLOW_RATE * last_decrease
            last_decrease = decrease
            if is_slow or self._logit_drift > MAX_LOGIT_DRIFT:
                last_decrease = np.inf
                if not self._improve_hessian() and not step_size:
                    break
        return Solution(self._uncenter(self._parameters), n_iter, False)
