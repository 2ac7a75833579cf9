"""Proximal Newton iterations on a working set of the stored columns, for one penalty at a time.

See Yuan, Ho and Lin (2012), "An improved GLMNET for L1-regularized logistic regression".
"""

import math
from typing import NamedTuple

import numpy as np

from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows
from fastlogit._objectives.data_term import LocalDataTerm
from fastlogit._paths import problem
from fastlogit._paths.columns import ColumnStore
from fastlogit._paths.coordinate_descent import ModelSolution, QuadraticModel, minimize_model
from fastlogit._paths.gram_newton import GramNewtonSolver
from fastlogit._paths.problem import FeaturePenalty, LossState, RowLoss, SolverOptions, Strength

GRADIENT_MARGIN = 0.7  # of the L1 penalty; the next penalty's prediction needs these gradients too
ENTRY_MARGIN = 0.95  # a coordinate joins the working set at this fraction of its L1 penalty
GAP_FACTOR = 0.03  # of `tol`, for the estimated gap of the model
MODEL_ERROR_FACTOR = 8  # of that gap, for the bound on the model's error
FLAT_GAP_FACTOR = 30  # of that gap, for what one coefficient can gain along a flat direction
VIOLATION_FACTOR = 5  # of sqrt(tol), for a gradient's error relative to the L1 penalty
MIN_RESOLVED_CURVATURE = 1e-12  # along any direction, relative to the columns' own
MAX_SWEEPS = 200  # in one Newton iteration
MAX_ENTRIES_PER_CALL = 1 << 30  # Python handles Ctrl-C between calls
MAX_GRAM_SIZE = 2048  # coefficients
MAX_STALLED_STEPS = 8
# Decreases in one Newton step, relative to the objective.
MIN_PROGRESS = 1e-14
LARGE_DECREASE = 1e-2  # the working set is then likely to be out of date


class Point(NamedTuple):
    """`coef` and `gradient` have shape (stored columns, n_logits)."""

    coef: np.ndarray
    intercepts: np.ndarray
    state: LossState
    gradient: np.ndarray  # of the loss; in a starting point, a prediction of the solution's


class PointSolution(NamedTuple):
    point: Point
    residuals: np.ndarray
    n_iter: int
    is_converged: bool


class _WorkingSet(NamedTuple):
    """The coordinates are sorted by logit. The last four vectors end in the intercepts."""

    coordinates: np.ndarray
    columns: np.ndarray
    logit_starts: np.ndarray
    nnz: int
    l1: np.ndarray
    l2: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class _Iterate(NamedTuple):
    coef: np.ndarray  # updated in place
    intercepts: np.ndarray
    state: LossState


class _Step(NamedTuple):
    iterate: _Iterate
    model: QuadraticModel | None  # None after a solution with a dense Hessian
    n_iter: int
    sweep_count: int
    relative_decrease: float
    is_solved: bool  # on the working set


def find_nonzero_columns(coef: np.ndarray) -> np.ndarray:
    is_nonzero = coef != 0
    return (is_nonzero[:, 0] if coef.shape[1] == 1 else is_nonzero.any(axis=1)).nonzero()[0]


def _compute_max_gap(objective: float, options: SolverOptions) -> float:
    return max(GAP_FACTOR * options.tol, problem.MIN_DECREASE) * objective


def _center_residuals(state: LossState, fit_intercept: bool) -> np.ndarray:
    """As after a Newton step in the intercepts, whose error a column's mean would amplify."""
    if not fit_intercept:
        return state.residuals
    steps = state.residual_sums / state.curvature_sums
    return state.residuals - steps[:, None] * state.curvature


class WorkingSetSolver:
    def __init__(self, rows: Rows, store: ColumnStore, penalty: FeaturePenalty) -> None:
        self.store = store
        self._rows = rows
        self._n_logits = penalty.factors.shape[1]
        self._row_loss = RowLoss(rows.y, rows.weight, self._n_logits)
        # Only the multinomial model reads it, but one type means one compilation.
        self._class_row_weight = self._row_loss.weight[: 0 if self._n_logits == 1 else None].copy()
        self._full_penalty = penalty
        self.penalty = penalty.select(store.features)  # of the stored columns

    def add_features(self, features: np.ndarray) -> None:
        self.store.add_features(features)
        self.penalty = self._full_penalty.select(self.store.features)

    def _compute_logits(self, coef: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        logits = np.empty((self._n_logits, self._rows.y.size))
        logits[:] = intercepts[:, None]
        if self._rows.offset.size:
            logits += self._rows.offset
        coordinates = (coef != 0).ravel().nonzero()[0]
        self.store.add_product(coordinates, coef.take(coordinates), logits)
        return logits

    def create_point(self, coef: np.ndarray, intercepts: np.ndarray, gradient: np.ndarray) -> Point:
        state = self._row_loss.evaluate(self._compute_logits(coef, intercepts))
        return Point(coef, intercepts, state, gradient)

    def extrapolate(
        self, previous: Point, last: Point, ratio: float, strength: Strength, fit_intercept: bool
    ) -> Point:
        """Continue the line through two solutions, unless `last` is better for `strength`."""
        columns = find_nonzero_columns(last.coef)
        penalty = self.penalty.select(columns)
        before = last.coef[columns]
        after = before + ratio * (before - previous.coef[columns])
        after = penalty.clip(after * (after * before > 0))  # no coefficient changes its sign
        coef = np.zeros(last.coef.shape)
        coef[columns] = after
        intercepts = np.zeros(self._n_logits)
        logits = self._compute_logits(coef, intercepts)
        if fit_intercept:
            # The mean logits are extrapolated, which a clipped column's mean would otherwise shift.
            curvature = last.state.curvature
            sums = (1 + ratio) * np.vecdot(curvature, last.state.logits)
            sums -= ratio * np.vecdot(curvature, previous.state.logits)
            intercepts = (sums - np.vecdot(curvature, logits)) / last.state.curvature_sums
            logits += intercepts[:, None]
        state = self._row_loss.evaluate(logits)
        changes = strength.l1 * (abs(after) - abs(before)) + strength.l2 / 2 * (
            after**2 - before**2
        )
        if not state.loss + (penalty.factors * changes).sum() <= last.state.loss:
            return last
        gradient = last.gradient + ratio * (last.gradient - previous.gradient)
        return Point(coef, intercepts, state, gradient)

    def _create_working_set(self, is_selected: np.ndarray, strength: Strength) -> _WorkingSet:
        n_logits = self._n_logits
        logits, columns = np.divmod(np.flatnonzero(is_selected.T), max(1, len(is_selected)))
        factors = np.zeros(columns.size + n_logits)
        lower = np.full(factors.size, -np.inf)
        upper = np.full(factors.size, np.inf)
        if self.penalty.is_uniform:
            factors[:-n_logits] = 1
        else:
            factors[:-n_logits] = self.penalty.factors[columns, logits]
            lower[:-n_logits] = self.penalty.lower[columns, logits]
            upper[:-n_logits] = self.penalty.upper[columns, logits]
        return _WorkingSet(
            columns * n_logits + logits,
            columns,
            logits.searchsorted(np.arange(n_logits + 1)),
            self.store.count_entries(columns),
            strength.l1 * factors,
            strength.l2 * factors,
            lower,
            upper,
        )

    def _create_model(
        self, working_set: _WorkingSet, state: LossState, objective: float, options: SolverOptions
    ) -> QuadraticModel:
        sums = state.curvature_sums
        moments = self.store.compute_moments(
            working_set.coordinates,
            working_set.nnz,
            state.residuals,
            state.curvature,
            sums,
            options.fit_intercept,
        )
        if not math.isfinite(moments.variances.sum()):
            inputs.raise_non_finite_error(self._rows.X)
        # The gradient of a constant column is rounding error, which must not cause a large step.
        variances = moments.variances
        if not variances.all():
            variances = np.where(variances > 0, variances, moments.means**2 * sums.max() + 1e-300)
        # A violation below these bounds cannot hide a large gap, however collinear the columns are.
        size = variances.size
        max_gap = _compute_max_gap(objective, options)
        min_curvature = working_set.l2[:size] + MIN_RESOLVED_CURVATURE * variances
        max_violations = np.sqrt(2 * max_gap * min_curvature)
        max_violations += problem.ROUNDING_TOLERANCE * objective * np.abs(moments.means)
        return QuadraticModel(
            size,
            working_set.nnz,
            self._n_logits,
            options.fit_intercept,
            working_set.logit_starts,
            working_set.columns,
            np.concatenate((moments.gradient, state.residual_sums)),
            moments.means,
            np.concatenate((variances, sums)),
            working_set.l1,
            working_set.l2,
            working_set.lower,
            working_set.upper,
            max_violations,
            VIOLATION_FACTOR * math.sqrt(options.tol),
            FLAT_GAP_FACTOR * max_gap,
            state.curvature,
            state.probabilities,
            self._class_row_weight,
        )

    def _search_line(
        self,
        model: QuadraticModel,
        parameters: np.ndarray,
        state: LossState,
        objective: float,
        solution: ModelSolution,
    ) -> tuple[float, np.ndarray, LossState]:
        """The step size that the line search chose, and the parameters and loss there."""
        trials: list[tuple[np.ndarray, LossState]] = []

        def compute_objective(step_size: float) -> float:
            trial = solution.parameters
            change = solution.logit_change
            if step_size != 1:
                trial = parameters + step_size * (trial - parameters)
                change = step_size * change
            trial_state = self._row_loss.evaluate(state.logits + change)
            trials[:] = [(trial, trial_state)]
            return trial_state.loss + problem.compute_penalty(trial, model.l1, model.l2)

        step_size = problem.search_step_size(compute_objective, objective, solution.decrease)
        return (step_size, *trials[0]) if step_size else (0.0, parameters, state)

    def _bound_model_error(self, before: LossState, after: LossState, change: np.ndarray) -> float:
        """The most that a Newton step could gain from the residuals' deviation from the model."""
        if self._n_logits == 1:
            predicted = before.curvature * change
        else:
            means = (before.probabilities * change).sum(axis=0)
            predicted = self._row_loss.weight * before.probabilities * (change - means)
        errors = after.residuals - before.residuals
        errors -= predicted
        return 0.5 * float(np.vdot(errors, errors / (after.curvature + 1e-300)))

    def _has_violations(self, step: _Step, working_set: _WorkingSet, gradient: np.ndarray) -> bool:
        """Check the working set's optimality conditions with the loss's exact `gradient`."""
        model = step.model
        if model is None:
            return False
        size = model.size
        coef = step.iterate.coef.take(working_set.coordinates)
        gradient = gradient.take(working_set.coordinates) + model.l2[:size] * coef
        l1 = model.l1[:size]
        increase_gains = np.where(coef < 0, l1, -l1) - gradient
        decrease_gains = np.where(coef > 0, l1, -l1) + gradient
        limits = 2 * (model.max_violations + model.max_l1_error * l1)
        can_increase = (increase_gains > limits) & (coef < model.upper[:size])
        can_decrease = (decrease_gains > limits) & (coef > model.lower[:size])
        return bool((can_increase | can_decrease).any())

    def _estimate_gram_cost(self, working_set: _WorkingSet) -> float:
        """Of a solution with a dense Hessian, in sweeps."""
        size = np.unique(working_set.columns).size * self._n_logits
        if size > MAX_GRAM_SIZE:
            return math.inf
        sweep_work = working_set.nnz + 4 * self._rows.y.size * self._n_logits
        return MAX_SWEEPS + size / 4 + size**3 / sweep_work

    def _solve_with_gram(
        self,
        iterate: _Iterate,
        working_set: _WorkingSet,
        strength: Strength,
        options: SolverOptions,
    ) -> _Step:
        """For columns so ill-conditioned that coordinate descent is slow."""
        coef = iterate.coef
        columns = np.unique(working_set.columns)
        rows = self._rows._replace(X=self._rows.X[:, self.store.features[columns]])
        solver = GramNewtonSolver(
            LocalDataTerm(rows, max(2, self._n_logits)),
            self.penalty.select(columns),
            options.fit_intercept,
            np.vstack((coef[columns], iterate.intercepts)),
        )
        solution = solver.solve(strength, options)
        coef[columns] = solution.parameters[:-1]
        intercepts = solution.parameters[-1]
        state = self._row_loss.evaluate(self._compute_logits(coef, intercepts))
        iterate = _Iterate(coef, intercepts, state)
        return _Step(iterate, None, solution.n_iter, 0, math.inf, solution.is_converged)

    def _take_newton_step(
        self, iterate: _Iterate, working_set: _WorkingSet, options: SolverOptions
    ) -> _Step:
        coef, intercepts, before = iterate
        parameters = np.concatenate((coef.take(working_set.coordinates), intercepts))
        objective = before.loss + problem.compute_penalty(
            parameters, working_set.l1, working_set.l2
        )
        max_gap = _compute_max_gap(objective, options)
        model = self._create_model(working_set, before, objective, options)
        max_sweeps = min(MAX_SWEEPS, 4 + MAX_ENTRIES_PER_CALL // (working_set.nnz + 1))
        solution = minimize_model(
            self.store.arrays, model, parameters, objective, max_gap, max_sweeps
        )
        step_size, parameters, state = self._search_line(
            model, parameters, before, objective, solution
        )
        coef.put(working_set.coordinates, parameters[: model.size])
        is_solved = (
            solution.is_converged
            and step_size == 1
            and self._bound_model_error(before, state, solution.logit_change)
            <= MODEL_ERROR_FACTOR * max_gap
        )
        iterate = _Iterate(coef, parameters[model.size :], state)
        relative_decrease = step_size * solution.decrease / objective
        return _Step(iterate, model, 1, solution.sweep_count, relative_decrease, is_solved)

    def solve(self, start: Point, strength: Strength, options: SolverOptions) -> PointSolution:
        """Minimize over all stored columns."""
        penalty = self.penalty
        iterate = _Iterate(start.coef.copy(), start.intercepts, start.state)
        thresholds = penalty.compute_entry_thresholds(start.gradient)
        is_selected = (start.coef != 0) | (thresholds > ENTRY_MARGIN * strength.l1)
        if not penalty.is_uniform:
            is_selected |= penalty.factors == 0
        working_set = self._create_working_set(is_selected, strength)
        sweep_count = 0
        stalled_count = 0
        n_iter = 0
        while True:
            is_slow = sweep_count > MAX_SWEEPS and sweep_count > self._estimate_gram_cost(
                working_set
            )
            if is_slow:
                remaining = options._replace(max_iter=options.max_iter - n_iter)
                step = self._solve_with_gram(iterate, working_set, strength, remaining)
                is_selected[working_set.columns] = True
            else:
                step = self._take_newton_step(iterate, working_set, options)
            iterate = step.iterate
            n_iter += step.n_iter
            sweep_count += step.sweep_count
            if not step.relative_decrease >= MIN_PROGRESS:
                stalled_count += 1
            must_stop = (
                n_iter >= options.max_iter
                or stalled_count >= MAX_STALLED_STEPS
                or (is_slow and not step.is_solved)
            )
            if not (step.is_solved or must_stop or step.relative_decrease > LARGE_DECREASE):
                continue
            residuals = _center_residuals(iterate.state, options.fit_intercept)
            gradient = self.store.compute_gradient(residuals, GRADIENT_MARGIN * strength.l1)
            thresholds = penalty.compute_entry_thresholds(gradient)
            is_incomplete = ((thresholds > strength.l1) & ~is_selected).any()
            is_converged = (
                step.is_solved
                and not is_incomplete
                and not self._has_violations(step, working_set, gradient)
            )
            if is_converged or must_stop:
                point = Point(iterate.coef, iterate.intercepts, iterate.state, gradient)
                return PointSolution(point, residuals, n_iter, is_converged)
            if is_incomplete:
                is_selected |= thresholds > ENTRY_MARGIN * strength.l1
                working_set = self._create_working_set(is_selected, strength)
