"""Standard errors, deviances and the null model, against their definitions."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, rel_entr, softmax
from scipy.stats import norm
from support.datasets import make_classification

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["dense", "sparse", "dask"])
def convert(request):
    if request.param == "dask":
        dask_array = pytest.importorskip("dask.array")
        return lambda X: dask_array.from_array(X, (len(X) // 3, -1))
    return np.asarray if request.param == "dense" else sparse.csr_array


def make_binomial_data(row_count=300):
    """Features, and each row's counts of successes and of trials."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3)) + [0, 2, -1]
    trials = rng.integers(1, 6, row_count)
    return X, rng.binomial(trials, expit(X @ [1.0, -0.5, 0.0] - 1)), trials


def expand_rows(X, successes, trials):
    """One row for each trial."""
    counts = np.r_[successes, trials - successes]
    return np.repeat(np.r_[X, X], counts, axis=0), np.repeat(np.repeat([1, 0], len(X)), counts)


def fit_unpenalized(X, y, sample_weight=None, offset=None, groups=None, **parameters):
    model = fl.LogisticRegression(C=np.inf, inference=True, **parameters)
    return model.fit(X, y, sample_weight, offset=offset, groups=groups)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.5, 1: 7}], ids=str)
def test_class_weights_use_the_sandwich_estimator(convert, class_weight, fit_intercept):
    X, successes, trials = make_binomial_data()
    parameters = {"class_weight": class_weight, "fit_intercept": fit_intercept}
    model = fit_unpenalized(convert(X), successes / trials, trials, **parameters)

    X, y = expand_rows(X, successes, trials)
    factors = len(y) / 2 / np.bincount(y) if class_weight == "balanced" else np.array([0.5, 7])
    design = np.c_[X, np.ones(len(y))] if fit_intercept else X
    p = model.predict_proba(X)[:, 1]
    inverse_hessian = np.linalg.inv(design.T * (factors[y] * p * (1 - p)) @ design)
    scores = design * (factors[y] * (p - y))[:, None]
    expected = np.sqrt(np.diag(inverse_hessian @ scores.T @ scores @ inverse_hessian))
    assert_allclose(model.class_weight_, factors)
    assert_allclose(np.r_[model.coef_se_[0], model.intercept_se_][: len(expected)], expected)


def test_sample_weights_are_frequencies(convert):
    X, successes, trials = make_binomial_data()
    model = fit_unpenalized(convert(X), successes / trials, trials)
    expected = fit_unpenalized(*expand_rows(X, successes, trials))
    for name in "coef_se_", "intercept_se_", "log_likelihood_", "null_log_likelihood_":
        assert_allclose(getattr(model, name), getattr(expected, name))
    assert expected.deviance_ == -2 * expected.log_likelihood_


def test_deviance_of_soft_labels_is_relative_to_the_saturated_model(convert):
    X, successes, trials = make_binomial_data()
    y = successes / trials
    model = fit_unpenalized(convert(X), y, trials)
    deviance, null_deviance = (
        2 * trials @ (rel_entr(y, p) + rel_entr(1 - y, 1 - p))
        for p in (model.predict_proba(X)[:, 1], successes.sum() / trials.sum())
    )
    assert_allclose([model.deviance_, model.null_deviance_], [deviance, null_deviance])
    assert f"deviance {model.deviance_:.6f}, null {model.null_deviance_:.6f}" in model.summary()


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("constant", ["ones", "scaled", "one-hot", "where weighted"])
def test_null_model_uses_a_constant_in_the_design(convert, constant, has_offset):
    X, successes, trials = make_binomial_data()
    y = successes / trials
    trials[:10] = 0
    offset = np.linspace(-1, 1, len(y)) if has_offset else None
    columns = {
        "ones": np.ones(len(y)),
        "scaled": np.full(len(y), -0.3),
        "one-hot": np.eye(3)[np.arange(len(y)) % 3],
        "where weighted": trials > 0,
    }[constant]
    model = fit_unpenalized(convert(np.c_[columns, X]), y, trials, offset, fit_intercept=False)
    expected = fit_unpenalized(np.ones((len(y), 1)), y, trials, offset, fit_intercept=False)
    assert model.null_log_likelihood_ == pytest.approx(expected.log_likelihood_, rel=1e-10)


@pytest.mark.parametrize("extra_column", ["empty", "collinear", "large mean"])
def test_null_model_without_a_constant_predicts_one_half(extra_column):
    X, successes, trials = make_binomial_data()
    column = {"empty": 0 * trials, "collinear": X.sum(axis=1), "large mean": 1e4 + trials}
    X = np.c_[X, column[extra_column]]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*standard errors are NaN")
        model = fit_unpenalized(X, successes / trials, trials, fit_intercept=False)
    assert model.null_log_likelihood_ == pytest.approx(-np.log(2) * trials.sum())


def test_summary_of_a_model_stored_without_deviances():
    model = fit_unpenalized(*expand_rows(*make_binomial_data()))
    expected = model.summary().rpartition("\nAIC")[0]
    del model.deviance_, model.null_deviance_, model.covariance_, model.aic_, model.is_separable_
    assert model.summary() == expected


def compute_reference_covariance(model, X, y, groups=None):
    """From rows of weight 1, for the differences from the first class."""
    design = np.c_[X, np.ones(len(y))] if model.fit_intercept else X
    weights = model.class_weight_[y]
    p = model.predict_proba(X)[:, 1:]
    curvatures = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
    size = p.shape[1] * design.shape[1]
    hessian = np.einsum("i,ikm,ia,ib->kamb", weights, curvatures, design, design)
    inverse = np.linalg.inv(hessian.reshape(size, size))
    if model.cov_type == "nonrobust":
        return inverse
    residuals = p - np.eye(len(model.classes_))[y, 1:]
    scores = np.einsum("i,ik,ia->ika", weights, residuals, design).reshape(len(y), size)
    factor = len(y) / (len(y) - size) if model.cov_type == "HC1" else 1
    if groups is not None:
        scores = np.array([scores[groups == group].sum(axis=0) for group in np.unique(groups)])
        factor = len(scores) / (len(scores) - 1) * (len(y) - 1) / (len(y) - size)
    return factor * inverse @ scores.T @ scores @ inverse


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "cluster"])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "container, fit_intercept, class_weight",
    [(np.asarray, True, None), (sparse.csc_array, True, {1: 3}), (np.asarray, False, "balanced")],
)
def test_covariance_matches_that_of_repeated_rows(
    container, fit_intercept, class_weight, n_classes, cov_type
):
    rng = np.random.default_rng(0)
    X, y = make_classification(300, 3, n_classes=n_classes)
    X += [0, 2, -1]
    counts = rng.integers(0, 4, 300)
    groups = rng.integers(20, size=300)
    counts[groups == 7] = 0
    is_clustered = cov_type == "cluster"
    model = fit_unpenalized(
        container(X),
        y,
        counts,
        groups=[f"site {group}" for group in groups] if is_clustered else None,
        cov_type=cov_type,
        fit_intercept=fit_intercept,
        class_weight=class_weight,
    )
    rows = np.repeat(np.arange(300), counts)
    repeated_groups = groups[rows] if is_clustered else None
    expected = compute_reference_covariance(model, X[rows], y[rows], repeated_groups)
    assert_allclose(model.covariance_, expected, rtol=1e-6, atol=1e-12)
    assert model.aic_ == pytest.approx(2 * len(expected) - 2 * model.log_likelihood_)
    assert model.bic_ - model.aic_ == pytest.approx((np.log(rows.size) - 2) * len(expected))


@pytest.mark.slow
def test_clusters_that_span_batches_of_rows():
    X, y = make_classification(45_000, 99, density=0.05)
    groups = np.arange(45_000) % 7
    offset = np.linspace(-1, 1, 45_000)
    model = fit_unpenalized(X, y, offset=offset, groups=groups, cov_type="cluster")
    inverse_hessian = fit_unpenalized(X, y, offset=offset).covariance_
    residuals = model.predict_proba(X, offset=offset)[:, 1] - y
    by_group = np.eye(7)[groups] * residuals[:, None]
    influences = inverse_hessian @ np.r_[X.T @ by_group, [by_group.sum(axis=0)]]
    expected = 7 / 6 * 44_999 / 44_900 * influences @ influences.T
    assert_allclose(model.covariance_, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_multinomial_table_and_likelihoods(convert, fit_intercept):
    X, y = make_classification(300, 2, n_classes=3)
    labels = np.array(["a", "b", "c"])[y]
    model = fit_unpenalized(convert(X), labels, cov_type="nonrobust", fit_intercept=fit_intercept)
    table = model.get_coefficient_table(confidence_level=0.9)
    names = ["x0", "x1", "intercept"] if fit_intercept else ["x0", "x1"]
    assert table["feature"].tolist() == 2 * names
    assert table["class"].tolist() == ["b"] * len(names) + ["c"] * len(names)
    design = np.c_[X, np.ones(300)][:, : len(names)]
    p = softmax(np.c_[np.zeros(300), design @ table["estimate"].reshape(2, -1).T], axis=1)
    assert_allclose(p, model.predict_proba(X))
    covariance = compute_reference_covariance(model, X, y)
    errors = np.sqrt(covariance.diagonal())
    assert_allclose(table["z"], table["estimate"] / errors)
    assert_allclose(table["p_value"], 2 * norm.sf(np.abs(table["z"])))
    assert_allclose([table["lower"], table["upper"]], norm.interval(0.9, table["estimate"], errors))

    centering = np.kron((np.eye(3) - 1 / 3)[:, 1:], np.eye(len(names)))
    expected = np.sqrt(np.diag(centering @ covariance @ centering.T)).reshape(3, -1)
    assert_allclose(np.c_[model.coef_se_, model.intercept_se_][:, : len(names)], expected)
    null_p = np.bincount(y) / 300 if fit_intercept else np.full(3, 1 / 3)
    assert model.log_likelihood_ == pytest.approx(np.log(p[np.arange(300), y]).sum())
    assert model.null_deviance_ == pytest.approx(-2 * np.log(null_p[y]).sum())
    assert "c: x1" in model.summary()


@pytest.mark.parametrize("n_classes", [2, 3])
def test_collinear_features_do_not_count_as_parameters(n_classes):
    X, y = make_classification(200, 2, n_classes=n_classes)
    expected = fit_unpenalized(X, y, cov_type="HC1")
    with pytest.warns(UserWarning, match="NaN: 'x1', 'x2', 'x3'$"):
        model = fit_unpenalized(np.c_[X, 2 * X[:, 1], np.zeros(200)], y, cov_type="HC1")
    assert_allclose([model.aic_, model.bic_], [expected.aic_, expected.bic_])
    assert_allclose(model.coef_se_[:, 0], expected.coef_se_[:, 0])
    assert_allclose(model.intercept_se_, expected.intercept_se_)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "separation, expected",
    [
        ("one indicator", [2]),
        ("two indicators", [2, 4]),
        ("difference", [0, 3]),
        ("complete by one", [1]),
        ("complete by three", [0, 1, 4]),
    ],
)
def test_summary_names_the_separating_features(separation, expected, n_classes):
    X, y = make_classification(300, 6, n_classes=n_classes)
    indicator = (y == 1) & (np.arange(300) < 60)
    if separation == "difference":
        X[:, 3] = X[:, 0] + indicator
    elif separation.startswith("complete"):
        y = np.digitize(X[:, expected].sum(axis=1), [-0.5, 0.5][: n_classes - 1])
    else:
        X[:, 2] = indicator
        if separation == "two indicators":
            X[:, 4] = (y == 0) & (np.arange(300) > 250)
    with pytest.warns(fl.SeparationWarning):
        model = fit_unpenalized(X * np.geomspace(1e-3, 1e3, 6), y)
    assert model.is_separable_
    assert model.separating_features_.tolist() == expected
    assert f"separated by {', '.join(f'x{index}' for index in expected)}:" in model.summary()


def test_inference_attributes_survive_save_and_load(tmp_path):
    X, y = make_classification(100, 2, n_classes=3)
    model = fit_unpenalized(X, y, groups=np.arange(100) % 9, cov_type="cluster")
    fl.save(model, tmp_path / "model.fl")
    loaded = fl.load(tmp_path / "model.fl")
    assert loaded.summary() == model.summary()
    assert "separated" not in model.summary()
    for name, value in vars(model).items():
        assert_array_equal(getattr(loaded, name), value)


@pytest.mark.parametrize(
    "parameters, groups, message",
    [
        ({"cov_type": "HC3"}, None, "cov_type must be one of .* got 'HC3'"),
        ({"cov_type": "HC1", "inference": False}, None, "cov_type='HC1' needs inference=True"),
        ({"cov_type": "HC1"}, [1, 2] * 20, "groups needs cov_type='cluster', got cov_type='HC1'"),
        ({}, None, "needs groups"),
        ({}, [1, 2], r"groups must have shape \(40,\)"),
        ({}, ["a"] * 40, "at least 2 clusters"),
        ({}, ["a", np.nan] * 20, r"groups\[1\] = nan"),
        ({}, ["a", None] * 20, r"groups\[1\] = None"),
        ({}, np.tile([1, np.nan], 20), r"groups\[1\] = nan"),
    ],
)
def test_invalid_covariance_argument_is_named(parameters, groups, message):
    model = fl.LogisticRegression(np.inf, inference=True, cov_type="cluster")
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).fit(*make_classification(40, 2), groups=groups)
    assert not hasattr(model, "coef_")


def test_limits_of_inference_are_named():
    X, y = make_classification(40, 2, n_classes=3)
    with pytest.raises(ValueError, match="<= 4096, got 4098"):
        fit_unpenalized(sparse.eye_array(40, 2049, format="csr"), y)
    with pytest.raises(ValueError, match="6 parameters, got a total sample_weight of 1"):
        fit_unpenalized(X, y, 1 / 40, cov_type="HC1")
    with pytest.raises(ValueError, match="confidence_level .* got 95"):
        fit_unpenalized(X, y).get_coefficient_table(95)
    with pytest.raises(ValueError, match="inference=True"):
        fl.LogisticRegression().fit(X, y).get_coefficient_table()
    with pytest.raises(ValueError, match="'HC0' with 3 classes needs X in memory"):
        fit_unpenalized(pytest.importorskip("dask.array").from_array(X), y, cov_type="HC0")
