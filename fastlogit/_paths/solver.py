"""Chooses the method for a path, and keeps the layouts of X that folds and penalties share."""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._linalg import blas
from fastlogit._matrices import inputs
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows, compute_class_totals
from fastlogit._objectives import fill_values
from fastlogit._objectives.data_term import LocalDataTerm, ProblemSize
from fastlogit._paths import fold_newton
from fastlogit._paths.columns import ColumnStore, compute_dense_gradient
from fastlogit._paths.fold_products import MAX_FOLDS
from fastlogit._paths.gram_newton import GramNewtonSolver
from fastlogit._paths.problem import FeaturePenalty, RowLoss, Solution, SolverOptions, Strength
from fastlogit._paths.screening import ScreenedPath
from fastlogit._paths.working_set import WorkingSetSolver
from fastlogit._solvers import cost_model, exact
from fastlogit._solvers.iterate import Problem
from fastlogit._solvers.penalty import Bounds

MAX_GRAM_COST = 20  # of a Newton step, in L-BFGS iterations
MAX_GRAM_SIZE = 1024  # coefficients
MAX_L1_GRAM_SIZE = 256  # beyond this, most are usually 0, and working sets are cheaper
NULL_MODEL_TOL = 1e-14  # the largest useful penalty is first-order in this model's error
MIN_CLASS_FRACTION = 1e-30  # gives a class with no weight a finite intercept
THRESHOLD_ROUNDING = 1e-12  # relative error of the largest useful penalty


class Method(enum.Enum):
    GRAM_NEWTON = enum.auto()
    WORKING_SET = enum.auto()
    LBFGS = enum.auto()


class PathResult(NamedTuple):
    """The first axis of each array follows the values of C."""

    parameters: np.ndarray  # (n_Cs, n_features + 1, n_logits), with the intercepts last
    n_iter: np.ndarray
    is_converged: np.ndarray

    def store(self, index: int, solution: Solution) -> None:
        parameters = self.parameters[index]
        parameters[solution.features] = solution.parameters[:-1]
        intercepts = solution.parameters[-1]
        parameters[-1] = intercepts - intercepts.mean() if intercepts.size > 1 else intercepts
        self.n_iter[index] = solution.n_iter
        self.is_converged[index] = solution.is_converged


class _NullGradient(NamedTuple):
    gradient: np.ndarray  # of the loss at the null model, (n_features, n_logits)
    max_l1: float  # the null model is optimal from this L1 penalty on


class PathSolver:
    """A `weight` argument replaces the weights of `rows`, and is ABSENT for ones."""

    def __init__(self, rows: Rows, penalty: FeaturePenalty, options: SolverOptions) -> None:
        X = rows.X
        if isinstance(X, np.ndarray):
            X = inputs.as_kernel_array(X)
        else:
            inputs.check_structure(X)
        self._rows = rows._replace(X=X)
        self._penalty = penalty
        self._options = options
        self._n_logits = penalty.factors.shape[1]
        self._n_classes = max(2, self._n_logits)
        self._required_features = penalty.find_required_features()
        self._store: ColumnStore | None = None
        self._null_weight: np.ndarray | None = None  # of the cached results below
        self._null_parameters = ABSENT
        self._null_gradient: _NullGradient | None = None

    def choose_method(self, l1_ratio: float) -> Method:
        X = self._rows.X
        count = X.shape[1] * self._n_logits
        size = ProblemSize(
            X.shape[0], X.shape[1], self._n_logits, X.size, isinstance(X, np.ndarray)
        )
        max_count = MAX_L1_GRAM_SIZE if l1_ratio else MAX_GRAM_SIZE
        if (
            count <= max_count
            and cost_model.plan_newton_step(size, count, False).cost <= MAX_GRAM_COST
        ):
            return Method.GRAM_NEWTON
        return Method.WORKING_SET if l1_ratio else Method.LBFGS

    @functools.cached_property
    def _data_term(self) -> LocalDataTerm:
        return LocalDataTerm(self._rows, self._n_classes)

    def _get_store(self) -> ColumnStore:
        # Another path's choice of dense columns would only slow this one.
        if self._store is None or (self._store.features.size and not self._store.is_complete):
            self._store = ColumnStore(self._rows.X, self._required_features)
        return self._store

    def _fit_null_model(self, weight: np.ndarray) -> np.ndarray:
        """The solution for an infinite penalty."""
        if weight is self._null_weight:
            return self._null_parameters
        rows = self._rows._replace(weight=weight)
        parameters = np.zeros((rows.X.shape[1] + 1, self._n_logits))
        if self._options.fit_intercept:
            totals = compute_class_totals(rows.y, weight, self._n_classes)
            logits = np.log(np.maximum(totals / totals.sum(), MIN_CLASS_FRACTION))
            parameters[-1] = logits if self._n_logits > 1 else logits[1] - logits[0]
        features = self._required_features
        if features.size or (rows.offset.size and self._options.fit_intercept):
            features = features if features.size else np.arange(1)  # X must have a column
            factors, lower, upper, _ = penalty = self._penalty.select(features)
            nearest = penalty.clip(np.zeros(factors.shape))
            lower = np.where(factors > 0, nearest, lower)
            upper = np.where(factors > 0, nearest, upper)
            solver = PathSolver(
                rows._replace(X=rows.X[:, features]),
                FeaturePenalty(factors, lower, upper, False),
                self._options._replace(tol=NULL_MODEL_TOL),
            )
            initial = np.vstack((nearest, parameters[-1]))
            try:
                result = solver.solve(weight, np.array([np.inf]), 0.0, initial=initial)
            except ValueError:
                self._compute_moments(weight)  # names the column of X, not that of the selection
                raise
            parameters[np.append(features, -1)] = result.parameters[0]
        self._null_weight = weight
        self._null_parameters = parameters
        self._null_gradient = None
        return parameters

    def _compute_moments(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's column sums and squares at 0. Raises for invalid values of X."""
        data_term = self._data_term.with_weights(weight)
        data_term.set_parameters(np.zeros((self._rows.X.shape[1] + 1) * self._n_logits))
        return data_term.compute_hessian_moments()

    def _compute_gradient(
        self, weight: np.ndarray, parameters: np.ndarray, method: Method
    ) -> np.ndarray:
        """Of the loss with respect to the coefficients, from the layout that `method` uses."""
        X, y, _, offset = self._rows
        if method is Method.WORKING_SET:
            features = np.flatnonzero(parameters[:-1].any(axis=1))
            logits = np.repeat(parameters[-1:].T, y.size, axis=1)
            if features.size:
                logits += (X[:, features] @ parameters[features]).T
            if offset.size:
                logits += offset
            residuals = RowLoss(y, weight, self._n_logits).evaluate(logits).residuals
            if isinstance(X, np.ndarray):
                gradient = compute_dense_gradient(X, residuals)
            else:
                gradient = self._get_store().compute_gradient(residuals)
        else:
            data_term = self._data_term.with_weights(weight)
            data_term.set_parameters(parameters.ravel())
            gradient = data_term.compute_loss_and_gradient()[1].reshape(parameters.shape)[:-1]
        # A column with an extreme value has a gradient of at least 1e-3 times it, as a rule.
        mean_weight = weight.mean() if weight.size else 1.0
        squares = (1e3 / mean_weight * gradient[:, 0]) ** 2
        if not math.isfinite(squares.sum()):
            inputs.raise_non_finite_error(X)
        fill_values.check_fill_values(X, weight, squares)
        return gradient

    def _compute_null_gradient(self, weight: np.ndarray, method: Method) -> _NullGradient:
        parameters = self._fit_null_model(weight)
        if self._null_gradient is None:
            gradient = self._compute_gradient(weight, parameters, method)
            max_l1 = float(self._penalty.compute_entry_thresholds(gradient).max())
            self._null_gradient = _NullGradient(gradient, max_l1)
        return self._null_gradient

    def compute_max_l1(self, weight: np.ndarray, l1_ratio: float) -> float:
        """The smallest L1 penalty at which no penalized coefficient leaves the value nearest 0."""
        with np.errstate(all="ignore"), blas.limit_to_one_thread():
            return self._compute_null_gradient(weight, self.choose_method(l1_ratio)).max_l1

    def _run_general_solver(
        self, weight: np.ndarray, strength: Strength, initial: np.ndarray, n_iter: int = 0
    ) -> Solution:
        """LogisticRegression's own solver, which also copes with nearly collinear columns."""
        fit_intercept, tol, max_iter = self._options
        problem = Problem(self._data_term.with_weights(weight), *strength, fit_intercept)
        factors, lower, upper, is_uniform = self._penalty
        if not is_uniform:
            if (factors != 1).any():
                problem = problem._replace(penalty_factors=factors[:, 0].copy())
            if np.isfinite(lower).any() or np.isfinite(upper).any():
                problem = problem._replace(bounds=Bounds(lower.ravel(), upper.ravel()))
        start = initial.flatten()
        exact.center_classes(start, problem.create_penalty(), self._n_logits)
        result = exact.minimize(problem, start, tol, max_iter - n_iter)
        return Solution(
            result.parameters.reshape(initial.shape),
            n_iter + result.iteration_count,
            result.stopping_rule.is_converged,
        )

    def _confirm(self, weight: np.ndarray, strength: Strength, solution: Solution) -> Solution:
        """Continue with the general solver if a specialized one has not converged."""
        if solution.is_converged:
            return solution
        initial = np.zeros((self._rows.X.shape[1] + 1, self._n_logits))
        initial[solution.features] = solution.parameters[:-1]
        initial[-1] = solution.parameters[-1]
        return self._run_general_solver(weight, strength, initial, solution.n_iter)

    def _extrapolate(
        self, weight: np.ndarray, previous: np.ndarray, last: np.ndarray, strength: Strength
    ) -> np.ndarray:
        """The best of a few points on the line through two solutions, for an L2 penalty."""
        step = last - previous
        step[:-1] = self._penalty.clip(last[:-1] + step[:-1]) - last[:-1]
        data_term = self._data_term.with_weights(weight)
        data_term.set_parameters(last.ravel())
        data_term.set_direction(step.ravel())
        weighted_step = strength.l2 * self._penalty.factors * step[:-1]
        penalty_slope = np.vdot(weighted_step, last[:-1])
        penalty_curvature = np.vdot(weighted_step, step[:-1])

        def compute_objective(size: float) -> float:
            penalty_change = size * (penalty_slope + size * penalty_curvature / 2)
            return data_term.evaluate_step(size)[0] + penalty_change

        return last + min((0.0, 0.5, 1.0), key=compute_objective) * step

    def _follow_screened_path(
        self, weight: np.ndarray, strengths: list[Strength], initial: np.ndarray | None
    ) -> Iterator[Solution]:
        initial_strength = strengths[0]
        if initial is None:
            initial = self._fit_null_model(weight)
            gradient, max_l1 = self._compute_null_gradient(weight, Method.WORKING_SET)
            initial_strength = Strength(max_l1, max_l1 / strengths[0].l1 * strengths[0].l2)
        else:
            gradient = self._compute_gradient(weight, initial, Method.WORKING_SET)
        store = self._get_store()
        if not isinstance(self._rows.X, np.ndarray):
            # No residual exceeds its row's weight, which bounds the gradient of a column.
            scales = (weight.max() if weight.size else 1.0) / self._penalty.factors[:, 0]
            scales[initial[:-1].any(axis=1)] = np.inf
            store = store.drop_small_columns(scales, strengths[-1].l1)
        solver = WorkingSetSolver(self._rows._replace(weight=weight), store, self._penalty)
        path = ScreenedPath(solver, self._penalty, self._options)
        return path.solve(strengths, initial, gradient, initial_strength)

    def _generate_solutions(
        self,
        weight: np.ndarray,
        strengths: list[Strength],
        method: Method,
        initial: np.ndarray | None,
    ) -> Iterator[Solution]:
        options = self._options
        start = self._fit_null_model(weight) if initial is None else initial
        if method is Method.LBFGS:
            previous = start
            for index, strength in enumerate(strengths):
                guess = self._extrapolate(weight, previous, start, strength) if index > 1 else start
                solution = self._run_general_solver(weight, strength, guess)
                previous = start
                start = solution.parameters
                yield solution
        elif method is Method.GRAM_NEWTON:
            data_term = self._data_term.with_weights(weight)
            solver = GramNewtonSolver(data_term, self._penalty, options.fit_intercept, start)
            for strength in strengths:
                yield self._confirm(weight, strength, solver.solve(strength, options))
        else:
            penalized = [strength for strength in strengths if strength.l1]
            solutions = self._follow_screened_path(weight, penalized, initial) if penalized else ()
            for strength, solution in zip(penalized, solutions, strict=True):
                yield self._confirm(weight, strength, solution)
            for strength in strengths[len(penalized) :]:  # C is infinite
                yield self._run_general_solver(weight, strength, start)

    def _allocate_result(self, count: int) -> PathResult:
        parameters = np.zeros((count, self._rows.X.shape[1] + 1, self._n_logits))
        return PathResult(parameters, np.zeros(count, np.int32), np.zeros(count, bool))

    def solve(
        self,
        weight: np.ndarray,
        Cs: np.ndarray,
        l1_ratio: float,
        callback: Callable[[], object] = lambda: None,
        initial: np.ndarray | None = None,
    ) -> PathResult:
        """`Cs` may have any order. `callback` is called after each solution.

        `initial` holds parameters within the bounds, near the solution for the smallest C.
        """
        result = self._allocate_result(Cs.size)
        method = self.choose_method(l1_ratio)
        strengths = [Strength.from_inverse(C, l1_ratio) for C in Cs]
        order = list(np.argsort(Cs, kind="stable"))
        if not self._options.max_iter:
            method = Method.LBFGS  # the others take at least one step
        # What overflows is a step that the line search rejects.
        with np.errstate(all="ignore"), blas.limit_to_one_thread():
            if l1_ratio and initial is None:
                max_l1 = self._compute_null_gradient(weight, method).max_l1
                while order and strengths[order[0]].l1 >= max_l1 * (1 - THRESHOLD_ROUNDING):
                    result.store(order.pop(0), Solution(self._null_parameters, 0, True))
                    callback()
            if order:
                ordered = [strengths[index] for index in order]
                solutions = self._generate_solutions(weight, ordered, method, initial)
                for index, solution in zip(order, solutions, strict=True):
                    result.store(index, solution)
                    callback()
        return result

    def refit(self, C: float, l1_ratio: float, initial: np.ndarray) -> PathResult:
        """Fit all rows from a nearby point. A small problem is solved to rounding level."""
        X, y, weight, _ = self._rows
        if X.size + y.size > exact.MAX_SMALL_PROBLEM_SIZE:
            return self.solve(weight, np.array([C]), l1_ratio, initial=initial)
        result = self._allocate_result(1)
        result.store(
            0, self._run_general_solver(weight, Strength.from_inverse(C, l1_ratio), initial)
        )
        return result

    def _can_share_passes(self, Cs: np.ndarray, l1_ratio: float) -> bool:
        """Whether `FoldNewtonSolver` applies, and float32 resolves each column's variation."""
        if (
            self.choose_method(l1_ratio) is not Method.LBFGS
            or isinstance(self._rows.X, np.ndarray)
            or self._n_logits > 1
            or not self._penalty.is_uniform
            or self._options.tol < fold_newton.MIN_TOL
            or not np.isfinite(Cs).all()
        ):
            return False
        sums, squares = self._compute_moments(self._rows.weight)
        variances = squares - sums * (sums / sums[-1])
        # A constant column of ones is exact in float32.
        is_resolved = (variances >= fold_newton.MIN_RELATIVE_VARIANCE * squares) | (sums == squares)
        return bool(is_resolved.all())

    def _solve_in_lockstep(
        self, weights: list[np.ndarray], Cs: np.ndarray, callback: Callable[[], object]
    ) -> list[PathResult]:
        X, features = compact_features(inputs.as_canonical_csr(self._rows.X))
        starts = [self._fit_null_model(weight) for weight in weights]
        intercepts = np.array([start[-1, 0] for start in starts])
        rows = self._rows._replace(X=X)
        solver = fold_newton.FoldNewtonSolver(rows, weights, intercepts, self._options)
        results = [self._allocate_result(Cs.size) for _ in weights]
        has_failed = False  # if so, it would also fail at every larger C
        for index in np.argsort(Cs, kind="stable"):
            strength = Strength.from_inverse(Cs[index], 0.0)
            solutions = [] if has_failed else solver.solve(strength.l2)
            has_failed = not (solutions and all(solution.is_converged for solution in solutions))
            for fold, result in enumerate(results):
                if has_failed:
                    solution = self._run_general_solver(weights[fold], strength, starts[fold])
                else:
                    solution = solutions[fold]._replace(features=features)
                result.store(index, solution)
                starts[fold] = result.parameters[index]
                callback()
        return results

    def solve_folds(
        self,
        weights: Iterator[np.ndarray],
        Cs: np.ndarray,
        l1_ratio: float,
        callback: Callable[[], object],
    ) -> Iterator[PathResult]:
        """One path for each of `weights`, in which a held-out row has weight 0."""
        with np.errstate(all="ignore"):
            batch_size = MAX_FOLDS if self._can_share_passes(Cs, l1_ratio) else 1
        while batch := list(itertools.islice(weights, batch_size)):
            if len(batch) == 1:
                yield self.solve(batch[0], Cs, l1_ratio, callback)
            else:
                with np.errstate(all="ignore"), blas.limit_to_one_thread():
                    results = self._solve_in_lockstep(batch, Cs, callback)
                yield from results
