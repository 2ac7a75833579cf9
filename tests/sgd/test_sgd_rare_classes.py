"""The predicted rate of a rare class is within 10% of its rate in the training rows."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.stochastic import (
    ENTRY_POINTS,
    draw_binary_labels,
    draw_class_labels,
    encode_one_hot,
    fit_stream,
    make_default_model,
)

pytestmark = pytest.mark.filterwarnings("error")
each_layout = pytest.mark.parametrize("layout", ["dense", "one-hot"])


@functools.cache
def make_rare_classes(layout, is_multiclass=False, n_rows=40_000):
    """About 0.3% positives, or six classes of which the last three have 0.3% to 2% of the rows."""
    rng = np.random.default_rng(0)
    if layout == "dense":
        X = rng.normal(size=(n_rows, 8))
    else:
        X = encode_one_hot(rng.zipf(1.3, (n_rows, 4)) % 300 + 300 * np.arange(4), 1200)
    logits = X @ rng.normal(size=(X.shape[1], 6))
    logits = 0.6 * (logits - logits.mean(axis=0)) / logits.std(axis=0)
    if is_multiclass:
        return X, draw_class_labels(rng, logits + np.log([50, 30, 17, 2, 0.7, 0.3]))
    return X, draw_binary_labels(rng, logits[:, 0] - 6)


def assert_calibrated(model, X, y):
    assert_allclose(model.predict_proba(X).mean(axis=0), np.bincount(y) / len(y), rtol=0.1)


@each_layout
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.slow
def test_rare_positives(layout, entry_point):
    # A stream favors its latest rows, so it needs more positives to bring their noise under 10%.
    X, y = make_rare_classes(layout, n_rows=30_000 if entry_point.endswith("fit") else 150_000)
    assert_calibrated(ENTRY_POINTS[entry_point](X, y), X, y)


@each_layout
@pytest.mark.parametrize("is_multiclass", [False, True])
@pytest.mark.parametrize("batch_size", [1, 50, "auto", 10**6])
def test_one_pass_at_any_batch_size(layout, is_multiclass, batch_size):
    X, y = make_rare_classes(layout, is_multiclass)
    assert_calibrated(fit_stream(make_default_model(batch_size=batch_size), X, y, len(y)), X, y)


@each_layout
@pytest.mark.parametrize("batch_size", ["auto", 10**6])
@pytest.mark.slow
def test_multiclass_fit(layout, batch_size):
    X, y = make_rare_classes(layout, True)
    assert_calibrated(make_default_model(batch_size=batch_size).fit(X, y), X, y)


@each_layout
@pytest.mark.parametrize("batch_rows", [500, 20_000])
def test_multiclass_stream(layout, batch_rows):
    X, y = make_rare_classes(layout, True, n_rows=150_000)
    assert_calibrated(fit_stream(make_default_model(), X, y, batch_rows, 7), X, y)
