"""Solves one of LogisticRegression's problems as the end of a short path."""

import numpy as np

from fastlogit._matrices.dataset import Rows
from fastlogit._paths.problem import FeaturePenalty, SolverOptions
from fastlogit._paths.solver import MAX_L1_GRAM_SIZE, PathSolver
from fastlogit._solvers import exact
from fastlogit._solvers.convergence import StoppingRule
from fastlogit._solvers.iterate import Problem

# With more, OWL-QN's passes, which are parallel, outweigh its vector operations.
MAX_ENTRIES_PER_SPARSE_COLUMN = 16


def is_wide_l1_problem(problem: Problem) -> bool:
    """Whether working sets pay. An unpenalized feature needs `exact`'s test for separation."""
    size = problem.data_term.size
    if not problem.l1 or size.n_columns <= max(size.n_rows, MAX_L1_GRAM_SIZE):
        return False
    if problem.penalty_factors is not None and not problem.penalty_factors.all():
        return False
    if size.nnz + size.n_rows <= exact.MAX_SMALL_PROBLEM_SIZE:  # `exact` reaches full precision
        return False
    return size.is_dense or (
        problem.l1 >= problem.l2 and size.nnz <= MAX_ENTRIES_PER_SPARSE_COLUMN * size.n_columns
    )


def minimize_with_working_sets(
    rows: Rows, problem: Problem, start: np.ndarray, tol: float, max_iter: int
) -> exact.Solution:
    """As `exact.minimize`, for a problem whose data term holds `rows`."""
    size = problem.data_term.size
    shape = (size.n_columns, size.n_logits)
    bounds = problem.bounds and [bound.reshape(shape) for bound in problem.bounds]
    penalty = FeaturePenalty.create(shape, problem.penalty_factors, bounds)
    solver = PathSolver(rows, penalty, SolverOptions(problem.fit_intercept, tol, max_iter))
    strength = problem.l1 + problem.l2
    table = start.reshape(-1, size.n_logits)
    initial = np.vstack((penalty.clip(table[:-1]), table[-1])) if table[:-1].any() else None
    Cs = np.array([1 / strength])
    result = solver.solve(rows.weight, Cs, problem.l1 / strength, initial=initial)
    n_iter = min(int(result.n_iter[0]), max_iter)
    rule = StoppingRule.NEWTON_DECREMENT
    if not result.is_converged[0]:
        rule = StoppingRule.MAX_ITER if n_iter == max_iter else StoppingRule.ROUNDING_ERROR
    return exact.Solution(result.parameters.ravel(), n_iter, rule, False)
