"""Ill-conditioned features: outliers, sentinels, large means and strong correlations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from support.stochastic import (
    compute_loss,
    compute_suboptimality,
    draw_binary_labels,
    draw_class_labels,
    draw_labels,
    each_entry_point,
    each_model,
    each_optimizer,
    fit_stream,
    get_parameters,
    make_counts,
    make_default_model,
    make_dense,
    make_model,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")
each_format = pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
N_ROWS = 2000
STREAM_ROWS = 10_000


def make_gaussian(n_rows=STREAM_ROWS):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 4))
    return X, draw_binary_labels(rng, X @ [0.9, -0.7, 1.1, 0.3])


def make_outliers(index=0, value=99999, kind="linear"):
    X, y = make_dense(kind, N_ROWS)
    X[index] = value
    return X, y


def make_log_normal():
    X = np.exp(3 * make_dense(n_rows=N_ROWS)[0])
    return X, draw_binary_labels(np.random.default_rng(1), X @ [1, -1, 0.5, -0.5, 0.3, 0])


def make_sparse_outliers(index):
    X, y = make_counts(n_rows=N_ROWS, n_columns=12)
    X = X.toarray()
    X[index] = 99999
    return sparse.csr_array(X), y


def assert_near_exact_fit(model, X, y, rows=slice(None)):
    """The loss on `rows` is within 2% of that of the exact fit on all rows."""
    expected = compute_loss(fl.LogisticRegression().fit(X, y), X[rows], y[rows])
    assert compute_loss(model, X[rows], y[rows]) < 1.02 * expected


OUTLIER_CASES = {
    "row": make_outliers(),
    "entry": make_outliers((0, 2)),
    "negative entry": make_outliers((0, 2), -99999),
    "1% of a column": make_outliers(np.s_[::100, 2], -999),
    "1% of three columns": make_outliers(np.s_[::100, :3], -999),
    "half of three columns": make_outliers(np.s_[::2, :3], -999),
    "log-normal": make_log_normal(),
    "sparse row": make_sparse_outliers(0),
    "sparse entry": make_sparse_outliers((0, 0)),
}


@pytest.mark.parametrize("case", OUTLIER_CASES)
def test_fit_reaches_the_optimum_despite_outliers(case):
    X, y = OUTLIER_CASES[case]
    assert compute_suboptimality(make_default_model(alpha=1e-4).fit(X, y), X, y) < 1e-4


@each_entry_point
@pytest.mark.parametrize(
    "row, columns, value",
    [(0, slice(None), 99999), (5200, 2, -1e7), (STREAM_ROWS - 1, 0, 2**31 - 1)],
    ids=["first row", "middle entry", "last entry"],
)
def test_single_outlier(train, row, columns, value):
    X, y = make_gaussian()
    X[row, columns] = value
    assert_near_exact_fit(train(X, y), X, y, np.arange(len(y)) != row)


@each_entry_point
@pytest.mark.parametrize("fraction", [0.002, 0.05])
def test_repeated_sentinel(train, fraction):
    X, y = make_gaussian()
    X[np.random.default_rng(1).random(len(y)) < fraction, 2] = -999
    assert_near_exact_fit(train(X, y), X, y)


@each_entry_point
def test_fill_value_is_rejected(train):
    X, y = make_gaussian(2000)
    X[1234, 1] = 1e20
    with pytest.raises(ValueError, match=r"1e\+20"):
        train(X, y)


@each_entry_point
def test_start_and_end_times(train):
    rng = np.random.default_rng(0)
    start = 1.6e9 + rng.uniform(0, 1e7, STREAM_ROWS)
    duration = rng.gamma(2, 200, STREAM_ROWS)
    X = np.c_[start, start + duration]
    y = draw_binary_labels(rng, 2 - duration / 200)
    assert_near_exact_fit(train(X, y), X, y)


@each_entry_point
def test_year_and_year_squared(train):
    rng = np.random.default_rng(0)
    year = rng.integers(1980, 2025, STREAM_ROWS).astype(float)
    X = np.c_[year, year**2]
    y = draw_binary_labels(rng, 1 - ((year - 2000) / 12) ** 2)
    expected = compute_loss(fl.LogisticRegression(np.inf).fit(X, y), X, y)
    assert compute_loss(train(X, y), X, y) < 1.02 * expected


@each_entry_point
def test_large_mean_in_a_sparse_matrix(train):
    X, y = make_gaussian()
    X = sparse.csr_array(X * [1, 15, 5, 1e-2] + [0, 170, 2010, 37])
    assert_near_exact_fit(train(X, y), X, y)


@pytest.mark.parametrize("kind", ["linear", "fm"])
@pytest.mark.slow
def test_large_mean_in_a_stream_of_single_rows(kind):
    X, y = make_gaussian(1000)
    X[:, 2] = 5 * X[:, 2] + 2010
    assert_near_exact_fit(fit_stream(make_default_model(kind), X, y, 1), X, y)


@each_format
@pytest.mark.parametrize("kind", ["linear", "fm"])
@pytest.mark.parametrize("is_widened", [False, True])
def test_late_feature_with_a_large_mean(convert, kind, is_widened):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 3))
    early = slice(10_000)
    late = slice(10_000, None)
    X[early, 2] = 0
    y = draw_binary_labels(rng, X @ [0.8, -0.5, 1.5])
    X[late, 2] = 12 * X[late, 2] + 250
    model = fit_stream(
        make_default_model(kind), convert(X[early, : 2 if is_widened else 3]), y[early], 1000
    )
    fit_stream(model.widen(3), convert(X[late]), y[late], 1000)
    assert_near_exact_fit(model, X[late], y[late])


@pytest.mark.parametrize("mean, convert", [(10, sparse.csr_array), (1e4, np.asarray)])
def test_large_means_without_an_intercept(mean, convert):
    X, y = make_dense(n_rows=N_ROWS)
    X += mean
    model = make_default_model(alpha=1e-4, fit_intercept=False).fit(convert(X), y)
    assert compute_suboptimality(model, X, y) < 1e-4
    assert model.intercept_ == 0


def test_column_of_ones_replaces_the_intercept_in_fixed_epochs():
    X, y = make_dense(n_rows=N_ROWS)
    X = np.c_[np.ones(N_ROWS), X + 100]
    model = make_model(alpha=1e-8, fit_intercept=False, max_iter=5).fit(X, y)
    assert compute_suboptimality(model, X, y) < 0.01


def make_correlated_table(n_rows, n_columns, n_classes):
    """Smooth, positive and nearly collinear features, like a spectrum's."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(n_rows, 6))
    basis = np.cos(np.outer(np.arange(6), np.linspace(0, 3, n_columns)))
    X = 5 + latent @ basis + 0.02 * rng.normal(size=(n_rows, n_columns))
    return X, draw_class_labels(rng, latent @ rng.normal(size=(6, n_classes)))


SMALL_TABLES = {
    "binary": make_correlated_table(150, 40, 2),
    "multiclass": make_correlated_table(500, 80, 7),
    "wide": make_correlated_table(60, 200, 4),
    "iris": load_iris(return_X_y=True),
    "wine": load_wine(return_X_y=True),
    "breast cancer": load_breast_cancer(return_X_y=True),
    "digits": tuple(array[:500] for array in load_digits(return_X_y=True)),
}


@pytest.mark.parametrize("name", SMALL_TABLES)
@pytest.mark.parametrize("alpha", ["auto", 1e-4])
def test_small_table_ends_within_one_percent_of_the_minimum(name, alpha):
    X, y = SMALL_TABLES[name]
    assert compute_suboptimality(make_default_model(alpha=alpha).fit(X, y), X, y) < 0.01


@pytest.mark.parametrize("name", ["segment", "hypothyroid"])
def test_real_table_ends_within_one_percent_of_the_minimum(data_dir, name):
    table = np.load(data_dir / "tables" / f"{name}.npz")
    X = table["X"]
    y = np.unique(table["y"], return_inverse=True)[1]
    assert compute_suboptimality(make_default_model(alpha=1e-4).fit(X, y), X, y) < 0.01


@pytest.mark.parametrize("n_columns", [200, 2000])
@pytest.mark.slow
def test_epoch_count_does_not_grow_with_the_dense_column_count(n_columns):
    """With tol=None, as the exact solver would hide slow steps."""
    X = np.random.default_rng(0).standard_normal((10_000, n_columns), np.float32)
    y = draw_labels(X)
    model = make_model(alpha=1e-3, max_iter=15).fit(X, y)
    assert compute_suboptimality(model, X, y) < 0.01


@each_entry_point
def test_matrix_of_ones_gives_the_class_rate_and_no_warning(train):
    X = np.ones((2000, 5))
    y = (np.arange(2000) % 4 == 0).astype(int)
    assert_allclose(train(X, y).predict_proba(X)[:, 1], 0.25, atol=0.01)


@pytest.mark.parametrize("kind", ["linear", "softmax"])
def test_fit_minimizes_the_objective_of_logistic_regression(kind):
    X, y = make_outliers(kind=kind)
    rng = np.random.default_rng(0)
    weight = np.r_[1, rng.integers(5, size=N_ROWS - 1)]
    extra = {"offset": rng.normal(size=N_ROWS)} if kind == "linear" else {}
    settings = {"l1_ratio": 0.5, "class_weight": {1: 2}}
    model = make_default_model(alpha=0.02, **settings).fit(X, y, weight, **extra)
    exact = fl.LogisticRegression(1 / (0.02 * weight @ np.where(y == 1, 2, 1)), **settings)
    exact.fit(X, y, weight, **extra)
    assert_allclose(model.predict_proba(X[1:]), exact.predict_proba(X[1:]), atol=0.003)


def test_training_resumes_from_the_optimum(tmp_path):
    X, y = make_outliers()
    model = make_default_model().fit(X, y)
    expected = compute_loss(model, X[1:], y[1:])
    fl.save(model, tmp_path / "model.fl")
    loaded = fl.load(tmp_path / "model.fl")
    for resumed in model, loaded:
        assert compute_loss(resumed.partial_fit(X[1:], y[1:]), X[1:], y[1:]) < 1.01 * expected
    assert_array_equal(get_parameters(loaded), get_parameters(model))


def test_validation_data_chooses_between_the_optimum_and_the_best_epoch():
    X, y = make_dense(n_rows=N_ROWS)
    model = make_default_model(alpha=1e-8).fit(X, y, validation_data=(X, y))
    assert compute_loss(model, X, y) < min(model.validation_history_)
    model.fit(X, y, validation_data=(X, 1 - y))
    assert compute_loss(model, X, 1 - y) == pytest.approx(min(model.validation_history_))


def test_callback_that_stops_or_edits_disables_the_exact_solver():
    X, y = make_outliers()
    model = make_default_model(alpha=1e-4)
    expected = make_model(alpha=1e-4, max_iter=1).fit(X, y).coef_
    assert_array_equal(model.fit(X, y, callback=lambda _: True).coef_, expected)
    assert model.fit(X, y, callback=lambda shown: shown.coef_[0, :1].fill(0)).coef_[0, 0] == 0


@each_format
@each_optimizer
def test_mean_of_a_column_with_a_small_variance_has_no_effect(optimizer, convert):
    X, y = make_dense(n_rows=N_ROWS)
    rare = X[:, 0] * (X[:, 0] > 3)
    X = np.c_[rare, X[:, 1:] * 500, np.full(N_ROWS, 0.1)]
    shifted = X + 1.7e9 * (np.arange(7) == 2)  # an hour of Unix times
    for train in fl.LogisticSGD.fit, lambda model, X, y: fit_stream(model, X, y, 250):
        expected = train(make_model(optimizer=optimizer), convert(X), y).predict_proba(X)
        model = train(make_model(optimizer=optimizer), convert(shifted), y)
        assert_allclose(model.predict_proba(shifted), expected, atol=0.01)


def test_row_at_the_mean_keeps_the_coefficients():
    X, y = make_dense(n_rows=N_ROWS)
    X += 1e4
    model = make_model().fit(X, y)
    expected = model.coef_.copy()
    model.partial_fit(X.mean(axis=0, keepdims=True), [1])
    assert_allclose(model.coef_, expected, atol=0.01)


@each_model
def test_rounding_error_is_not_a_signal(kind):
    X, y = make_dense(kind, N_ROWS)
    model = make_model(kind, alpha=0).fit(np.c_[X, np.where(y, 0.1 + 0.2, 0.3)], y)
    assert abs(model.coef_[:, -1]).max() < 1e-3
