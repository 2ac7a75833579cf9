"""Seeded data and helpers for the tests of LogisticSGD and FMClassifier."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import sparse

import fastlogit as fl

each_optimizer = pytest.mark.parametrize("optimizer", ["ftrl", "adagrad", "adam", "sgd"])
each_model = pytest.mark.parametrize("kind", ["linear", "softmax", "fm"])


def make_default_model(kind="linear", **settings):
    estimator = fl.FMClassifier if kind == "fm" else fl.LogisticSGD
    return estimator(**{"random_state": 0, **settings})


def make_model(kind="linear", **settings):
    """A model with fixed penalties and epochs, which runs no search and no exact solver."""
    penalties = {"alpha": 1e-3} | ({"factor_alpha": 0.02} if kind == "fm" else {})
    return make_default_model(kind, **{"max_iter": 3, "tol": None, **penalties, **settings})


def draw_binary_labels(rng, logits):
    return (rng.logistic(size=len(logits)) < logits).astype(int)


def draw_class_labels(rng, logits):
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def draw_labels(X, kind="linear", seed=0):
    """Labels from a random linear model of X."""
    rng = np.random.default_rng(seed)
    logits = X @ rng.normal(size=(X.shape[1], 3 if kind == "softmax" else 2))
    logits = logits - logits.mean(axis=0)
    return draw_class_labels(rng, 1.5 * logits / logits.std())


def make_dense(kind="linear", n_rows=240, n_columns=6, seed=0):
    X = np.random.default_rng(seed).normal(0.5, size=(n_rows, n_columns))
    return X, draw_labels(X, kind)


def make_counts(kind="linear", n_rows=400, n_columns=60, seed=0):
    """Columns from the most frequent down to some that appear once or never."""
    rates = 1.5 / np.arange(1, n_columns + 1) ** 1.5
    X = np.random.default_rng(seed).poisson(rates, (n_rows, n_columns))
    return sparse.csr_array(X * 1.0), draw_labels(X, kind)


def encode_one_hot(indices, n_columns):
    """Each row of `indices` has the columns that are 1."""
    indptr = np.arange(len(indices) + 1) * indices.shape[1]
    arrays = np.ones(indices.size), indices.ravel(), indptr
    return sparse.csr_array(arrays, shape=(len(indices), n_columns))


def pad_columns(X, n_columns):
    return sparse.csr_array((X.data, X.indices, X.indptr), shape=(X.shape[0], n_columns))


def get_parameters(model):
    parts = model.intercept_, model.coef_, getattr(model, "factors_", [])
    return np.concatenate([np.ravel(part) for part in parts])


def compute_loss(model, X, y):
    with np.errstate(divide="ignore"):  # scikit-learn rounds a wrong class's probability to 0
        return -model.predict_log_proba(X)[np.arange(len(y)), y].mean()


def compute_objective(model, X, y, alpha, l1_ratio=0.0):
    penalty = l1_ratio * abs(model.coef_).sum() + (1 - l1_ratio) * (model.coef_**2).sum() / 2
    return compute_loss(model, X, y) + alpha * penalty


def compute_suboptimality(model, X, y):
    """The relative excess of a linear model's objective over its minimum."""
    settings = {"l1_ratio": model.l1_ratio, "fit_intercept": model.fit_intercept}
    exact = fl.LogisticRegression(1 / (model.alpha_ * len(y)), **settings).fit(X, y)
    minimum = compute_objective(exact, X, y, model.alpha_, model.l1_ratio)
    return compute_objective(model, X, y, model.alpha_, model.l1_ratio) / minimum - 1


def fit_stream(model, X, y, batch_rows, first_batch_rows=None):
    classes = np.unique(y)
    bounds = [0, *range(first_batch_rows or batch_rows, len(y), batch_rows), len(y)]
    for start, stop in pairwise(bounds):
        model.partial_fit(X[start:stop], y[start:stop], classes=classes)
    return model


def fit_after_single_rows(model, X, y):
    """The first 300 rows come one at a time, and the rest in batches of 500."""
    classes = np.unique(y)
    for row in range(300):
        model.partial_fit(X[row : row + 1], y[row : row + 1], classes=classes)
    return fit_stream(model, X[300:], y[300:], 500)


# Each trains on (X, y) with default settings.
ENTRY_POINTS = {
    "fit": lambda X, y: make_default_model().fit(X, y),
    "one_pass": lambda X, y: fit_stream(make_default_model(), X, y, len(y)),
    "short_first_batch": lambda X, y: fit_stream(make_default_model(), X, y, 500, 7),
    "single_rows_first": lambda X, y: fit_after_single_rows(make_default_model(), X, y),
    "fm_fit": lambda X, y: make_default_model("fm").fit(X, y),
    "fm_stream": lambda X, y: fit_stream(make_default_model("fm"), X, y, 500, 7),
}
each_entry_point = pytest.mark.parametrize("train", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
