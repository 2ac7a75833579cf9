"""Chooses among L-BFGS, OWL-QN and Newton's method, and runs them until a stopping rule holds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlogit._linalg import blas
from fastlogit._solvers import convergence, separation
from fastlogit._solvers.convergence import ConvergenceMonitor, StoppingRule
from fastlogit._solvers.cost_model import DEFAULT_SIZE_LIMITS, SizeLimits, plan_newton_step
from fastlogit._solvers.iterate import Iterate, Problem
from fastlogit._solvers.lbfgs import LBFGSSolver
from fastlogit._solvers.newton import NewtonSolver
from fastlogit._solvers.owlqn import OWLQNSolver
from fastlogit._solvers.penalty import Penalty

MAX_SMALL_PROBLEM_SIZE = 20_000  # entries plus rows; such a fit reaches full precision
SINGLE_CLASS_MARGIN = 32.0  # between the logits of the only class with weight and of the others
INTERCEPT_GRADIENT_TOLERANCE = 1e-6  # at the start, relative to the loss
INTERCEPT_CURVATURE_CONDITION = 0.05
MIN_SEPARATION_CHECK_ITERATIONS = 8  # from here on, at each power of 2
# Costs of a Newton step, in L-BFGS iterations.
CHEAP_NEWTON_COST = 10
MAX_NEWTON_COST = 1000


class Solution(NamedTuple):
    parameters: np.ndarray
    iteration_count: int
    stopping_rule: StoppingRule
    is_separable: bool


def minimize(
    problem: Problem,
    start: np.ndarray,
    tol: float,
    max_iter: int,
    callback: Callable[[], object] | None = None,
    limits: SizeLimits = DEFAULT_SIZE_LIMITS,
) -> Solution:
    """`start` is overwritten. `tol` is relative to the objective. `callback` follows each step."""
    # Overflow happens only in trial steps, which the line search rejects.
    with np.errstate(all="ignore"), blas.limit_to_one_thread():
        iterate = _create_initial_iterate(problem, start)
        selector = _SolverSelector(iterate, tol, max_iter, callback, limits)
        rule = selector.run_solvers()
    center_classes(iterate.parameters, iterate.penalty, iterate.n_logits)
    return Solution(
        iterate.parameters, selector.iteration_count, rule, selector.monitor.is_separable
    )


def center_classes(parameters: np.ndarray, penalty: Penalty, n_logits: int) -> None:
    """Make the parameters of each feature with no L1 term and no bounds sum to 0 over classes.

    This changes no prediction, and minimizes the L2 term.
    """
    if n_logits == 1:
        return
    by_feature = parameters.reshape(-1, n_logits)
    if penalty.is_smooth:
        by_feature -= by_feature.mean(axis=1, keepdims=True)
    elif not penalty.is_uniform:
        is_smooth = np.broadcast_to(penalty.l1 == 0, parameters.size - n_logits)
        if penalty.bounds:
            is_smooth = is_smooth & np.isinf(penalty.bounds).all(axis=0)
        features = np.flatnonzero(is_smooth.reshape(-1, n_logits).all(axis=1))
        by_feature[features] -= by_feature[features].mean(axis=1, keepdims=True)


def fit_single_class(problem: Problem, class_totals: np.ndarray) -> Solution:
    """For a model with intercepts, where only one of `class_totals` is not 0.

    The loss tends to 0 as that class's intercept grows, so the coefficients minimize the penalty.
    """
    data_term = problem.data_term
    n_logits = data_term.size.n_logits
    penalty = problem.create_penalty()
    start = _create_cold_start(problem, penalty)
    data_term.set_parameters(start)
    data_term.compute_hessian_moments()  # checks the values of X
    signs = np.sign(class_totals)
    direction = np.zeros_like(start)
    direction[-n_logits:] = signs - signs.mean() if n_logits > 1 else signs[1] - signs[0]
    data_term.set_direction(direction)
    margin = SINGLE_CLASS_MARGIN
    while data_term.evaluate_step(margin)[0] > convergence.VANISHED_OBJECTIVE * class_totals.sum():
        margin *= 2  # to outweigh an offset
    return Solution(start + margin * direction, 0, StoppingRule.VANISHED_OBJECTIVE, penalty.is_zero)


def _create_cold_start(problem: Problem, penalty: Penalty) -> np.ndarray:
    """The feasible parameters that are closest to 0."""
    size = problem.data_term.size
    parameters = np.zeros((size.n_columns + 1) * size.n_logits)
    penalty.clip_to_bounds(parameters[: -size.n_logits])
    return parameters


def _create_initial_iterate(problem: Problem, start: np.ndarray) -> Iterate:
    penalty = problem.create_penalty()
    penalty.clip_to_bounds(start[: -problem.data_term.size.n_logits])
    iterate = Iterate(problem, start)
    cold_start = _create_cold_start(problem, penalty)
    cold_coef = iterate.drop_intercepts(cold_start)
    if not np.array_equal(iterate.coef, cold_coef):
        problem.data_term.set_direction(cold_start - start)
        cold_objective = problem.data_term.evaluate_step(1.0)[0] + penalty.compute_value(cold_coef)
        if iterate.objective <= cold_objective:
            return iterate
        iterate = Iterate(problem, cold_start)
    # An offset moves the best intercepts away from the log-odds of the classes.
    gradient_norm = np.abs(iterate.intercept_gradient).max()
    if problem.fit_intercept and gradient_norm > INTERCEPT_GRADIENT_TOLERANCE * iterate.loss:
        step = -iterate.intercept_gradient / gradient_norm
        iterate.search_and_step(np.arange(0), step, INTERCEPT_CURVATURE_CONDITION, np.inf)
    return iterate


class _SolverSelector:
    """The `run` methods return the stopping rule that ended the fit."""

    def __init__(
        self,
        iterate: Iterate,
        tol: float,
        max_iter: int,
        callback: Callable[[], object] | None,
        limits: SizeLimits,
    ) -> None:
        self.monitor = ConvergenceMonitor(iterate, tol)
        self.iteration_count = 0
        self._iterate = iterate
        self._max_iter = max_iter
        self._callback = callback
        self._limits = limits
        self._size = iterate.data_term.size
        is_small = self._size.nnz + self._size.n_rows <= MAX_SMALL_PROBLEM_SIZE
        self._needs_full_precision = iterate.penalty.is_zero or is_small

    def run_solvers(self) -> StoppingRule:
        iterate = self._iterate
        is_smooth = iterate.penalty.is_smooth
        is_cheap = self._estimate_newton_cost(iterate.coef.size) <= CHEAP_NEWTON_COST
        if is_cheap and (self._needs_full_precision or not is_smooth):
            return self._run_newton()
        return self._run_quasi_newton(LBFGSSolver(iterate) if is_smooth else OWLQNSolver(iterate))

    def _estimate_newton_cost(self, coef_count: int) -> float:
        if coef_count > self._limits.hessian:
            return np.inf
        return plan_newton_step(self._size, coef_count, self._needs_full_precision).cost

    def _take_step(self, solver: LBFGSSolver | OWLQNSolver | NewtonSolver) -> None:
        self.monitor.record_step(solver.take_step())
        self.iteration_count += 1
        if self._callback is not None:
            self._callback()

    def _run_quasi_newton(self, solver: LBFGSSolver | OWLQNSolver) -> StoppingRule:
        monitor = self.monitor
        while self.iteration_count < self._max_iter:
            self._take_step(solver)
            count = self.iteration_count
            if rule := monitor.check_gap_bounds(solver):
                return rule
            if count >= MIN_SEPARATION_CHECK_ITERATIONS and count.bit_count() == 1:
                monitor.detect_separating_column()
            cost = self._estimate_newton_cost(solver.count_free_parameters())
            # OWL-QN has no gap bound, so Newton's method confirms its result where that is cheap.
            if (
                isinstance(solver, OWLQNSolver)
                and cost <= count + CHEAP_NEWTON_COST
                and monitor.has_small_decrease()
            ):
                return self._run_newton()
            if rule := monitor.check_decrease(solver):
                return rule
            # Newton's method takes over once it would have been about as cheap, or L-BFGS stalls.
            is_slow = monitor.is_progress_below(convergence.SLOW_PROGRESS_FACTOR)
            if cost <= count - solver.newton_delay or (is_slow and cost <= MAX_NEWTON_COST):
                return self._run_newton()
            if monitor.is_progress_below(convergence.RESTART_FACTOR):
                monitor.detect_separating_column()
                if rule := monitor.check_restart():
                    return rule
                solver.restart()
        return StoppingRule.MAX_ITER

    def _run_newton(self) -> StoppingRule:
        monitor = self.monitor
        solver = NewtonSolver(self._iterate, self._needs_full_precision, self._limits)
        monitor.reset_history()
        rule = None
        while rule is None:
            if self.iteration_count >= self._max_iter:
                return StoppingRule.MAX_ITER
            self._take_step(solver)
            rule = monitor.check_newton(solver)
        if rule is StoppingRule.VANISHED_OBJECTIVE:
            return rule
        may_cancel = solver.is_zigzagging or solver.uses_qr or monitor.is_separable
        if may_cancel and monitor.has_logit_drift():
            rule = StoppingRule.ROUNDING_ERROR
        if monitor.may_diverge and solver.is_converging_linearly and not monitor.is_separable:
            monitor.is_separable = separation.has_separating_subspace(self._iterate)
        return rule
