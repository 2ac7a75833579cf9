"""The exact solver, on rows that stochastic training holds in memory."""

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows
from fastlogit._objectives.data_term import LocalDataTerm
from fastlogit._sgd import prediction
from fastlogit._sgd.training_state import Coefficients, TrainingState
from fastlogit._solvers import exact, small_newton
from fastlogit._solvers.iterate import Problem

MAX_ITERATIONS = 1000


def compact_rows(rows: Rows) -> tuple[Rows, np.ndarray]:
    """The rows without their unused features, and the features that remain."""
    if isinstance(rows.X, np.ndarray):
        return rows, np.arange(rows.X.shape[1])
    X, features = compact_features(rows.X)
    return rows._replace(X=X), features


class FullBatchSolver:
    """Coefficients have a row for the intercept, then one for each column."""

    def __init__(self, state: TrainingState, rows: Rows) -> None:
        self._options = state.options
        self._rows = rows
        self._data = LocalDataTerm(rows, max(2, state.n_logits))

    def solve(
        self, summed_alpha: float, start: np.ndarray, tol: float
    ) -> tuple[np.ndarray, exact.Solution]:
        l1 = summed_alpha * self._options.l1_ratio
        problem = Problem(self._data, l1, summed_alpha - l1, self._options.fit_intercept)
        parameters = np.roll(start, -1, axis=0).ravel()  # the solver has the intercept last
        exact.center_classes(parameters, problem.create_penalty(), start.shape[1])
        solution = small_newton.try_minimize(
            problem, self._rows, parameters, MAX_ITERATIONS, int
        ) or exact.minimize(problem, parameters, tol, MAX_ITERATIONS, int)
        return np.roll(solution.parameters.reshape(start.shape), 1, axis=0), solution


def refine(state: TrainingState, rows: Rows, tol: float) -> Coefficients | None:
    """The linear coefficients within `tol` of the minimum, or None if that is at infinity."""
    rows, features = compact_rows(rows)
    values = prediction.read_features(state, features)
    if state.model == "fm":
        interactions = values.copy()
        interactions[:, 0] = 0
        offset = prediction.compute_logits("fm", rows.X, interactions, ABSENT)
        rows = rows._replace(offset=offset + rows.offset if rows.offset.size else offset)
    linear = values[:, : state.n_logits]
    summed_alpha = state.get_alpha() * rows.compute_total_weight()
    linear[...], solution = FullBatchSolver(state, rows).solve(summed_alpha, linear, tol)
    return None if solution.is_separable else Coefficients(features.astype(np.int32), values)
