"""Newton's method with preconditioned conjugate gradients, for several folds in lockstep.

It serves two classes, an L2 penalty and a sparse X. See Hsia, Chiang and Lin (2018),
"Preconditioned conjugate gradient methods in truncated Newton frameworks for large-scale linear
classification".
"""

from typing import NamedTuple

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._matrices.dataset import Rows
from fastlogit._paths.fold_products import FoldMatrix
from fastlogit._paths.problem import RowLoss, Solution, SolverOptions
from fastlogit._solvers import line_search
from fastlogit._threads import ROW_WORK

MIN_TOL = 1e-8  # float32 gradients cannot confirm a smaller one
MIN_RELATIVE_VARIANCE = 1e-4  # of a column, relative to its mean square
MAX_NEWTON_ITERATIONS = 30  # for one penalty
MAX_CG_ITERATIONS = 200
FORCING_TERM = 0.01  # of the preconditioned residual's squared norm
DAMPING_EXPONENT = 0.2


class _Preconditioner(NamedTuple):
    """A diagonal for the centered columns. The intercepts' means are 0."""

    means: np.ndarray
    reciprocals: np.ndarray

    def center(self, gradient: np.ndarray) -> np.ndarray:
        return gradient - self.means * gradient[:, -1:]

    def solve(self, centered: np.ndarray) -> np.ndarray:
        step = centered * self.reciprocals
        step[:, -1] -= np.vecdot(self.means, step)
        return step


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """As a column. A fold whose residual has vanished gets 0."""
    return np.where(denominator > 0, numerator / denominator, 0)[:, None]


class FoldNewtonSolver:
    """Each call of `solve` starts from the last solutions. Arrays have a row for each fold."""

    def __init__(
        self, rows: Rows, weights: list[np.ndarray], intercepts: np.ndarray, options: SolverOptions
    ) -> None:
        self._matrix = FoldMatrix(rows.X, len(weights))
        self._losses = [RowLoss(rows.y, weight, 1) for weight in weights]
        self._options = options
        self._parameters = np.zeros((len(weights), rows.X.shape[1] + 1))
        self._parameters[:, -1] = intercepts
        self._logits = np.repeat(intercepts[:, None], rows.y.size, axis=1)
        if rows.offset.size:
            self._logits += rows.offset
        self._previous: tuple[np.ndarray, np.ndarray] | None = None  # parameters and logits
        self._evaluate()

    def _evaluate(self) -> None:
        pairs = zip(self._losses, self._logits, strict=True)
        states = [loss.evaluate(logits[None]) for loss, logits in pairs]
        self._loss_values = np.array([state.loss for state in states])
        residuals = np.concatenate([state.residuals for state in states], dtype=np.float32)
        curvature = np.concatenate([state.curvature for state in states], dtype=np.float32)
        self._curvature = self._matrix.interleave(curvature)
        self._loss_gradient = self._matrix.rmatmul(self._matrix.interleave(residuals))

    def _create_preconditioner(self, l2: float) -> _Preconditioner:
        sums, squares = self._matrix.compute_moments(self._curvature)
        means = sums / sums[:, -1:] if self._options.fit_intercept else np.zeros_like(sums)
        means[:, -1] = 0
        variances = np.maximum(squares - means * sums, 1e-6 * squares)
        if sums.shape[1] > self._logits.shape[1]:
            # With more features than rows, the full diagonal would stray into directions that
            # only the penalty determines.
            frequencies = sums * (sums / (squares + np.float32(1e-30)))
            variances *= (1 + frequencies) ** -DAMPING_EXPONENT
        reciprocals = 1 / (variances + l2)
        reciprocals[:, -1] = 1 / variances[:, -1] if self._options.fit_intercept else 0
        return _Preconditioner(means, reciprocals)

    def _bound_gaps(self, centered: np.ndarray, model: _Preconditioner, l2: float) -> np.ndarray:
        """By strong convexity, for a gradient with respect to the centered parameters."""
        coef_part = np.vecdot(centered[:, :-1], centered[:, :-1]) / l2
        return 0.5 * (coef_part + centered[:, -1] ** 2 * model.reciprocals[:, -1])

    def _solve_newton_system(
        self, gradient: np.ndarray, model: _Preconditioner, l2: float, max_gaps: np.ndarray
    ) -> np.ndarray:
        step = np.zeros_like(gradient)
        residual = model.center(-gradient)
        direction = model.solve(residual)
        norms = np.vecdot(residual * model.reciprocals, residual)
        target_norms = FORCING_TERM * norms
        for _ in range(MAX_CG_ITERATIONS):
            product = self._matrix.multiply_gram(self._curvature, direction)
            product[:, :-1] += l2 * direction[:, :-1]
            lengths = _divide(norms, np.vecdot(direction, product))
            step += lengths * direction
            residual -= lengths * model.center(product)
            previous_norms = norms
            norms = np.vecdot(residual * model.reciprocals, residual)
            is_solved = self._bound_gaps(residual, model, l2) <= 0.7 * max_gaps
            if not (~is_solved & (norms > target_norms)).any():
                break
            direction *= _divide(norms, previous_norms)
            direction += model.solve(residual)
        return step

    def _search_line(self, fold: int, step: np.ndarray, change: np.ndarray, l2: float) -> float:
        """The step size that minimizes one fold's objective, where the logits move by `change`."""
        config = get_active_config()
        loss = self._losses[fold]
        coef = self._parameters[fold, :-1]
        penalty_slope = l2 * (coef @ step[:-1])
        penalty_curvature = l2 * (step[:-1] @ step[:-1])
        slope = self._loss_gradient[fold] @ step + penalty_slope
        if not -np.inf < slope < 0:
            return 0.0
        level = self._loss_values[fold] * (1 + line_search.ROUNDING_TOLERANCE)

        def evaluate_step(size: float) -> tuple[float, float, float]:
            result = config.run_kernel(
                ROW_WORK * change.size,
                config.kernels.evaluate_line_search,
                loss.y,
                self._logits[fold],
                change,
                size,
                loss.weight,
            )
            return (
                result.loss - level + size * (penalty_slope + size * penalty_curvature / 2),
                result.derivative + penalty_slope + size * penalty_curvature,
                result.curvature + penalty_curvature,
            )

        return line_search.search_step_size(evaluate_step, slope, 1.0)

    def _move(self, steps: np.ndarray, changes: np.ndarray, l2: float) -> None:
        for fold, (step, change) in enumerate(zip(steps, changes, strict=True)):
            if size := self._search_line(fold, step, change, l2):
                self._parameters[fold] += size * step
                self._logits[fold] += size * change
        self._evaluate()

    def solve(self, l2: float) -> list[Solution]:
        """A solution is not converged if float32 or the iteration limit was insufficient."""
        previous = self._previous
        self._previous = (self._parameters.copy(), self._logits.copy())
        if previous is not None:
            self._move(self._parameters - previous[0], self._logits - previous[1], l2)
        max_iter = min(self._options.max_iter, MAX_NEWTON_ITERATIONS)
        model = self._create_preconditioner(l2)
        for n_iter in range(max_iter + 1):
            coef = self._parameters[:, :-1]
            objectives = self._loss_values + 0.5 * l2 * np.vecdot(coef, coef)
            max_gaps = self._options.tol * objectives
            gradient = self._loss_gradient.copy()
            gradient[:, :-1] += l2 * coef
            gaps = self._bound_gaps(model.center(gradient), model, l2)
            is_converged = gaps <= max_gaps
            if is_converged.all() or n_iter == max_iter or not np.isfinite(gaps).all():
                break
            if n_iter % 3 == 2:
                model = self._create_preconditioner(l2)
            steps = self._solve_newton_system(gradient, model, l2, max_gaps)
            self._move(steps.astype(np.float64), self._matrix.matmul(steps), l2)
        return [
            Solution(parameters[:, None].copy(), n_iter, bool(flag))
            for parameters, flag in zip(self._parameters, is_converged, strict=True)
        ]
