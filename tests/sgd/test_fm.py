"""The factorization machine's logits, gradient and interactions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn.preprocessing import OneHotEncoder
from support.stochastic import (
    compute_loss,
    fit_stream,
    make_counts,
    make_default_model,
    make_dense,
    make_model,
)

import fastlogit as fl


def compute_pairwise_logits(X, intercept, w, V):
    return intercept + X @ w + np.einsum("ni,ij,nj->n", X, np.triu(V @ V.T, 1), X)


@pytest.mark.parametrize("n_factors", [1, 3, 8, 17])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("repeats", [1, 200])  # a small batch, and a large one on threads
def test_logits_and_gradient_against_the_pairwise_sum(n_factors, convert, repeats):
    rng = np.random.default_rng(0)
    n = 40
    d = 7
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.4)
    y = rng.random(n)
    weight = rng.random(n)
    offset = rng.normal(size=n)
    point = rng.normal(size=1 + d + d * n_factors) / 2

    def split_parameters(point):
        return point[0], point[1 : 1 + d], point[1 + d :].reshape(d, n_factors)

    def compute_objective(point):
        z = compute_pairwise_logits(X, *split_parameters(point)) + offset
        _, w, V = split_parameters(point)
        loss = np.average(np.log1p(np.exp(z)) - y * z, weights=weight)
        return loss + 0.1 * (w @ w) / 2 + 0.3 * (V * V).sum() / 2

    model = make_model("fm", n_factors=n_factors, alpha=0.1, factor_alpha=0.3, optimizer="sgd")
    model.set_params(learning_rate=1, batch_size=10**6).partial_fit(X, y, sample_weight=0)
    model.intercept_, model.coef_, model.factors_ = split_parameters(point)
    assert_allclose(
        model.decision_function(convert(X)),
        compute_pairwise_logits(X, *split_parameters(point)),
        1e-12,
    )

    rows = np.tile(np.arange(n), repeats)
    model.partial_fit(convert(X[rows]), y[rows], sample_weight=weight[rows], offset=offset[rows])
    step = point - np.r_[model.intercept_, model.coef_[0], model.factors_.ravel()]
    gradient = [
        compute_objective(point + 1e-30j * axis).imag / 1e-30 for axis in np.eye(point.size)
    ]
    assert_allclose(step, gradient, atol=1e-12)


def test_duplicate_entries_are_summed():
    X, y = make_counts()
    halves = np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr
    split = sparse.csr_array(halves, shape=X.shape)
    expected = make_model("fm").fit(X, y).decision_function(X)
    assert_array_equal(make_model("fm").fit(split, y).decision_function(split), expected)


def test_unseen_column_has_zero_factors():
    X, y = make_dense()
    model = make_model("fm").fit(X * [0, 1, 1, 1, 1, 1], y)
    assert not model.factors_[0].any() and model.factors_[1:].all()


def test_multiclass_labels_are_rejected():
    with pytest.raises(ValueError, match="Only binary"):
        make_model("fm").fit(*make_dense("softmax"))


def test_prediction_rejects_values_too_large_to_square():
    X, y = make_dense()
    with pytest.raises(ValueError, match="too large to square"):
        make_model("fm").fit(X, y).predict_proba(X * 1e200)


def make_interactions(kind, n_rows):
    """Training and held-out rows, whose logits have interactions of rank 3."""
    rng = np.random.default_rng(0)
    n = n_rows + 3000
    X = {
        "two fields": lambda: OneHotEncoder().fit_transform(rng.integers(60, size=(n, 2))),
        "long tails": lambda: OneHotEncoder().fit_transform(rng.zipf(1.5, (n, 8)) % 200),
        "baskets": lambda: sparse.csr_array(rng.random((n, 100)) < 0.06) * 1.0,
        "dense": lambda: rng.normal(size=(n, 12)),
    }[kind]()
    V = rng.normal(size=(X.shape[1], 3))
    squares = X * X if kind == "dense" else X
    pairs = ((X @ V) ** 2 - squares @ V**2).sum(axis=1)
    linear = X @ rng.normal(size=X.shape[1])
    z = 2 * (pairs - pairs.mean()) / pairs.std() + (linear - linear.mean()) / linear.std()
    y = (rng.random(n) < expit(z)) * 1
    if kind == "dense":
        X = (X + 1) * np.geomspace(0.1, 100, 12)
    return (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])


@pytest.mark.parametrize(
    "kind, n_rows, optimizer",
    [
        ("two fields", 6000, "ftrl"),
        ("long tails", 6000, "ftrl"),
        ("baskets", 8000, "ftrl"),
        ("dense", 500, "ftrl"),
        ("two fields", 6000, "sgd"),
        ("long tails", 6000, "adam"),
        ("dense", 5000, "adagrad"),
    ],
)
@pytest.mark.slow
def test_defaults_find_planted_interactions(optimizer, kind, n_rows):
    training, held_out = make_interactions(kind, n_rows)
    linear = fl.LogisticRegression().fit(*training)
    model = fl.FMClassifier(optimizer=optimizer, random_state=0).fit(*training)
    assert compute_loss(model, *held_out) < 0.95 * compute_loss(linear, *held_out)


def test_one_pass_finds_planted_interactions():
    training, held_out = make_interactions("two fields", 30_000)
    linear, model = (
        fit_stream(make_default_model(kind), *training, 500) for kind in ("linear", "fm")
    )
    assert compute_loss(model, *held_out) < 0.85 * compute_loss(linear, *held_out)


@pytest.mark.parametrize("start", ["small fit", "assigned coefficients"])
def test_stream_finds_interactions_after_a_linear_start(start):
    (X, y), held_out = make_interactions("two fields", 30_000)
    linear = fl.LogisticRegression().fit(X, y)
    model = fl.FMClassifier(random_state=0)
    if start == "small fit":
        model.fit(X[:300], y[:300])
    else:
        model.partial_fit(X[:1], y[:1], [0, 1], sample_weight=0)
        model.coef_ = linear.coef_
    fit_stream(model, X, y, 500)
    assert compute_loss(model, *held_out) < 0.9 * compute_loss(linear, *held_out)
