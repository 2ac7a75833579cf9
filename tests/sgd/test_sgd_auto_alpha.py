"""alpha="auto" gives about the held-out loss of the exact fit at its best C."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import normalize
from support.stochastic import (
    compute_loss,
    draw_binary_labels,
    draw_class_labels,
    each_model,
    encode_one_hot,
    fit_stream,
    make_default_model,
    make_dense,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")
TRAINING_ROWS = 6000
BINARY_WORKLOADS = ["weak one-hot", "strong one-hot", "unit-length text", "dense noise"]


def compute_mean_loss(model, splits):
    return np.mean([compute_loss(model.fit(*train), *held_out) for train, held_out in splits])


def compute_best_exact_loss(splits):
    """Doubles C until the mean held-out loss rises."""
    losses = []
    for C in 2.0 ** np.arange(-9, 15):
        losses.append(compute_mean_loss(fl.LogisticRegression(C, tol=1e-4), splits))
        if losses[-1] > 1.01 * min(losses):
            break
    return min(losses)


@functools.cache
def make_workload(name):
    """Training rows, held-out rows and the best loss. The best C ranges from 0.01 to 30."""
    rng = np.random.default_rng(0)
    n_rows = TRAINING_ROWS + 15_000
    if name == "dense noise":
        X = rng.normal(size=(n_rows, 100))
    elif name == "unit-length text":
        words = encode_one_hot(rng.zipf(1.1, (n_rows, 20)) % 1000, 1000)
        words.sum_duplicates()
        X = sparse.csr_array(normalize(words))
    else:
        X = encode_one_hot(rng.zipf(1.2, (n_rows, 6)) % 200 + 200 * np.arange(6), 1200)
    scale = {"weak one-hot": 0.15, "dense noise": 0.04, "unit-length text": 4}.get(name, 1)
    logits = X @ rng.normal(scale=scale, size=(X.shape[1], 4))
    logits -= logits.mean(axis=0)
    if name == "multiclass":
        y = draw_class_labels(rng, logits / 2)
    else:
        y = draw_binary_labels(rng, logits[:, 0] - 1)
    training = X[:TRAINING_ROWS], y[:TRAINING_ROWS]
    held_out = X[TRAINING_ROWS:], y[TRAINING_ROWS:]
    return training, held_out, compute_best_exact_loss([(training, held_out)])


@pytest.mark.parametrize("name", [*BINARY_WORKLOADS, "multiclass"])
def test_fit(name):
    training, held_out, best_loss = make_workload(name)
    assert compute_loss(make_default_model().fit(*training), *held_out) < 1.01 * best_loss


@pytest.mark.parametrize("name", BINARY_WORKLOADS)
@pytest.mark.slow
def test_fm_fit(name):
    training, held_out, best_loss = make_workload(name)
    assert compute_loss(make_default_model("fm").fit(*training), *held_out) < 1.01 * best_loss


@functools.cache
def find_best_one_pass_alpha(name):
    training, held_out, _ = make_workload(name)
    alphas = 4.0 ** np.arange(-3, 6) / TRAINING_ROWS
    models = (make_default_model(alpha=alpha).partial_fit(*training) for alpha in alphas)
    return alphas[np.argmin([compute_loss(model, *held_out) for model in models])]


@pytest.mark.parametrize("name", BINARY_WORKLOADS)
@pytest.mark.parametrize(
    "kind, batch_rows", [("linear", TRAINING_ROWS), ("linear", 100), ("fm", 500)]
)
def test_one_pass(name, kind, batch_rows):
    """One pass cannot reach the exact fit, so the reference is one pass at the best alpha."""
    training, held_out, _ = make_workload(name)
    model = fit_stream(make_default_model(kind), *training, batch_rows)
    tuned = make_default_model(kind, alpha=find_best_one_pass_alpha(name))
    expected = compute_loss(fit_stream(tuned, *training, batch_rows), *held_out)
    assert compute_loss(model, *held_out) < 1.02 * expected


@pytest.mark.parametrize(
    "name, fold_count",
    [
        ("a9a", 1),
        ("criteo_tiny.svm", 3),
        ("heart_scale", 5),
        ("rcv1_1000.svm", 3),
        ("sms_spam.svm", 2),
    ],
)
@pytest.mark.slow
def test_real_data(data_dir, name, fold_count):
    X, y = fl.load_libsvm(data_dir / "sets" / name)
    X = X[:, np.unique(X.indices)]
    y = (y > 0).astype(int)
    is_held_out = np.arange(len(y)) % 5 == np.arange(fold_count)[:, None]
    splits = [((X[~mask], y[~mask]), (X[mask], y[mask])) for mask in is_held_out]
    best_loss = compute_best_exact_loss(splits)
    assert compute_mean_loss(make_default_model(), splits) < 1.01 * best_loss
    if X.nnz < 40 * len(y) and len(y) < 10_000:  # the factors' search takes long on the others
        assert compute_mean_loss(make_default_model("fm"), splits) < 1.01**2 * best_loss


def test_chosen_alpha_reproduces_the_fit():
    X, y = make_workload("strong one-hot")[0]
    model = make_default_model().fit(X, y)
    exact = fl.LogisticRegression(1 / (model.alpha_ * len(y))).fit(X, y)
    assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=0.01)


@each_model
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_numeric_alpha_is_reported_unchanged(kind, method):
    X, y = make_dense(kind)
    model = make_default_model(kind, alpha=0.03).fit(X, y)
    assert getattr(model, method)(X, y).alpha_ == 0.03


def test_summed_penalty_does_not_grow_with_the_stream():
    rng = np.random.default_rng(0)
    X = encode_one_hot(rng.integers(1000, size=(100_000, 2)) + [0, 1000], 2000)
    y = draw_binary_labels(rng, X @ rng.normal(size=2000))
    model = fit_stream(make_default_model(), X, y, 2000)
    assert 0.2 < model.alpha_ * len(y) < 5  # the coefficients' precision is 1


@pytest.mark.parametrize("resampling", ["repeated", "bootstrap"])
def test_duplicate_rows_do_not_leak_into_validation(resampling):
    (X, y), held_out, _ = make_workload("weak one-hot")
    if resampling == "repeated":
        rows = np.arange(2000).repeat(3)
    else:
        rows = np.random.default_rng(0).integers(len(y), size=len(y))
    best_loss = compute_best_exact_loss([((X[rows], y[rows]), held_out)])
    assert compute_loss(make_default_model().fit(X[rows], y[rows]), *held_out) < 1.01 * best_loss


def test_copies_within_one_pass_do_not_remove_the_penalty():
    (X, y), held_out, best_loss = make_workload("weak one-hot")
    rows = np.tile(np.arange(len(y)), 4)
    model = make_default_model().partial_fit(X[rows], y[rows])
    assert compute_loss(model, *held_out) < 1.02 * best_loss


@pytest.mark.parametrize("order", ["sliding window", "random minibatches"])
def test_overlapping_batches_do_not_remove_the_penalty(order):
    (X, y), held_out, best_loss = make_workload("weak one-hot")
    if order == "sliding window":
        batches = [np.arange(max(0, stop - 2000), stop) for stop in range(400, len(y) + 1, 400)]
    else:
        batches = np.random.default_rng(0).integers(len(y), size=(100, 400))
    model = make_default_model()
    for rows in batches:
        model.partial_fit(X[rows], y[rows])
    assert compute_loss(model, *held_out) < 1.05 * best_loss


def test_noise_feature_in_small_units_does_not_remove_the_penalty():
    rng = np.random.default_rng(1)
    *parts, best_loss = make_workload("weak one-hot")
    training, held_out = (
        (sparse.hstack([X, rng.normal(0, 1e-3, (len(y), 1))], format="csr"), y) for X, y in parts
    )
    model = fit_stream(make_default_model(), *training, 500)
    assert compute_loss(model, *held_out) < 1.02 * best_loss
