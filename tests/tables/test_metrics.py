"""`compute_metrics` and its streaming form, against scikit-learn."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn import metrics as reference

import fastlogit as fl
from fastlogit._functions.metrics import MetricsAccumulator


def make_binary(row_count=3000):
    rng = np.random.default_rng(0)
    z = rng.normal(-1, 1.5, row_count)
    return (rng.random(row_count) < expit(z)).astype(float), z, rng.integers(0, 4, row_count) / 2


def test_binary_metrics_with_ties_and_weights():
    y, z, weight = make_binary()
    z = z.round(1)
    rate = np.average(y, weights=weight)
    loss = reference.log_loss(y, expit(z), sample_weight=weight)
    baseline = reference.log_loss(y, np.full(y.size, rate), sample_weight=weight)
    expected = {
        "log_loss": loss,
        "baseline_log_loss": baseline,
        "normalized_entropy": loss / baseline,
        "auc": reference.roc_auc_score(y, z, sample_weight=weight),
        "accuracy": reference.accuracy_score(y, z > 0, sample_weight=weight),
        "predicted_rate": np.average(expit(z), weights=weight),
        "observed_rate": rate,
        "calibration": np.average(expit(z), weights=weight) / rate,
    }
    two_logits = np.column_stack([np.zeros_like(z), z])
    for labels, logits in (y, z), (2 * y - 1, z), (y > 0, z.tolist()), (y, two_logits):
        assert fl.compute_metrics(labels, logits, sample_weight=weight) == pytest.approx(expected)


def test_soft_label_equals_two_weighted_rows():
    _, z, _ = make_binary(50)
    y = np.linspace(0, 1, 50)
    expected = fl.compute_metrics([1] * 50 + [0] * 50, [*z, *z], sample_weight=[*y, *(1 - y)])
    assert fl.compute_metrics(y, z) == pytest.approx(expected)


def test_multiclass_metrics():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(300, 4))
    y = (Z + rng.gumbel(size=Z.shape)).argmax(axis=1)
    probabilities = softmax(Z, axis=1)
    result = fl.compute_metrics(y, Z)
    assert_allclose(result["log_loss"], reference.log_loss(y, probabilities))
    assert_allclose(result["auc"], reference.roc_auc_score(y, probabilities, multi_class="ovr"))
    assert_allclose(result["accuracy"], (Z.argmax(axis=1) == y).mean())
    assert_allclose(result["calibration"], probabilities.sum(axis=0) / np.bincount(y))


def test_one_class_and_infinite_logits():
    result = fl.compute_metrics([0, 0], [-math.inf, 0.0])
    assert result["log_loss"] == pytest.approx(math.log(2) / 2)
    assert all(math.isnan(result[name]) for name in ("auc", "normalized_entropy", "calibration"))
    result = fl.compute_metrics([0, 1, 0], [-1, math.inf, math.inf], sample_weight=[1, 1, 0])
    assert result["auc"] == 1 and math.isfinite(result["log_loss"])


@pytest.mark.parametrize(
    "y, z, weight, message",
    [
        ([0, 2], [0.0, 0.0], None, r"y\[1\] = 2"),
        ([0, 3], np.zeros((2, 3)), None, r"y\[1\] = 3"),
        ([0, 1], [0.0, math.nan], None, r"z\[1\] = nan"),
        ([0, 1], [0.0], None, "y must have shape"),
        ([0, 1], [[0.0], [0.0]], None, "z must have shape"),
        ([0, 1], [0.0, 0.0], [1, -1], r"sample_weight\[1\] = -1"),
        ([0, 1], [0.0, 0.0], [0, 0], "sample_weight is all zero"),
        ([], [], None, "empty"),
    ],
)
def test_invalid_input_is_rejected(y, z, weight, message):
    with pytest.raises(ValueError, match=message):
        fl.compute_metrics(y, z, sample_weight=weight)


@pytest.mark.parametrize("max_scores, tolerance", [(10_000, 1e-12), (1000, 1e-3)])
def test_stream_matches_arrays(max_scores, tolerance):
    y, z, weight = make_binary()
    accumulator = MetricsAccumulator(2, max_scores)
    for rows in np.array_split(np.arange(y.size), 17):
        accumulator.add_batch(y[rows], z[rows], weight[rows])
    expected = fl.compute_metrics(y, z, sample_weight=weight)
    assert accumulator.compute_metrics() == pytest.approx(expected, rel=tolerance)


def test_calibration_curve_has_bins_of_equal_weight():
    y, z, _ = make_binary()
    accumulator = MetricsAccumulator(2)
    accumulator.add_batch(y, z)
    curve = accumulator.compute_calibration_curve(10)
    bins = z.argsort().reshape(10, -1)
    assert_allclose(curve, [expit(z)[bins].mean(axis=1), y[bins].mean(axis=1), np.full(10, 300)])
