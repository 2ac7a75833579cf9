"""The fast solver for small problems agrees with the general one, or declines."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support.datasets import make_classification
from support.optimum import make_problem, solve_problem

import fastlogit as fl
from fastlogit._backends.contract import ABSENT
from fastlogit._matrices.dataset import Rows
from fastlogit._solvers import small_newton


def run_small_newton(problem, X, y, weight=ABSENT):
    rows = Rows(X, y.astype(np.float64), weight, ABSENT)
    start = np.zeros((X.shape[1] + 1) * problem.data_term.size.n_logits)
    return small_newton.try_minimize(problem, rows, start, 100, lambda: None)


@pytest.mark.parametrize("l2", [0.0, 2.0])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_solution_matches_the_general_solver(backend, n_classes, fit_intercept, l2):
    X, y = make_classification(200, 4, n_classes=n_classes)
    X = (X + [0, 5, -1, 0]) * [1, 1e3, 1e-2, 1]
    weight = np.arange(200) % 3 * 0.5
    problem = make_problem(X, y, l2=l2, weight=weight)._replace(
        fit_intercept=fit_intercept, penalty_factors=np.array([0, 1, 3, 1.0])
    )
    solution = run_small_newton(problem, X, y, weight)
    assert solution.iteration_count <= 10
    assert_allclose(solution.parameters, solve_problem(problem).parameters, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("column", ["collinear", "empty", "separating", "quasi-separating"])
def test_degenerate_problem_is_declined(column, n_classes):
    X, y = make_classification(200, 3, n_classes=n_classes)
    X[:, 0] = {
        "collinear": X[:, 1] + X[:, 2],
        "empty": 0,
        "separating": y,
        "quasi-separating": (y == 1) & (np.arange(200) < 50),
    }[column]
    assert run_small_newton(make_problem(X, y), X, y) is None


def test_out_of_range_index_is_rejected(backend):
    X, y = make_classification(50, 3)
    X = sparse.csr_array(X)
    X.indices[7] = 3
    with pytest.raises(ValueError, match="indices"):
        fl.LogisticRegression().fit(X, y)
