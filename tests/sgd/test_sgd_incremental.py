"""Updates of a trained model keep what it has learned, and forget only as `half_life` says."""

import copy
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.stochastic import (
    compute_loss,
    draw_binary_labels,
    each_optimizer,
    encode_one_hot,
    fit_stream,
    make_default_model,
    make_dense,
    make_model,
)

import fastlogit as fl

pytestmark = pytest.mark.filterwarnings("error")
each_binary_model = pytest.mark.parametrize("kind", ["linear", "fm"])
DAY_COUNT = 60


@functools.cache
def make_daily_logs():
    """Users persist. Each campaign runs for 8 days, and no effect changes."""
    rng = np.random.default_rng(0)
    coef = 0.7 * rng.normal(size=400 + 20 * (DAY_COUNT + 8))
    logs = []
    for day in range(DAY_COUNT + 1):
        n_rows = 3000 if day < DAY_COUNT else 30_000
        first_campaign = 400 + 20 * day
        indices = rng.integers([0, first_campaign], [400, first_campaign + 160], (n_rows, 2))
        X = encode_one_hot(indices, coef.size)
        logs.append((X, draw_binary_labels(rng, X @ coef - 2)))
    return logs[:-1], logs[-1]


def fit_days(model, days):
    for X, y in days:
        model.partial_fit(X, y)
    return model


@each_binary_model
def test_nightly_updates_beat_an_exact_fit_on_the_last_day(kind):
    days, next_day = make_daily_logs()
    expected = compute_loss(fl.LogisticRegression(0.5).fit(*days[-1]), *next_day)
    assert compute_loss(fit_days(make_default_model(kind), days), *next_day) < 0.99 * expected


@pytest.mark.slow
def test_nightly_updates_match_vowpal_wabbit():
    vowpalwabbit = pytest.importorskip("vowpalwabbit")
    days, next_day = make_daily_logs()

    def format_rows(X, y):
        pairs = zip(y.tolist(), X.indices.reshape(-1, 2).tolist(), strict=True)
        return [f"{2 * label - 1} | {user} {campaign}" for label, (user, campaign) in pairs]

    workspace = vowpalwabbit.Workspace(loss_function="logistic", quiet=True)
    for day in days:
        for line in format_rows(*day):
            workspace.learn(line)
    logits = [workspace.predict(line) for line in format_rows(*next_day)]
    workspace.finish()
    expected = fl.logistic_loss(next_day[1], logits)
    # The margin is the sampling noise of the difference between two equally good models.
    assert compute_loss(fit_days(make_default_model(), days), *next_day) < 1.002 * expected


def make_drifting(layout):
    """The coefficients are replaced after 30,000 rows. The held-out rows follow the new ones."""
    rng = np.random.default_rng(0)
    if layout == "dense":
        X = rng.normal(size=(65_000, 8)) / 2
    else:
        X = encode_one_hot(rng.integers(150, size=(65_000, 2)) + [0, 150], 300)
    old_logits, new_logits = (X @ rng.normal(size=(X.shape[1], 2))).T
    y = draw_binary_labels(rng, np.where(np.arange(65_000) < 30_000, old_logits, new_logits))
    return (X[:60_000], y[:60_000]), (X[60_000:], y[60_000:])


@each_binary_model
@pytest.mark.parametrize("layout", ["dense", "one-hot"])
@pytest.mark.parametrize("batch_rows", [None, 1000, 60_000], ids=["fit", "stream", "one pass"])
def test_half_life_follows_drift(kind, layout, batch_rows):
    (X, y), held_out = make_drifting(layout)
    model = make_default_model(kind, half_life=5000)
    model = model.fit(X, y) if batch_rows is None else fit_stream(model, X, y, batch_rows)
    recency = 0.5 ** (np.arange(len(y))[::-1] / 5000)
    expected = compute_loss(fl.LogisticRegression().fit(X, y, recency), *held_out)
    assert compute_loss(model, *held_out) < 1.02 * expected
    assert expected < 0.95 * compute_loss(fl.LogisticRegression().fit(X, y), *held_out)


@pytest.mark.parametrize("batch_rows", [100, 2000])
def test_half_life_counts_rows(batch_rows):
    """One half-life after a small change of the rate, the prediction has moved half way."""
    X = np.zeros((24_000, 1))
    rates = np.where(np.arange(24_000) < 20_000, 0.45, 0.55)
    model = make_default_model(half_life=4000)
    for start in range(0, len(X), batch_rows):
        model.partial_fit(X[:batch_rows], rates[start : start + batch_rows])
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(0.5, abs=0.015)


@functools.cache
def make_clicks():
    """Training rows, a small update, and held-out rows."""
    rng = np.random.default_rng(0)
    X = encode_one_hot(rng.integers([0, 20, 520], [20, 520, 1020], (82_000, 3)), 1020)
    y = draw_binary_labels(rng, X @ rng.normal(size=1020) - 2)
    return [(X[rows], y[rows]) for rows in np.split(np.arange(82_000), [60_000, 62_000])]


@each_binary_model
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    "change",
    [{"alpha": 2.02e-5}, {"alpha": "auto"}, {"l1_ratio": 0.01}, {"optimizer": "adagrad"}],
    ids=str,
)
def test_changed_setting_keeps_the_model(kind, method, change):
    training, update, held_out = make_clicks()
    model = getattr(make_model(kind, alpha=2e-5, max_iter=2), method)(*training)
    expected = compute_loss(copy.deepcopy(model).partial_fit(*update), *held_out)
    model.set_params(**change).partial_fit(*update)
    assert compute_loss(model, *held_out) < 1.005 * expected


def initialize_from(model, exact, X, y):
    model.partial_fit(X[:1], y[:1], exact.classes_, sample_weight=0)
    model.coef_ = exact.coef_
    model.intercept_ = exact.intercept_
    return model


@each_binary_model
@each_optimizer
@pytest.mark.parametrize("batch_rows", [20, 2000])
def test_update_keeps_the_coefficients_of_an_exact_fit(kind, optimizer, batch_rows):
    training, update, held_out = make_clicks()
    exact = fl.LogisticRegression().fit(*training)
    model = initialize_from(make_default_model(kind, optimizer=optimizer), exact, *update)
    fit_stream(model, *update, batch_rows)
    assert compute_loss(model, *held_out) < 1.01 * compute_loss(exact, *held_out)


@functools.cache
def compute_stream_loss(n_rows, alpha="auto"):
    """Of a new model after one pass over the first training rows."""
    (X, y), _, held_out = make_clicks()
    model = fit_stream(make_default_model(alpha=alpha), X[:n_rows], y[:n_rows], 500)
    return compute_loss(model, *held_out)


@pytest.mark.parametrize("scale, n_rows", [(0.01, 4000), (1, 60_000)])
def test_stream_overrides_random_initial_coefficients(scale, n_rows):
    (X, y), _, held_out = make_clicks()
    model = make_default_model().partial_fit(X[:1], y[:1], [0, 1], sample_weight=0)
    model.coef_ = np.random.default_rng(1).normal(0, scale, X.shape[1])
    fit_stream(model, X[:n_rows], y[:n_rows], 500)
    assert compute_loss(model, *held_out) < 1.02 * compute_stream_loss(n_rows)


def test_stream_corrects_an_edited_intercept():
    (X, y), _, _ = make_clicks()
    model = make_default_model().fit(X[:20_000], y[:20_000])
    model.intercept_ += 5
    fit_stream(model, X[20_000:40_000], y[20_000:40_000], 500)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.1)


def test_lowered_alpha_takes_effect():
    (X, y), update, held_out = make_clicks()
    model = make_default_model(alpha=0.1).partial_fit(*update).set_params(alpha=2e-5)
    fit_stream(model, X, y, 500)
    assert compute_loss(model, *held_out) < 1.02 * compute_stream_loss(len(y), 2e-5)


def test_warm_single_epochs_on_chunks_accumulate():
    (X, y), _, held_out = make_clicks()
    model = make_model(alpha="auto", warm_start=True, max_iter=1)
    for rows in np.split(np.arange(20_000), 10):
        model.fit(X[rows], y[rows])
    assert compute_loss(model, *held_out) < 1.02 * compute_stream_loss(20_000)


def test_repeated_rows_with_larger_weights():
    (X, y), _, held_out = make_clicks()
    model = make_default_model().partial_fit(X[:500], y[:500], sample_weight=1e-3)
    fit_stream(model, X[:4000], y[:4000], 500)
    assert compute_loss(model, *held_out) < 1.02 * compute_stream_loss(4000)


@pytest.mark.slow
def test_first_single_rows_are_about_as_good_as_one_batch():
    losses = []
    for seed in range(10):
        X, y = make_dense(n_rows=1000, seed=seed)
        single = make_default_model()
        for row in range(40):
            single.partial_fit(X[row : row + 1], y[row : row + 1], [0, 1])
        batch = make_default_model().partial_fit(X[:40], y[:40])
        losses.append([compute_loss(model, X[40:], y[40:]) for model in (single, batch)])
    single_loss, batch_loss = np.mean(losses, axis=0)
    assert single_loss < 1.15 * batch_loss


@each_binary_model
@pytest.mark.parametrize("batch_rows", [500, 3000])
def test_repeated_partial_fit_epochs_do_not_overfit(kind, batch_rows):
    (X, y), _, held_out = make_clicks()
    X = X[:3000]
    y = y[:3000]
    model = make_default_model(kind)
    for _ in range(20):
        fit_stream(model, X, y, batch_rows)
    expected = compute_loss(make_default_model().fit(X, y), *held_out)
    assert compute_loss(model, *held_out) < 1.03 * expected


def test_repeated_partial_fit_epochs_reach_the_optimum_of_a_numeric_alpha():
    X, y = make_clicks()[1]
    model = make_default_model(alpha=1e-3)
    for _ in range(30):
        fit_stream(model, X, y, 500)
    exact = fl.LogisticRegression(1 / (1e-3 * len(y))).fit(X, y)
    assert_allclose(model.predict_proba(X), exact.predict_proba(X), atol=0.03)
