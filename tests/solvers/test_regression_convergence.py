"""The exact solver's stopping rules, on quasi-separated and nearly singular problems."""

import warnings
from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from support.datasets import make_labels
from support.optimum import ReferenceProblem, make_one_hot, make_problem, solve_problem

import fastlogit as fl
from fastlogit._objectives.data_term import LocalDataTerm
from fastlogit._solvers.convergence import StoppingRule
from fastlogit._solvers.cost_model import SizeLimits
from fastlogit._solvers.iterate import Iterate

pytestmark = pytest.mark.filterwarnings("error", "ignore::fastlogit.SeparationWarning")
WEAK_PENALTIES = [(1e8, 0.0), (1e12, 0.0), (np.inf, 0.0), (1e8, 1.0), (1e12, 0.5)]


def make_rounded_combinations(seed, row_count=600):
    """One class is far from the others, and three columns combine others up to float32 rounding."""
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=row_count)
    centers = rng.normal(size=(4, 6)) * [[6], [1], [1], [1]]
    X = 10 * np.exp((centers[y] + rng.normal(size=(row_count, 6))) / 2)
    X = np.c_[X, X[:, :3] @ rng.normal(size=(3, 3))]
    return X.astype(np.float32).astype(np.float64), y


class OvershootingDataTerm(LocalDataTerm):
    """Misleads the line search into steps that are five times too long."""

    def evaluate_step(self, step):
        loss, derivative, curvature = super().evaluate_step(step / 5)
        return loss, derivative / 5, curvature / 25


def assert_each_fit_is_best_for_its_penalty(X, y, penalties=WEAK_PENALTIES):
    """Every fit's coefficients bound the minimum of every other fit's objective from above."""
    models = [fl.LogisticRegression(*penalty, max_iter=1000) for penalty in penalties]
    for model in models:
        model.fit(X, y)
    for model in models:
        reference = ReferenceProblem(X, y, model.C, model.l1_ratio)
        assert reference.compute_objective(model) <= (1 + 1e-6) * min(
            map(reference.compute_objective, models)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name, fold", [("segment", 0), ("hypothyroid", 2)])
def test_weak_penalties_on_quasi_separated_tables(data_dir, name, fold):
    table = np.load(data_dir / "tables" / f"{name}.npz")
    with warnings.catch_warnings(action="ignore"):  # one class has two rows
        rows = list(StratifiedKFold(5).split(table["X"], table["y"]))[fold][0]
    y = np.unique(table["y"][rows], return_inverse=True)[1]
    assert_each_fit_is_best_for_its_penalty(table["X"][rows], y, WEAK_PENALTIES[1:4])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_weak_penalties_on_rounded_combinations(seed):
    assert_each_fit_is_best_for_its_penalty(*make_rounded_combinations(seed))


@pytest.mark.parametrize("container", ["dense", "sparse", "dask"])
@pytest.mark.slow
def test_nearly_collinear_columns_fit_as_their_orthonormal_basis(container):
    X, y = make_rounded_combinations(3)
    basis = np.linalg.qr(X - X.mean(axis=0))[0]
    expected = ReferenceProblem(basis, y, np.inf).compute_objective(
        fl.LogisticRegression(np.inf).fit(basis, y)
    )
    features = sparse.csr_array(X) if container == "sparse" else X
    if container == "dask":
        features = pytest.importorskip("dask.array").from_array(X, (250, -1))
    model = fl.LogisticRegression(np.inf, max_iter=200).fit(features, y)
    assert ReferenceProblem(X, y, np.inf).compute_objective(model) == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize(
    "limits, max_iter", [(SizeLimits(), 30), (SizeLimits(qr=0), 200)], ids=["QR", "extrapolation"]
)
def test_total_and_its_parts_in_float32(limits, max_iter):
    logs = np.random.default_rng(0).normal(size=(1000, 3))
    parts = np.exp(8 + logs)
    X = np.c_[parts, parts.sum(axis=1)].astype(np.float32)
    y = make_labels(logs)
    solution = solve_problem(make_problem(X, y), max_iter=max_iter, limits=limits)
    assert solution.stopping_rule.is_converged
    reference = ReferenceProblem(X, y, np.inf)
    expected = reference.compute_minimum()
    assert reference.compute_objective(solution) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("row_count, outlier", [(300, 1e9), (5000, 1e12)])
def test_separation_does_not_hide_the_column_of_an_outlier(row_count, outlier, class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    y = (X[:, :1] * np.arange(class_count) + rng.gumbel(size=(row_count, class_count))).argmax(1)
    X = np.c_[X, (y == 0) & (np.arange(row_count) % 10 == 0)]
    X[0, 0] = outlier
    y[0] = class_count - 1  # so the other rows' optimum gives this row a loss of 0
    model = fl.LogisticRegression(np.inf)
    reference = ReferenceProblem(X, y, np.inf)
    expected = reference.compute_objective(model.fit(X[1:], y[1:]))
    assert reference.compute_objective(model.fit(X, y)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed, C", [(0, 1.0), (1, 1e4)])
def test_sentinel_values_under_a_multinomial_l1_penalty(seed, C):
    """Sentinel rows of two classes tie those classes' coefficients, and leave the others free."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, 6))
    y = (X[:, :1] * [0, 0.1, 1, 2] + rng.gumbel(size=(4000, 4))).argmax(axis=1)
    X[:, 0] *= 300
    y[:3] = 0, 0, 1
    X[:3, 0] = -1e15
    model = fl.LogisticRegression(C, 1.0, max_iter=200).fit(X, y)
    objective = ReferenceProblem(X, y, C, 1.0).compute_objective(model)
    # A smaller sentinel ties them almost as tightly, and is in the reference solver's range.
    X[:3, 0] = -3e9
    assert objective == pytest.approx(ReferenceProblem(X, y, C, 1.0).compute_minimum(), rel=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_nearly_identical_timestamps_with_a_weak_l1_penalty(seed):
    rng = np.random.default_rng(seed)
    start = 1.7e9 + 3e7 * rng.random(4000)
    latent = rng.normal(size=(4000, 4))
    y = make_labels(latent * [0.5, 1, 1, 1], 3, seed=seed)
    X = np.c_[start, start + 0.003 * (5 + latent[:, 0]), latent[:, 1:]]
    model = fl.LogisticRegression(1e10, 1.0, max_iter=100).fit(X, y)
    durations = np.c_[X[:, 1] - start, start, latent[:, 1:]]
    expected = ReferenceProblem(durations, y, np.inf).compute_minimum()
    assert ReferenceProblem(X, y, 1e10, 1.0).compute_objective(model) == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize("l1, l2", [(0.0, 1e-12), (0.0, 0.0), (1e-8, 0.0)])
def test_objective_never_increases(l1, l2):
    X, y = make_rounded_combinations(0, 3000)
    problem = make_problem(X[:, :6], y, l1, l2, data_term_class=OvershootingDataTerm)
    objectives = [
        Iterate(problem, solve_problem(problem, max_iter=max_iter).parameters).objective
        for max_iter in range(8)
    ]
    assert all(after <= before * (1 + 1e-12) for before, after in pairwise(objectives))
    assert objectives[-1] < objectives[0]


def test_step_along_an_ascent_direction_is_rejected():
    iterate = Iterate(make_problem(*make_rounded_combinations(0), l2=1.0), np.zeros(40))
    objective = iterate.objective
    direction = iterate.gradient.copy()
    iterate.data_term.set_direction(direction)
    assert iterate.apply_step(direction, 1.0) == 0
    assert not iterate.parameters.any()
    assert iterate.objective == pytest.approx(objective, rel=1e-10)


def test_rounding_errors_in_large_logits_do_not_reject_a_descent_step():
    X, y = make_rounded_combinations(0)
    parameters = np.zeros(40)
    parameters[-4:] = 1e9  # changes no probability, and rounds the logits to 1e-7
    iterate = Iterate(make_problem(X, y), parameters)
    # The logits change by about their rounding error, and the loss by much less than its own.
    gradient = iterate.gradient
    direction = 1e-9 * np.random.default_rng(0).normal(size=parameters.size)
    direction -= (direction @ gradient + 1e-7) / (gradient @ gradient) * gradient
    iterate.data_term.set_direction(direction)
    for step in np.linspace(0.5, 1.5, 30):
        assert iterate.apply_step(direction, step) == step


@pytest.mark.parametrize("C, l1_ratio", [(np.inf, 0.0), (1e8, 0.0), (1e8, 1.0)])
def test_every_truncated_fit_warns(C, l1_ratio):
    rng = np.random.default_rng(0)
    X = make_one_hot(rng, 200, [2, 3, 20])
    y = make_labels(X, logit_std=5)
    model = fl.LogisticRegression(C, l1_ratio)
    for max_iter in range(model.fit(X, y).n_iter_[0]):
        with pytest.warns(ConvergenceWarning) as records:
            model.set_params(max_iter=max_iter).fit(X, y)
        assert f"max_iter={max_iter} " in str(records[-1].message)


@pytest.mark.parametrize(
    "row_count, l2, noise, max_iter, expected",
    [
        (100, 1.0, 1.0, 100, StoppingRule.NEWTON_DECREMENT),
        (10_000, 1e4, 1.0, 100, StoppingRule.GAP_BOUND),
        (100, 0.0, 0.0, 100, StoppingRule.VANISHED_OBJECTIVE),
        (100, 1.0, 1.0, 1, StoppingRule.MAX_ITER),
    ],
)
def test_solution_names_its_stopping_rule(row_count, l2, noise, max_iter, expected):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    y = (X[:, 0] > noise * rng.logistic(size=row_count)).astype(int)
    solution = solve_problem(make_problem(X, y, l2=l2), max_iter=max_iter)
    assert solution.stopping_rule is expected
    assert solution.stopping_rule.is_converged == (expected is not StoppingRule.MAX_ITER)
