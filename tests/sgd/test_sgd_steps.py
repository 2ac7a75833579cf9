"""The update rules: their steps, their limit, and the code paths that compute them."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from support.stochastic import (
    compute_objective,
    compute_suboptimality,
    draw_labels,
    each_model,
    each_optimizer,
    get_parameters,
    make_counts,
    make_dense,
    make_model,
)

import fastlogit as fl

LEARNING_RATE = 0.1
ALPHA = 0.02
BATCH_SIZE = 20


def apply_soft_threshold(value, distance):
    return np.sign(value) * np.maximum(abs(value) - distance, 0)


def compute_reference_iterates(optimizer, X, y, l1_ratio=0.0, momentum=0.0, power=0.0):
    """Each iterate of two epochs, with the intercept first."""
    X = np.c_[np.ones(len(y)), X]
    penalty = ALPHA * (np.arange(X.shape[1]) > 0)
    l1 = penalty * l1_ratio
    l2 = penalty * (1 - l1_ratio)
    w, first, second = np.zeros((3, X.shape[1]))
    iterates = []
    for t, rows in enumerate(np.tile(np.arange(len(y)), 2).reshape(-1, BATCH_SIZE), 1):
        total = X[rows].T @ (expit(X[rows] @ w) - y[rows])
        g = total / BATCH_SIZE + l2 * w
        rate = LEARNING_RATE / (1 + (t - 1) / 5) ** power
        if optimizer == "sgd":
            first = momentum * first + g
            w = w - rate * first
        elif optimizer == "adagrad":
            second = second + g**2
            w = w - rate * g / np.sqrt(second)
        elif optimizer == "adam":
            first = 0.9 * first + 0.1 * g
            second = 0.999 * second + 0.001 * g**2
            w = w - rate * first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        else:
            first = first + total - (np.sqrt(second + total**2) - np.sqrt(second)) / rate * w
            second = second + total**2
            w = -apply_soft_threshold(first, t * BATCH_SIZE * l1) / (
                (1 + np.sqrt(second)) / rate + t * BATCH_SIZE * l2
            )
        iterates.append(w)
    return np.array(iterates)


def fit_in_order(optimizer, X, y, **settings):
    fixed = {
        "learning_rate": LEARNING_RATE,
        "batch_size": BATCH_SIZE,
        "shuffle": False,
        "decay_steps": 5,
    }
    return get_parameters(
        make_model(optimizer=optimizer, alpha=ALPHA, max_iter=2, **fixed, **settings).fit(X, y)
    )


@each_optimizer
def test_numeric_rate_matches_the_reference_rule(optimizer):
    X, y = make_dense()
    assert_allclose(
        fit_in_order(optimizer, X, y), compute_reference_iterates(optimizer, X, y)[-1], rtol=1e-8
    )


def test_ftrl_with_an_elastic_net():
    X, y = make_dense()
    expected = compute_reference_iterates("ftrl", X, y, l1_ratio=0.9)[-1]
    assert_allclose(fit_in_order("ftrl", X, y, l1_ratio=0.9), expected, rtol=1e-10)


@pytest.mark.parametrize("schedule, power", [("inverse_sqrt", 0.5), ("inverse", 1)])
def test_momentum_and_schedules(schedule, power):
    X, y = make_dense()
    expected = compute_reference_iterates("sgd", X, y, momentum=0.8, power=power)[-1]
    assert_allclose(fit_in_order("sgd", X, y, momentum=0.8, schedule=schedule), expected, 1e-10)


def test_average_weights_late_steps_more():
    X, y = make_dense()
    iterates = compute_reference_iterates("sgd", X, y)
    step_weights = [np.prod(np.arange(t, t + 6.0)) for t in range(1, len(iterates) + 1)]
    expected = np.average(iterates, axis=0, weights=step_weights)
    assert_allclose(fit_in_order("sgd", X, y, average=True), expected, rtol=1e-10)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_single_row_steps(convert):
    X, y = make_counts(n_rows=50)
    X = X.toarray()
    y = 2 * y - 1
    w = np.zeros(X.shape[1])
    for x, sign in zip(X, y, strict=True):
        w = w + LEARNING_RATE * expit(-sign * (x @ w)) * sign * x
    model = make_model(
        optimizer="sgd", learning_rate=LEARNING_RATE, batch_size=1, alpha=0, max_iter=1
    )
    model.set_params(fit_intercept=False, shuffle=False).fit(convert(X), y)
    assert_allclose(model.coef_[0], w, rtol=1e-12)
    assert model.intercept_ == 0


def test_multinomial_steps_on_all_rows():
    X, y = make_dense("softmax")
    weight = np.linspace(0.1, 3, len(y))
    ones = np.c_[np.ones(len(y)), X]
    W = np.zeros((ones.shape[1], 3))
    for _ in range(3):
        W -= (
            LEARNING_RATE
            * ones.T
            * weight
            @ (softmax(ones @ W, axis=1) - np.eye(3)[y])
            / weight.sum()
        )
    model = make_model(optimizer="sgd", learning_rate=LEARNING_RATE, batch_size=10**9, alpha=0).fit(
        X, y, weight
    )
    assert_allclose(np.c_[model.intercept_, model.coef_], W.T, rtol=1e-10)
    assert_allclose(model.predict_proba(X), softmax(ones @ W, axis=1), rtol=1e-10)
    assert model.loss_history_[0] == pytest.approx(np.log(3))


@functools.cache
def fit_exact(kind, l1_ratio, alpha):
    X, y = make_counts(kind)
    exact = LogisticRegression(C=1 / alpha / len(y), l1_ratio=l1_ratio, solver="saga", tol=1e-7)
    if exact.get_params().get("penalty") == "l2":  # before scikit-learn 1.8
        exact.set_params(penalty="elasticnet")
    return exact.set_params(max_iter=10_000, random_state=0).fit(X.toarray(), y)


@each_optimizer
@pytest.mark.parametrize(
    "kind, batch_size, l1_ratio", [("linear", 1, 0), ("linear", 40, 1), ("softmax", 8, 0.5)]
)
@pytest.mark.slow
def test_rare_columns_reach_the_exact_optimum(optimizer, l1_ratio, kind, batch_size):
    X, y = make_counts(kind)
    alpha = 0.004

    exact = fit_exact(kind, l1_ratio, alpha)
    model = make_model(alpha=alpha, l1_ratio=l1_ratio, optimizer=optimizer, batch_size=batch_size)
    model.set_params(max_iter=300).fit(X, y)
    minimum = compute_objective(exact, X, y, alpha, l1_ratio)
    assert compute_objective(model, X, y, alpha, l1_ratio) == pytest.approx(minimum, rel=5e-4)
    assert_allclose(model.coef_, exact.coef_, atol=0.15)
    zeros = exact.coef_ == 0
    assert zeros.mean() > 0.4 * l1_ratio
    assert (zeros != (model.coef_ == 0)).mean() <= 0.05


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_multiclass_l1_removes_a_shift_shared_by_all_classes(seed):
    """The loss is flat along it, so only the penalty can remove it."""
    X = make_counts(seed=seed)[0]
    y = draw_labels(X, "softmax", seed)
    model = make_model(alpha=0.004, l1_ratio=1, max_iter=100).fit(X, y)
    assert compute_suboptimality(model, X, y) < 5e-4


@each_optimizer
def test_numeric_rate_reaches_the_exact_optimum(optimizer):
    X, y = make_counts()
    exact = fit_exact("linear", 0.5, 0.004)
    settings = {"sgd": {"momentum": 0.5, "schedule": "inverse"}, "adam": {"schedule": "inverse"}}
    model = make_model(
        alpha=0.004, l1_ratio=0.5, optimizer=optimizer, **settings.get(optimizer, {})
    )
    rate = 0.03 if optimizer == "adam" else 0.3
    model.set_params(learning_rate=rate, batch_size=8, max_iter=600).fit(X, y)
    assert_allclose(model.coef_, exact.coef_, atol=0.04)


@each_optimizer
def test_two_by_two_table(optimizer):
    X = np.repeat([[0.0], [1.0]], 4, axis=0)
    y = [1, 0, 0, 0, 1, 1, 1, 0]
    model = make_model(alpha=0, optimizer=optimizer, max_iter=500).fit(X, y)
    assert_allclose(get_parameters(model), [-np.log(3), 2 * np.log(3)], atol=1e-3)


@each_model
@pytest.mark.parametrize("convert", [sparse.csr_array, lambda X: X.toarray().astype(np.float32)])
def test_large_and_small_batches_take_the_same_steps(backend, kind, convert):
    """Repeating each row of a batch keeps its mean gradient, and selects the backend's kernels."""
    X, y = make_counts(kind, n_rows=96, n_columns=20)
    arguments = {"sample_weight": 1 + np.arange(len(y)) % 4}
    if kind != "softmax":
        arguments["offset"] = np.linspace(-1, 1, len(y))
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "alpha": 0.01, "l1_ratio": 0.5}
    if kind == "fm":
        settings["factor_alpha"] = 0.01
    models = []
    for repeat_count in 1, 1000:
        rows = np.arange(len(y)).repeat(repeat_count)
        model = make_model(kind, batch_size=32 * repeat_count, shuffle=False, **settings)
        repeated = {name: values[rows] for name, values in arguments.items()}
        models.append(model.fit(convert(X[rows]), y[rows], **repeated))
    assert_allclose(*map(get_parameters, models), atol=1e-9)
    assert_allclose(models[0].loss_history_, models[1].loss_history_, rtol=1e-9)


def split_entries(X):
    halves = np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr
    return sparse.csr_array(halves, shape=X.shape)


@each_optimizer
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("convert", [split_entries, lambda X: X.toarray().astype(np.float32)])
def test_single_row_steps_are_independent_of_the_format(optimizer, fit_intercept, convert):
    X, y = make_counts()
    arguments = {"sample_weight": np.arange(len(y)) % 4, "offset": np.linspace(-1, 1, len(y))}
    model = make_model(optimizer=optimizer, batch_size=1, learning_rate=0.05, alpha=1e-3)
    model.set_params(l1_ratio=0.5, fit_intercept=fit_intercept)
    expected = get_parameters(model.fit(X, y, **arguments))
    expected_losses = model.loss_history_
    assert_allclose(get_parameters(model.fit(convert(X), y, **arguments)), expected, atol=1e-9)
    assert_allclose(model.loss_history_, expected_losses, rtol=1e-10)


@each_model
def test_threaded_steps_are_deterministic_and_match_the_reference(backend, kind):
    X, y = make_counts(kind, n_rows=40_000)
    model = make_model(kind, alpha=1e-4, batch_size=20_000, max_iter=2)
    if kind == "fm":
        model.set_params(factor_alpha=1e-3)
    first = get_parameters(model.fit(X, y))
    assert_array_equal(get_parameters(model.fit(X, y)), first)
    with fl.config_context(backend="numpy", threads=1):
        assert_allclose(get_parameters(model.fit(X, y)), first, atol=1e-8)
    assert abs(get_parameters(model.set_params(random_state=1).fit(X, y)) - first).max() > 1e-4
