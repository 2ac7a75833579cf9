"""float32 results, and conversion to scikit-learn and ONNX."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import NotFittedError
from support.datasets import make_classification
from support.optimum import ReferenceProblem

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")
LINEAR_ESTIMATORS = {
    "exact": fl.LogisticRegression,
    "cross-validated": functools.partial(fl.LogisticRegressionCV, Cs=[0.1, 1.0], cv=2),
    "sgd": functools.partial(fl.LogisticSGD, alpha=1e-3, max_iter=2, tol=None, random_state=0),
}


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_float32_features_give_float32_results(n_classes, container):
    X, y = make_classification(200, 3, n_classes=n_classes)
    single = container(X.astype(np.float32))
    model = fl.LogisticRegression().fit(single, y)
    expected = fl.LogisticRegression().fit(X, y)
    assert model.coef_.dtype == model.intercept_.dtype == np.float32
    for method in "decision_function", "predict_proba", "predict_log_proba":
        actual = getattr(model, method)(single)
        assert actual.dtype == np.float32
        assert_allclose(actual, getattr(expected, method)(X), atol=1e-5)
        assert getattr(model, method)(X).dtype == np.float64
        assert getattr(expected, method)(single).dtype == np.float64


def test_coefficients_that_cancel_stay_in_float64():
    X, y = make_classification(200, 3)
    X = (X + 1e6).astype(np.float32)
    model = fl.LogisticRegression().fit(X, y)
    assert model.coef_.dtype == model.predict_proba(X).dtype == np.float64
    reference = ReferenceProblem(X, y)
    assert reference.compute_objective(model) == pytest.approx(reference.compute_minimum(), 1e-6)


@pytest.mark.parametrize("name", LINEAR_ESTIMATORS)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_to_sklearn_returns_an_independent_equivalent_model(n_classes, name):
    X, y = make_classification(200, 3, n_classes=n_classes)
    X = pd.DataFrame(X, columns=["a", "b", "c"])
    model = LINEAR_ESTIMATORS[name]()
    with pytest.raises(NotFittedError):
        model.to_sklearn()
    exported = model.fit(X, np.array(["x", "y", "z"])[y]).to_sklearn()
    assert type(exported) is linear_model.LogisticRegression
    assert_array_equal(exported.predict(X), model.predict(X))
    expected = model.predict_proba(X)
    model.coef_[:] = 0
    assert_allclose(exported.predict_proba(X), expected, rtol=1e-10)


def test_to_sklearn_accepts_sparse_coefficients():
    X, y = make_classification(50, 3)
    model = fl.LogisticRegression(fit_intercept=False).fit(X, y).sparsify()
    assert_allclose(model.to_sklearn().predict_proba(X), model.predict_proba(X))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", LINEAR_ESTIMATORS)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_onnx_export_gives_the_same_probabilities(n_classes, name):
    skl2onnx = pytest.importorskip("skl2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y = make_classification(200, 3, n_classes=n_classes)
    X = X.astype(np.float32)
    model = LINEAR_ESTIMATORS[name]().fit(X, y)
    graph = skl2onnx.to_onnx(model.to_sklearn(), X[:1], options={"zipmap": False})
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    labels, probabilities = session.run(None, {"X": X})
    assert_array_equal(labels, model.predict(X))
    assert_allclose(probabilities, model.predict_proba(X), atol=1e-6)
