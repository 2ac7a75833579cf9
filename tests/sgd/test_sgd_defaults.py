"""With default step sizes, each optimizer gets near the optimum and then stops."""

import functools

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from support.stochastic import (
    compute_loss,
    compute_objective,
    draw_labels,
    each_optimizer,
    fit_stream,
    make_counts,
    make_dense,
    make_model,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
each_dataset = pytest.mark.parametrize("kind", ["counts", "tf-idf", "one-hot", "unscaled"])


@functools.cache
def make_dataset(kind, n_rows):
    rng = np.random.default_rng(0)
    if kind == "unscaled":
        X, y = make_dense(n_rows=n_rows, n_columns=12)
        return X * np.geomspace(0.01, 1e4, 12), y
    if kind == "one-hot":
        X = OneHotEncoder().fit_transform(rng.zipf(1.6, (n_rows, 8)) % 40)
    else:
        lengths = rng.lognormal(size=(n_rows, 1))
        X = sparse.csr_array(rng.poisson(lengths * 4 / np.arange(1, 201)) * 1.0)
        X = TfidfTransformer().fit_transform(X) if kind == "tf-idf" else X
    return X, draw_labels(X)


@functools.cache
def fit_exact(kind, n_rows, fit_intercept=True):
    exact = LogisticRegression(fit_intercept=fit_intercept, solver="newton-cholesky", tol=1e-8)
    return exact.fit(*make_dataset(kind, n_rows))


def compute_gap(model, exact, X, y):
    return (
        compute_objective(model, X, y, model.alpha) / compute_objective(exact, X, y, model.alpha)
        - 1
    )


@each_dataset
@each_optimizer
@pytest.mark.parametrize("n_rows, fit_intercept", [(300, False), (5000, True)])
def test_fit_is_near_the_optimum(kind, optimizer, n_rows, fit_intercept):
    X, y = make_dataset(kind, n_rows)
    exact = fit_exact(kind, n_rows, fit_intercept)
    model = fl.LogisticSGD(1 / n_rows, optimizer=optimizer, fit_intercept=fit_intercept)
    model.set_params(random_state=0).fit(X, y)
    assert compute_gap(model, exact, X, y) < 0.01
    assert model.n_iter_ <= 30
    model.set_params(tol=None, max_iter=model.n_iter_).fit(X, y)  # without the exact solver
    assert compute_gap(model, exact, X, y) < 0.02


@each_optimizer
@pytest.mark.parametrize(
    "kind, size",
    [("counts", 20), ("unscaled", 20), ("unscaled", 1000), ("tf-idf", 1000), ("one-hot", 1000)],
)
def test_one_pass_is_near_the_optimum(kind, optimizer, size):
    X, y = make_dataset(kind, 5000)
    model = fit_stream(make_model(alpha=1 / 5000, optimizer=optimizer), X, y, size)
    assert compute_gap(model, fit_exact(kind, 5000), X, y) < (0.15 if optimizer == "sgd" else 0.1)


@each_optimizer
def test_empty_first_row_does_not_harm_a_stream(optimizer):
    X, y = make_dense(n_rows=600, n_columns=300)
    reference = fit_stream(make_model(optimizer=optimizer), X[:300], y[:300], 10)
    model = make_model(optimizer=optimizer).partial_fit(X[:1] * 0, [0])
    fit_stream(model, X[:300], y[:300], 10)
    assert compute_loss(model, X[300:], y[300:]) < 1.2 * compute_loss(reference, X[300:], y[300:])


def test_single_distant_row_keeps_the_model():
    X, y = make_dense(n_rows=5000)
    model = make_model().fit(X, y)
    expected = model.coef_.copy()
    row = X[:1] + 8
    model.partial_fit(row, model.predict(row))
    assert model.coef_ == pytest.approx(expected, abs=0.03)  # one standard error


@each_optimizer
def test_column_scale_grows_a_millionfold(optimizer):
    X, y = make_dense(n_rows=4000)
    X[:1000, 0] *= 1e-6
    model = fit_stream(make_model(optimizer=optimizer, alpha=0), X, y, 100)
    X = X[1000:]
    y = y[1000:]
    assert compute_loss(model, X, y) < 1.02 * compute_loss(make_model().fit(X, y), X, y)


def test_high_initial_loss_is_not_divergence():
    X, y = make_dense(n_rows=5000)
    model = make_model().fit(X, y)
    model.intercept_ = 1000
    assert model.partial_fit(X, y).loss_history_[-1] > 100


@each_optimizer
@pytest.mark.parametrize("kind", ["linear", "fm"])
def test_rows_with_large_norms(kind, optimizer):
    X, y = make_counts(n_rows=3000)
    X = sparse.csr_array(X * np.where(np.arange(3000) % 500, 1, 30)[:, None])
    model = make_model(kind, optimizer=optimizer, max_iter=10).fit(X, y)
    assert compute_loss(model, X, y) < 0.6  # a constant prediction gives 0.69


@each_optimizer
def test_separable_classes_converge(optimizer):
    X, y = load_digits(return_X_y=True)
    model = fl.LogisticSGD(1e-3, optimizer=optimizer, random_state=0).fit(X[::2], y[::2])
    assert model.n_iter_ < 60
    assert model.score(X[1::2], y[1::2]) > 0.94


def make_separable():
    X = np.random.default_rng(0).normal(size=(300, 10))
    return X, (X.sum(axis=1) > 0) * 1


@pytest.mark.parametrize("optimizer", ["ftrl", "adagrad"])
@pytest.mark.parametrize(
    "X, y", [make_separable(), load_iris(return_X_y=True)], ids=["plane", "iris"]
)
def test_small_separable_sets_end_near_the_optimum(optimizer, X, y):
    exact = LogisticRegression(C=1e4 / len(y), solver="newton-cg", tol=1e-8).fit(X, y)
    model = fl.LogisticSGD(1e-4, optimizer=optimizer, random_state=0).fit(X, y)
    assert compute_gap(model, exact, X, y) < 0.01


def test_rare_positives_do_not_stop_training_early():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 10))
    y = (rng.random(20_000) < fl.sigmoid(X[:, :3].sum(axis=1) - 7)) * 1
    exact = LogisticRegression(solver="newton-cholesky", tol=1e-8).fit(X, y)
    assert compute_gap(fl.LogisticSGD(1 / 20_000, random_state=0).fit(X, y), exact, X, y) < 0.005
