"""`LogisticRegression` as a scikit-learn program uses it."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.datasets import make_classification, sample_labels

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")


def make_data(n_classes=2):
    return make_classification(200, 3, n_classes=n_classes)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([fl.LogisticRegression()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_matches_sklearn():
    X, y = make_data(3)
    X = pd.DataFrame(X, columns=["a", "b", "c"])
    y = np.array(["x", "y", "z"])[y]

    def run_search(model):
        pipeline = make_pipeline(StandardScaler(), model)
        grid = {"logisticregression__C": [0.01, 1]}
        return GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(X, y)

    actual = pickle.loads(pickle.dumps(run_search(fl.LogisticRegression())))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 1.10 renames C
        expected = run_search(linear_model.LogisticRegression(tol=1e-10))
    scores = [search.cv_results_["mean_test_score"] for search in (actual, expected)]
    assert_allclose(*scores, rtol=1e-6)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_clone_has_the_parameters_and_no_fitted_attributes():
    model = fl.LogisticRegression(3, 0.5, False, class_weight={0: 2}, solver="saga")
    model.fit(*make_data())
    cloned = clone(model)
    assert vars(cloned) == model.get_params()
    assert_array_equal(cloned.fit(*make_data()).coef_, model.coef_)


@pytest.mark.parametrize("state", ["unfitted", "fitted", "warm"])
def test_keyboard_interrupt_leaves_the_model_unchanged(state):
    X, y = make_data()
    model = fl.LogisticRegression(warm_start=state == "warm")
    if state != "unfitted":
        model.fit(pd.DataFrame(X, columns=["a", "b", "c"]), 1 - y)
    expected = pickle.dumps(model.set_params(max_iter=1))

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    # The ConvergenceWarning comes after all attributes have been set.
    with warnings.catch_warnings(action="always"), pytest.raises(KeyboardInterrupt):
        warnings.showwarning = raise_interrupt
        model.fit(X, y)
    assert pickle.dumps(model) == expected


@pytest.mark.parametrize(
    "sklearn_parameters, parameters",
    [
        ({"penalty": "l2", "l1_ratio": None}, {}),
        ({"penalty": "l1"}, {"l1_ratio": 1}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3, "solver": "saga"}, {"l1_ratio": 0.3}),
        ({"penalty": None}, {"C": np.inf}),
        ({"penalty": "none"}, {"C": np.inf}),
        ({"alpha": 0.25, "solver": "newton-cd"}, {"C": 4}),
        ({"alpha": 0, "solver": "newton-cd-gram"}, {"C": np.inf}),
        ({"solver": "lbfgs", "multi_class": "ovr", "n_jobs": -1, "random_state": 1}, {}),
        (
            {"solver": "liblinear", "dual": True, "intercept_scaling": 5, "fit_intercept": False},
            {"fit_intercept": False},
        ),
    ],
    ids=str,
)
def test_equivalent_sklearn_parameters(sklearn_parameters, parameters):
    actual = fl.LogisticRegression(**sklearn_parameters).fit(*make_data())
    expected = fl.LogisticRegression(**parameters).fit(*make_data())
    assert_array_equal(actual.coef_, expected.coef_)
    assert_array_equal(actual.intercept_, expected.intercept_)


@pytest.mark.parametrize(
    "parameters, n_classes, message",
    [
        ({"penalty": "l2", "l1_ratio": 0.5}, 2, "overrides l1_ratio=0.5"),
        ({"solver": "liblinear"}, 2, "would penalize the intercept"),
        ({"multi_class": "ovr"}, 3, "one-vs-rest"),
        ({"multi_class": "multinomial"}, 2, "would halve the penalty"),
    ],
)
def test_ignored_sklearn_parameters_warn(parameters, n_classes, message):
    X, y = make_data(n_classes)
    with pytest.warns(UserWarning, match=message) as records:
        model = fl.LogisticRegression(**parameters).fit(X, y)
    assert records[0].filename == __file__
    assert_array_equal(model.coef_, fl.LogisticRegression().fit(X, y).coef_)


def test_penalty_none_warns_that_it_overrides_the_strength():
    with pytest.warns(UserWarning, match="penalty=None overrides C=0.1"):
        model = fl.LogisticRegression(0.1, penalty=None).fit(*make_data())
    assert_array_equal(model.coef_, fl.LogisticRegression(np.inf).fit(*make_data()).coef_)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"C": "l2"}, "C must be"),
        ({"C": 0}, "C must be"),
        ({"alpha": -1}, "alpha must be .* got -1"),
        ({"C": 2, "alpha": 3}, "got C=2 and alpha=3"),
        ({"l1_ratio": 2}, "l1_ratio must be"),
        ({"penalty": "l3"}, "penalty must be"),
        ({"penalty": "elasticnet", "l1_ratio": None}, "needs an l1_ratio"),
        ({"solver": "adam"}, "solver must be"),
        ({"multi_class": "ovo"}, "multi_class must be"),
        ({"tol": -1}, "tol must be"),
        ({"max_iter": 1.5}, "max_iter must be"),
        ({"inference": True}, "inference needs a fit with no penalty"),
    ],
    ids=str,
)
def test_invalid_parameter_is_named_and_nothing_is_fitted(parameters, message):
    model = fl.LogisticRegression(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(*make_data())
    with pytest.raises(NotFittedError):
        model.predict(make_data()[0])


@pytest.mark.parametrize("correction", ["offset", "sample_weight", "class_weight"])
def test_downsampled_negatives_give_calibrated_rates(correction):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 3))
    y = sample_labels(X @ [1.0, -1.0, 0.5] - 4, rng)
    kept = (y == 1) | (rng.random(y.size) < 0.1)
    model = fl.LogisticRegression(class_weight={0: 10} if correction == "class_weight" else None)
    weight = np.where(y[kept], 1, 10) if correction == "sample_weight" else None
    model.fit(X[kept], y[kept], weight, offset=np.log(10) if correction == "offset" else None)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.08)
    sampled = model.predict_proba(X[kept], offset=np.log(10))
    assert sampled[:, 1].mean() == pytest.approx(y[kept].mean(), rel=0.03)


def create_model(coef, intercept, classes):
    model = fl.LogisticRegression()
    model.coef_ = coef
    model.intercept_ = intercept
    model.classes_ = classes
    return model


@pytest.mark.parametrize(
    "container", [np.array, np.float32, sp.csr_matrix, np.squeeze, np.ndarray.tolist]
)
@pytest.mark.parametrize("classes", [["no", "yes"], ["a", "b", "c"]], ids=len)
def test_assigned_coefficients_predict_and_save(tmp_path, container, classes):
    X, _ = make_data()
    n_logits = 3 if len(classes) == 3 else 1
    coef = np.array([[1, -2, 0], [0, 3, 1], [-1, 0, 2]])[:n_logits]
    intercept = [0.5, 0, -1][:n_logits]
    expected = softmax(np.c_[np.zeros(len(X)), X @ coef.T + intercept][:, -len(classes) :], axis=1)
    model = create_model(container(coef), intercept, classes)
    fl.save(model, tmp_path / "m.fl")
    for candidate in model, fl.load(tmp_path / "m.fl"):
        assert_allclose(candidate.predict_proba(X), expected)
        assert_array_equal(candidate.predict(X), np.take(classes, expected.argmax(axis=1)))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_edited_coefficients_change_predictions(n_classes):
    X, y = make_data(n_classes)
    model = fl.LogisticRegression().fit(X, y)
    logits = model.decision_function(X)
    model.coef_ *= 2
    model.intercept_ = 2 * model.intercept_
    assert_allclose(model.decision_function(X), 2 * logits)


@pytest.mark.parametrize(
    "coef, intercept, n_classes, message",
    [
        (np.ones((1, 4)), 0, 2, "X has 3 features, but coef_ has 4"),
        (np.ones((1, 3)), 0, 3, r"coef_ must have shape \(3, 3\)"),
        (np.ones((3, 3)), np.zeros(3), 2, r"coef_ must have shape \(1, 3\)"),
        (np.ones((1, 3)), np.zeros(2), 2, r"intercept_ must have shape \(1,\)"),
    ],
)
def test_coefficients_of_the_wrong_shape_are_rejected(coef, intercept, n_classes, message):
    with pytest.raises(ValueError, match=message):
        create_model(coef, intercept, np.arange(n_classes)).predict(make_data()[0])


def test_overflowing_sample_weight_is_named():
    with pytest.raises(ValueError, match="sample_weight sums to infinity"):
        fl.LogisticRegression().fit(*make_data(), sample_weight=1e308)


def test_missing_values_are_rejected():
    X, y = make_data()
    with pytest.raises(ValueError, match=r"missing or non-string label: y\[0\] = nan"):
        fl.LogisticRegression().fit(X, [np.nan, *np.where(y[1:], "yes", "no").tolist()])
    with pytest.raises(ValueError, match="y has masked entries"):
        fl.LogisticRegression().fit(X, np.ma.masked_where(X[:, 0] > 1, y))
    with pytest.raises(ValueError, match="X has masked entries"):
        fl.LogisticRegression().fit(np.ma.masked_greater(X, 2), y)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_classes, l1_ratio", [(2, 0), (2, 1), (3, 0)])
def test_fill_value_is_named_unless_its_row_has_no_weight(container, n_classes, l1_ratio):
    X, y = make_classification(300, 4, n_classes=n_classes)
    X[:, 0] *= 1e18  # a column that is large throughout is fine
    X[7, 2] = 1e20
    model = fl.LogisticRegression(l1_ratio=l1_ratio)
    with pytest.raises(ValueError, match=r"X\[7, 2\] = 1e\+20 .* missing value"):
        model.fit(container(X), y)
    kept = np.arange(300) != 7
    expected = model.fit(container(X[kept]), y[kept]).predict_proba(X[kept])
    assert_allclose(model.fit(container(X), y, kept).predict_proba(X[kept]), expected, atol=1e-5)


def test_frequent_fill_value_is_rejected_and_sentinel_among_timestamps_is_accepted():
    X, y = make_data()
    is_missing = np.arange(200) % 5 < 3
    times = 1.7e18 + 1e16 * X[:, 0]
    with pytest.raises(ValueError, match=r"X\[0, 0\] = -3.4e\+38"):
        fl.LogisticRegression().fit(np.where(is_missing[:, None], -3.4e38, X), y)
    X[:, 0] = np.where(is_missing, -1, times)
    scaled = X * [1e-9, 1, 1]
    model = fl.LogisticRegression()
    expected = model.fit(scaled, y).predict_proba(scaled)
    assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-5)


def test_refit_drops_the_attributes_of_the_previous_fit():
    model = fl.LogisticRegression(C=np.inf, inference=True).fit(*make_data())
    model.read_options_ = {"one_based": True}
    model.set_params(inference=False).fit(*make_data())
    assert vars(model).keys() == vars(clone(model).fit(*make_data())).keys()


@pytest.mark.parametrize("estimator", [fl.LogisticRegression, fl.LogisticSGD, fl.FMClassifier])
@pytest.mark.parametrize("labels", [[False, True], [-1, 1], [2.0, 5.0], [0.25, 1.0]], ids=str)
def test_object_labels_fit_as_their_own_dtype(estimator, labels):
    X, class_indices = make_data()
    y = np.array(labels)[class_indices]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        expected = estimator(max_iter=3, random_state=0).fit(X, y)
        for objects in y.astype(object), pd.Series(list(y), dtype=object):
            model = clone(expected).fit(X, objects)
            assert_array_equal(model.classes_, expected.classes_, strict=True)
            assert_array_equal(model.coef_, expected.coef_)
            assert model.score(X, objects) == expected.score(X, y)


def test_partial_fit_accepts_object_classes():
    X, y = make_data(3)
    y = y.astype(object)
    model = fl.LogisticSGD().partial_fit(X, y, classes=np.unique(y))
    assert_array_equal(model.classes_, np.arange(3), strict=True)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA], ids=str)
def test_missing_object_label_is_named(missing):
    X, y = make_data()
    y = y.astype(object)
    y[7] = missing
    with pytest.raises(ValueError, match=rf"y\[7\] = {missing}"):
        fl.LogisticRegression().fit(X, y)
