"""LogisticRegression against published and closed-form results."""

import json

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from support.optimum import ReferenceProblem

import fastlogit as fl


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_defaults_reach_the_optimum_on_unscaled_columns(l1_ratio, fit_intercept, n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 12)) + rng.normal(size=(1600, 1))
    y = (X @ rng.normal(size=(12, n_classes)) + 3 * rng.gumbel(size=(1600, n_classes))).argmax(1)
    X = (X + 30 * rng.normal(size=12)) * 10 ** rng.uniform(-3, 3, 12)
    model = fl.LogisticRegression(1.0, l1_ratio, fit_intercept).fit(X, y)
    reference = ReferenceProblem(X, y, 1.0, l1_ratio, fit_intercept)
    assert reference.compute_objective(model) == pytest.approx(
        reference.compute_minimum(), rel=1e-6
    )


@pytest.mark.parametrize("name", ["spector", "ucla_admissions", "challenger"])
def test_published_results(data_dir, name):
    known = json.loads((data_dir / "published" / "results.json").read_text())[name]
    X, y = fl.load_libsvm(data_dir / "published" / f"{name}.svm", one_based=True)
    model = fl.LogisticRegression(C=np.inf, inference=True).fit(X, y)
    actual = np.r_[model.coef_[0], model.intercept_, model.coef_se_[0], model.intercept_se_]
    expected = np.r_[known["coef"], known["intercept"], known["se"], known["intercept_se"]]
    assert_allclose(actual, expected, rtol=0, atol=known["absolute_tolerance"])
    deviance = known.get("deviance") or -2 * known["loglik"]
    assert -2 * model.log_likelihood_ == pytest.approx(deviance, abs=0.005)


@pytest.mark.parametrize("container", [np.array, sp.csr_array, sp.csc_array])
def test_two_groups_in_closed_form(backend, container):
    model = fl.LogisticRegression(C=np.inf).fit(container([[0.0], [1.0]]), [0.25, 0.75], [4, 4])
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], np.log(3) * np.array([-1, 2]))


@pytest.mark.parametrize("y", [[0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 1]])
def test_separation_warns(y):
    with pytest.warns(fl.SeparationWarning):
        fl.LogisticRegression(C=np.inf).fit([[0], [0], [0], [1], [1], [1]], y)


def test_collinear_and_empty_columns_are_named():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 200))
    X = np.c_[a, b, 2 * b, 0 * a]
    y = rng.random(200) < fl.sigmoid(a)
    with pytest.warns(UserWarning, match="'x1', 'x2', 'x3'"):
        model = fl.LogisticRegression(C=np.inf, inference=True).fit(X, y)
    assert np.isnan(model.coef_se_[0]).tolist() == [False, True, True, True]
