"""Plain Newton's method for small, smooth, well-conditioned problems.

On a small table, the general solver's time is the Python overhead of its safeguards. This solver
has none, and returns None as soon as they may be needed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._functions.logistic import evaluate_logistic
from fastlogit._linalg import blas
from fastlogit._linalg.cholesky import equilibrate_matrix
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows
from fastlogit._matrices.matrix_products import apply_softmax_in_place
from fastlogit._objectives.fill_values import MAX_DYNAMIC_RANGE
from fastlogit._solvers.convergence import (
    FULL_PRECISION_DECREMENT,
    MAX_LOCAL_CHANGE,
    StoppingRule,
)
from fastlogit._solvers.exact import Solution
from fastlogit._solvers.iterate import Problem
from fastlogit._solvers.line_search import ROUNDING_TOLERANCE, SUFFICIENT_DECREASE

MAX_LOGIT_COUNT = 20_000  # rows times logits
MAX_HESSIAN_WORK = 50_000_000  # multiply-adds, to form and factor one Hessian
MAX_BINARY_HESSIAN_WORK = 1_000_000  # the general solver's overhead grows with the classes
MAX_ITERATIONS = 30
MAX_BACKTRACKS = 10
MIN_PIVOT = 1e-9  # of the equilibrated Hessian


class _Evaluation(NamedTuple):
    parameters: np.ndarray  # a row for each column of the design, a column for each logit
    logits: np.ndarray
    objective: float
    residuals: np.ndarray


class _DenseObjective:
    """Over a dense design matrix: centered features and a column of ones, or the features alone."""

    def __init__(self, X: np.ndarray, rows: Rows, problem: Problem) -> None:
        n_rows, n_features = X.shape
        self._rows = rows
        self._n_logits = problem.data_term.size.n_logits
        self._class_indices = rows.y.astype(np.int64)
        factors = (
            np.ones(n_features) if problem.penalty_factors is None else problem.penalty_factors
        )
        l2 = problem.l2 * factors
        self.centers = np.zeros(n_features)
        self.design = X
        if problem.fit_intercept:
            self.centers = np.average(X, axis=0, weights=rows.weight if rows.weight.size else None)
            self.design = np.column_stack((X - self.centers, np.ones(n_rows)))
            l2 = np.append(l2, 0.0)
        self._l2 = l2[:, None]

    def evaluate(self, parameters: np.ndarray) -> _Evaluation:
        _, y, weight, offset = self._rows
        logits = self.design @ parameters
        if offset.size:
            logits += offset[:, None]
        residuals = logits.copy()
        if self._n_logits > 1:
            config = get_active_config()
            loss = apply_softmax_in_place(config, self._class_indices, residuals, weight)
        else:
            loss = evaluate_logistic(
                y, logits.ravel(), weight, 1.0, True, grad=residuals.ravel()
            ).loss
        penalty = np.vdot(self._l2 * parameters, parameters) / 2
        return _Evaluation(parameters, logits, loss + penalty, residuals)

    def compute_gradient(self, evaluation: _Evaluation) -> np.ndarray:
        return self.design.T @ evaluation.residuals + self._l2 * evaluation.parameters

    def compute_hessian(self, logits: np.ndarray) -> np.ndarray:
        """Its variables are ordered by logit, then by column."""
        _, y, weight, _ = self._rows
        if self._n_logits > 1:
            hessian = self._compute_multinomial_hessian(logits)
        else:
            curvatures = np.empty(y.size)
            evaluate_logistic(y, logits.ravel(), weight, hess=curvatures)
            weighted = self.design * np.sqrt(curvatures)[:, None]
            hessian = weighted.T @ weighted
        hessian.flat[:: len(hessian) + 1] += np.tile(self._l2[:, 0], self._n_logits)
        return hessian

    def _compute_multinomial_hessian(self, logits: np.ndarray) -> np.ndarray:
        n_rows, n_columns = self.design.shape
        factors = logits.copy()
        apply_softmax_in_place(get_active_config(), ABSENT, factors, ABSENT)
        if self._rows.weight.size:
            factors *= np.sqrt(self._rows.weight)[:, None]
        weighted = np.einsum("ik,ij->ikj", factors, self.design).reshape(n_rows, -1)
        hessian = np.negative(weighted.T @ weighted)
        blocks = hessian.reshape(self._n_logits, n_columns, self._n_logits, n_columns)
        # The blocks of one class sum to 0, which gives the diagonal blocks with no cancellation.
        diagonal_blocks = np.einsum("kakb->kab", blocks)
        diagonal_blocks[...] = 0
        diagonal_blocks[...] = -blocks.sum(axis=2)
        # A shift of all classes has no curvature and no gradient, so adding some changes no step.
        shift_curvatures = np.einsum("kaa->a", diagonal_blocks) / self._n_logits**2
        np.einsum("kama->kma", blocks)[...] += shift_curvatures
        return hessian


def _solve_if_well_conditioned(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray | None:
    scaled, scale = equilibrate_matrix(hessian)
    rhs = scale * gradient.T.ravel()
    factor, solution, status = lapack.dposv(scaled.T, rhs, lower=True, overwrite_a=True)
    if status or not (scale.all() and factor.diagonal().min() ** 2 > MIN_PIVOT):
        return None
    return (scale * solution).reshape(gradient.shape[::-1]).T


def _backtrack(
    objective: _DenseObjective, current: _Evaluation, step: np.ndarray, derivative: float
) -> _Evaluation | None:
    max_objective = current.objective * (1 + ROUNDING_TOLERANCE)
    step_size = 1.0
    for _ in range(MAX_BACKTRACKS):
        trial = objective.evaluate(current.parameters + step_size * step)
        if trial.objective <= max_objective + SUFFICIENT_DECREASE * step_size * derivative:
            return trial
        step_size /= 2
    return None


def _run_newton(
    objective: _DenseObjective, start: np.ndarray, max_iter: int, callback: Callable[[], object]
) -> Solution | None:
    current = objective.evaluate(start)
    for iteration_count in range(MAX_ITERATIONS):
        if iteration_count == max_iter:
            return Solution(current.parameters, max_iter, StoppingRule.MAX_ITER, False)
        gradient = objective.compute_gradient(current)
        step = _solve_if_well_conditioned(objective.compute_hessian(current.logits), -gradient)
        if step is None:
            return None
        derivative = np.vdot(gradient, step)
        decrement = -derivative / 2 / current.objective
        if decrement <= FULL_PRECISION_DECREMENT:
            # With separation or outliers, the curvature vanishes along the step.
            if not np.abs(objective.design @ step).max() < MAX_LOCAL_CHANGE / 2:
                return None
            callback()
            rule = StoppingRule.NEWTON_DECREMENT
            return Solution(current.parameters + step, iteration_count + 1, rule, False)
        trial = _backtrack(objective, current, step, derivative)
        if trial is None:
            return None
        current = trial
        callback()
    return None


def _is_small_and_smooth(problem: Problem) -> bool:
    size = problem.data_term.size
    parameter_count = (size.n_columns + 1) * size.n_logits
    max_work = MAX_HESSIAN_WORK if size.n_logits > 1 else MAX_BINARY_HESSIAN_WORK
    return (
        not problem.l1
        and problem.bounds is None
        and size.n_rows * size.n_logits <= MAX_LOGIT_COUNT
        and parameter_count**2 * (size.n_rows + parameter_count) <= max_work
    )


def try_minimize(
    problem: Problem, rows: Rows, start: np.ndarray, max_iter: int, callback: Callable[[], object]
) -> Solution | None:
    """The minimum to full precision, or None if the problem needs `exact.minimize`.

    `rows` are those of the problem's data term. `start` must sum to 0 over classes.
    """
    if not _is_small_and_smooth(problem):
        return None
    if isinstance(rows.X, np.ndarray):
        X = np.ascontiguousarray(rows.X, np.float64)
    else:
        X = inputs.as_kernel_csr(rows.X)
        inputs.check_structure(X)
        X = X.astype(np.float64).toarray(order="C")
    if not np.abs(X).max() < MAX_DYNAMIC_RANGE:  # the general solver reports NaN and fill values
        return None
    n_features = X.shape[1]
    parameters = start.reshape(n_features + 1, -1).copy()
    with np.errstate(all="ignore"), blas.limit_to_one_thread():
        objective = _DenseObjective(X, rows, problem)
        fitted = slice(objective.design.shape[1])
        parameters[-1] += objective.centers @ parameters[:-1]
        solution = _run_newton(objective, parameters[fitted], max_iter, callback)
    if solution is None:
        return None
    parameters[fitted] = solution.parameters
    parameters[-1] -= objective.centers @ parameters[:-1]
    return solution._replace(parameters=parameters.ravel())
