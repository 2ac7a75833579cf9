"""Fits in which the weights leave some classes, or all but one, without any observation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import BaggingClassifier
from support.optimum import ReferenceProblem

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")


def make_data(class_count):
    return np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % class_count


@pytest.mark.parametrize("container", ["dense", "dask"])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("class_count, remaining", [(2, 0), (2, 1), (4, 2)])
def test_the_remaining_class_is_predicted(class_count, remaining, l1_ratio, container):
    X, y = make_data(class_count)
    features = X if container == "dense" else pytest.importorskip("dask.array").from_array(X, 25)
    model = fl.LogisticRegression(l1_ratio=l1_ratio).fit(features, y, 3.0 * (y == remaining))
    assert_array_equal(model.classes_, np.arange(class_count))
    assert not model.coef_.any()
    assert np.isfinite(model.intercept_).all()
    assert_allclose(model.predict_proba(100 * X)[:, remaining], 1, rtol=1e-10)


def test_the_intercept_outweighs_an_offset():
    X, y = make_data(2)
    offset = np.linspace(-500, 500, len(y))
    model = fl.LogisticRegression(class_weight={0: 0}).fit(X, y, offset=offset)
    assert_allclose(model.predict_proba(X, offset=offset)[y == 1, 1], 1, rtol=1e-8)


@pytest.mark.parametrize("class_count", [2, 3])
def test_without_an_intercept_the_optimum_is_finite(class_count):
    X, y = make_data(class_count)
    model = fl.LogisticRegression(fit_intercept=False).fit(X, y, y == 1)
    reference = ReferenceProblem(X, y, fit_intercept=False, weight=y == 1)
    assert reference.compute_objective(model) == pytest.approx(
        reference.compute_minimum(), rel=1e-6
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_warm_start_from_a_single_class(class_count):
    X, y = make_data(class_count)
    model = fl.LogisticRegression(warm_start=True).fit(X, y, y == 1).fit(X, y)
    assert ReferenceProblem(X, y).compute_objective(model) == pytest.approx(
        ReferenceProblem(X, y).compute_minimum(), rel=1e-6
    )


@pytest.mark.parametrize("remaining", [0, 1])
def test_inference_reports_the_separation(remaining):
    X, y = make_data(2)
    with pytest.warns(fl.SeparationWarning):
        model = fl.LogisticRegression(np.inf, inference=True).fit(X, y, y == remaining)
    assert_allclose([model.deviance_, model.null_deviance_], 0, atol=1e-9)


def test_invalid_features_are_still_rejected():
    X, y = make_data(2)
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match=r"X\[5, 1\]"):
        fl.LogisticRegression().fit(X, y, y)


@pytest.mark.parametrize("class_count", [2, 3])
def test_bagging_with_rare_classes(class_count):
    X = make_data(class_count)[0]
    y = np.zeros(len(X), int)
    y[: class_count - 1] = np.arange(1, class_count)
    bagging = BaggingClassifier(fl.LogisticRegression(), 30, max_samples=0.5, random_state=0)
    bagging.fit(X, y)
    assert any(not y[rows].any() for rows in bagging.estimators_samples_)
    assert_allclose(bagging.predict_proba(X).sum(axis=1), 1)
    assert not bagging.predict(X)[y == 0].any()
