"""`penalty_factor`, `lower_bounds` and `upper_bounds`, against SciPy's L-BFGS-B."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from support.datasets import make_classification
from support.optimum import NO_NEWTON, ReferenceProblem, make_problem, solve_problem

import fastlogit as fl
from fastlogit._solvers.penalty import Bounds

pytestmark = pytest.mark.filterwarnings("error")
INTERVALS = np.array(
    [(-np.inf, np.inf), (0, np.inf), (-np.inf, 0), (-0.1, 0.1), (0.3, 0.7), (-0.2, -0.2), (0, 0)]
)


class ConstrainedReference(ReferenceProblem):
    def __init__(self, X, y, model):
        super().__init__(X, y, model.C, model.l1_ratio, model.fit_intercept)
        self.shape = self.n_logits, X.shape[1]
        self.factors = self._broadcast(model.penalty_factor, 1.0)
        self.lower = self._broadcast(model.lower_bounds, -np.inf)
        self.upper = self._broadcast(model.upper_bounds, np.inf)

    def _broadcast(self, value, default):
        return np.broadcast_to(default if value is None else value, self.shape).T

    def compute_penalty(self, W):
        return (self.factors * (self.l1 * np.abs(W) + self.l2 / 2 * W * W)).sum()

    def compute_minimum(self):
        """Over the positive and negative parts of W, in which the objective is smooth."""
        size = self.factors.size

        def evaluate(variables):
            positive, negative = variables[: 2 * size].reshape(2, *self.factors.shape)
            W = positive - negative
            loss, residuals, _ = self.evaluate_loss(self.X @ W + variables[2 * size :])
            l1 = self.l1 * self.factors
            l2 = self.l2 * self.factors
            gradient = self.X.T @ residuals + l2 * W
            objective = loss + (l1 * (positive + negative) + l2 / 2 * W * W).sum()
            return objective, np.r_[(l1 + gradient).flat, (l1 - gradient).flat, residuals.sum(0)]

        intercept_limits = np.full(self.n_logits, np.inf if self.fit_intercept else 0)
        lower = np.r_[self.lower.clip(0).flat, (-self.upper).clip(0).flat, -intercept_limits]
        upper = np.r_[self.upper.clip(0).flat, (-self.lower).clip(0).flat, intercept_limits]
        return optimize.minimize(
            evaluate,
            np.zeros(lower.size).clip(lower, upper),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lower, upper),
            options={"ftol": 1e-13, "gtol": 1e-8},
        ).fun

    def assert_optimal(self, *models):
        minimum = self.compute_minimum()
        for model in models:
            assert_array_equal(model.coef_.T, model.coef_.T.clip(self.lower, self.upper))
            assert self.compute_objective(model) == pytest.approx(minimum, rel=1e-6)


def draw_constraints(rng, n_features, kind):
    constraints = {}
    if kind != "bounds":
        constraints["penalty_factor"] = rng.choice([0, 0.3, 1, 20], n_features)
    if kind != "factors":
        constraints["lower_bounds"], constraints["upper_bounds"] = rng.choice(
            INTERVALS, n_features
        ).T
    return constraints


@pytest.mark.parametrize("kind", ["factors", "bounds", "both"])
@pytest.mark.parametrize("C, l1_ratio", [(0.1, 0.0), (0.1, 1.0), (0.3, 0.5), (np.inf, 0.0)])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_small_table_reaches_the_minimum(n_classes, C, l1_ratio, kind):
    X, y = make_classification(200, 8, n_classes=n_classes)
    rng = np.random.default_rng(n_classes)
    for fit_intercept in True, False:
        constraints = draw_constraints(rng, 8, kind)
        model = fl.LogisticRegression(C, l1_ratio, fit_intercept, max_iter=30, **constraints)
        ConstrainedReference(X, y, model).assert_optimal(model.fit(X, y))


@pytest.mark.parametrize("kind", ["factors", "bounds", "both"])
@pytest.mark.parametrize("n_classes, l1_ratio", [(2, 0.0), (2, 1.0), (3, 0.0), (3, 0.5)])
def test_sparse_data_reaches_the_minimum_with_and_without_newton(n_classes, l1_ratio, kind):
    n_features = 250 if n_classes == 2 else 80
    X, y = make_classification(2000, n_features, n_classes=n_classes, density=0.06)
    constraints = draw_constraints(np.random.default_rng(0), n_features, kind)
    model = fl.LogisticRegression(0.5, l1_ratio, max_iter=200, **constraints).fit(X, y)
    reference = ConstrainedReference(X, y, model)
    problem = make_problem(X, y, reference.l1, reference.l2)._replace(
        penalty_factors=model.penalty_factor,
        bounds=None
        if kind == "factors"
        else Bounds(reference.lower.ravel(), reference.upper.ravel()),
    )
    reference.assert_optimal(model, solve_problem(problem, max_iter=400, limits=NO_NEWTON))


@pytest.mark.parametrize("n_rows", [200, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_result_is_invariant_to_the_scales_and_means_of_columns(seed, n_rows):
    rng = np.random.default_rng(seed)
    X, y = make_classification(n_rows, 8, n_classes=2 + seed % 2, seed=seed)
    constraints = draw_constraints(rng, 8, "both")
    scales = 2.0 ** rng.integers(-15, 15, 8)
    means = 1e4 * rng.normal(size=8)
    model = fl.LogisticRegression(
        0.1,
        1.0,
        penalty_factor=constraints["penalty_factor"] * scales,
        lower_bounds=constraints["lower_bounds"] / scales,
        upper_bounds=constraints["upper_bounds"] / scales,
    ).fit((X + means) * scales, y)
    coef = model.coef_ * scales
    unscaled = SimpleNamespace(coef_=coef, intercept_=model.intercept_ + coef @ means)
    reference = ConstrainedReference(X, y, fl.LogisticRegression(0.1, 1.0, **constraints))
    reference.assert_optimal(unscaled)


def test_bounds_for_each_class_and_an_infeasible_warm_start():
    X, y = make_classification(200, 4, n_classes=3)
    model = fl.LogisticRegression(warm_start=True).fit(X, y)
    lower, upper = np.random.default_rng(0).choice(INTERVALS, (4, 3)).T
    model.set_params(lower_bounds=lower, upper_bounds=upper).fit(X, y)
    ConstrainedReference(X, y, model).assert_optimal(model)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_active_bounds_are_met_exactly(dtype):
    X, y = make_classification(500, 6)
    expected = 0.01 * np.sign(fl.LogisticRegression().fit(X, y).coef_)
    model = fl.LogisticRegression(lower_bounds=-0.01, upper_bounds=0.01).fit(X.astype(dtype), y)
    assert_array_equal(model.coef_, expected.astype(model.coef_.dtype))
    assert np.abs(model.coef_.astype(np.float64)).max() <= 0.01


def test_constraints_follow_the_features_of_a_mostly_empty_matrix():
    X, y = make_classification(100, 3)
    columns = [70_000, 5, 90_000]
    wide = sparse.csr_array((X.ravel(), columns * 100, np.arange(0, 301, 3)), (100, 100_000))
    constraints = draw_constraints(np.random.default_rng(0), 100_000, "both")
    model = fl.LogisticRegression(**constraints).fit(wide, y)
    selected = {name: values[columns] for name, values in constraints.items()}
    expected = np.zeros(100_000).clip(model.lower_bounds, model.upper_bounds)
    expected[columns] = fl.LogisticRegression(**selected).fit(X, y).coef_[0]
    assert_allclose(model.coef_[0], expected, rtol=1e-6)


def test_dask_input_gives_the_same_fit():
    X, y = make_classification(200, 5)
    model = fl.LogisticRegression(0.1, 0.5, **draw_constraints(np.random.default_rng(0), 5, "both"))
    model.fit(pytest.importorskip("dask.array").from_array(X, (100, -1)), y)
    ConstrainedReference(X, y, model).assert_optimal(model)


def test_single_class_respects_the_bounds():
    X, y = make_classification(50, 2)
    model = fl.LogisticRegression(lower_bounds=[20, -1]).fit(X, y, sample_weight=y)
    assert_array_equal(model.coef_, [[20, 0]])
    assert model.predict(X[y == 1]).all()


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_separation_needs_an_unpenalized_and_unbounded_direction(l1_ratio):
    X, y = make_classification(200, 3)
    X[:, 0] = y * (np.arange(200) < 30)
    model = fl.LogisticRegression(1.0, l1_ratio, penalty_factor=[0, 1, 1])
    with pytest.warns(fl.SeparationWarning, match="positive penalty_factor"):
        model.fit(X, y)
    assert model.set_params(upper_bounds=[5, 9, 9]).fit(X, y).coef_[0, 0] == 5
    assert model.set_params(upper_bounds=None, penalty_factor=[1, 0, 0]).fit(X, y).coef_[0, 0] < 5


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"penalty_factor": [1, 1]}, r"penalty_factor must have shape \(3,\) .* got \(2,\)"),
        ({"penalty_factor": [1, -2, 1]}, r"penalty_factor\[1\] = -2.0"),
        ({"penalty_factor": [1, 1, np.inf]}, r"penalty_factor\[2\] = inf"),
        ({"lower_bounds": [0, 0]}, r"lower_bounds must be .* got shape \(2,\)"),
        ({"lower_bounds": np.inf}, "lower_bounds = inf"),
        ({"upper_bounds": [1, np.nan, 1]}, r"upper_bounds\[1\] = nan"),
        (
            {"lower_bounds": [0, 2, 0], "upper_bounds": 1},
            r"lower_bounds\[1\] = 2.0 and upper_bounds\[1\] = 1.0",
        ),
        ({"C": np.inf, "inference": True, "lower_bounds": 0}, "needs lower_bounds=None, got 0"),
    ],
    ids=str,
)
def test_invalid_constraint_is_named(parameters, message):
    model = fl.LogisticRegression(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(*make_classification(20, 3))
    assert vars(model).keys() == model.get_params().keys()
