"""Evaluation metrics from logits, for arrays and for streams."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._functions import targets
from fastlogit._functions.elementwise import sigmoid
from fastlogit._functions.information import entropy
from fastlogit._functions.logistic import logistic_loss
from fastlogit._functions.softmax import softmax_loss_and_grad
from fastlogit._matrices.dataset import compute_class_totals, get_logit_count
from fastlogit._validation import checks

MAX_SCORES = 2**21  # that a stream keeps, over all classes
_MANTISSA_BITS = 52


class CalibrationCurve(NamedTuple):
    """For each bin of predictions: the mean prediction, the mean label and the total weight."""

    predicted: np.ndarray
    observed: np.ndarray
    weight: np.ndarray


class _Scores(NamedTuple):
    """For each score, the weight of the positives and of the negatives."""

    values: np.ndarray
    positive: np.ndarray
    negative: np.ndarray


def _merge_equal_scores(scores: _Scores) -> _Scores:
    """`scores` are sorted."""
    starts = np.flatnonzero(np.append(True, scores.values[1:] != scores.values[:-1]))
    return _Scores(
        scores.values[starts],
        np.add.reduceat(scores.positive, starts),
        np.add.reduceat(scores.negative, starts),
    )


class _ScoreHistogram:
    """Exact up to `max_size` distinct scores. Beyond that, the scores lose their low bits."""

    def __init__(self, max_size: float) -> None:
        self._max_size = max_size
        self._parts: list[_Scores] = []
        self._size = 0
        self._dropped_bits = 0

    def add_scores(self, scores: _Scores) -> None:
        self._parts.append(scores)
        self._size += scores.values.size
        if self._size > 1.5 * self._max_size:
            self.merge_parts()

    def _drop_low_bits(self, values: np.ndarray) -> np.ndarray:
        return (values.view(np.int64) & (-1 << self._dropped_bits)).view(np.float64)

    def merge_parts(self) -> _Scores:
        """Return the distinct scores in ascending order."""
        scores = _Scores(*map(np.concatenate, zip(*self._parts, strict=True)))
        self._parts.clear()
        order = scores.values.argsort()
        scores = _Scores(*(field[order] for field in scores))
        while self._dropped_bits < _MANTISSA_BITS:
            truncated = self._drop_low_bits(scores.values)
            if np.count_nonzero(truncated[1:] != truncated[:-1]) < self._max_size:
                break
            self._dropped_bits += 2
        scores = _merge_equal_scores(scores._replace(values=self._drop_low_bits(scores.values)))
        self._parts.append(scores)
        self._size = scores.values.size
        return scores


def _compute_auc(scores: _Scores) -> float:
    if not (scores.positive.any() and scores.negative.any()):
        return math.nan
    negative = scores.negative / scores.negative.sum()
    return min(1.0, float(np.average(negative.cumsum() - negative / 2, weights=scores.positive)))


class MetricsAccumulator:
    """Accumulates the metrics of batches, in memory that `max_scores` bounds."""

    def __init__(self, n_classes: int, max_scores: float = MAX_SCORES) -> None:
        self.row_count = 0
        self._n_classes = n_classes
        self._loss_sum = 0.0
        self._correct_weight = 0.0
        self._observed = np.zeros(n_classes)
        self._predicted = np.zeros(n_classes)
        n_logits = get_logit_count(n_classes)
        self._histograms = [_ScoreHistogram(max_scores / n_logits) for _ in range(n_logits)]

    def add_batch(
        self, labels: np.ndarray, logits: np.ndarray, weight: np.ndarray | None = None
    ) -> None:
        """`labels` are soft labels in [0, 1] for two classes, and otherwise class indices."""
        self.row_count += labels.size
        logits = logits.astype(np.float64)
        if weight is None or not weight.size:
            weight = np.ones(labels.size)
        elif not weight.all():
            labels, logits, weight = (array[weight > 0] for array in (labels, logits, weight))
        if not labels.size:
            return
        self._observed += compute_class_totals(labels, weight, self._n_classes)
        if logits.ndim == 1:
            self._add_binary(labels, logits, weight)
        else:
            self._add_multiclass(labels.astype(np.int64), logits, weight)

    def _add_binary(self, labels: np.ndarray, logits: np.ndarray, weight: np.ndarray) -> None:
        self._loss_sum += logistic_loss(labels, logits, sample_weight=weight, reduction="sum")
        self._correct_weight += (weight * targets.compute_soft_accuracy(logits > 0, labels)).sum()
        self._predicted[1] += (weight * sigmoid(logits)).sum()
        self._histograms[0].add_scores(_Scores(logits, weight * labels, weight * (1 - labels)))

    def _add_multiclass(self, labels: np.ndarray, logits: np.ndarray, weight: np.ndarray) -> None:
        from scipy.special import log_softmax

        log_probabilities = log_softmax(logits, axis=1)
        self._loss_sum -= (weight * log_probabilities[np.arange(labels.size), labels]).sum()
        self._correct_weight += weight[logits.argmax(axis=1) == labels].sum()
        self._predicted += np.einsum("i,ij->j", weight, np.exp(log_probabilities))
        for index, histogram in enumerate(self._histograms):
            positive = np.where(labels == index, weight, 0.0)
            histogram.add_scores(
                _Scores(log_probabilities[:, index].copy(), positive, weight - positive)
            )

    def _get_total_weight(self) -> float:
        total_weight = float(self._observed.sum())
        checks.compute_mean_scale(self.row_count, total_weight)  # raises if there is no mean
        return total_weight

    def compute_metrics(self) -> dict[str, Any]:
        """See the function `compute_metrics`."""
        total_weight = self._get_total_weight()
        observed = self._observed / total_weight
        predicted = self._predicted / total_weight
        log_loss = float(self._loss_sum / total_weight)
        baseline = float(entropy(observed))
        areas = [_compute_auc(histogram.merge_parts()) for histogram in self._histograms]
        areas = [area for area in areas if not math.isnan(area)]
        calibration = predicted / np.where(observed > 0, observed, np.nan)
        selection = 1 if self._n_classes == 2 else slice(None)
        return {
            "log_loss": log_loss,
            "baseline_log_loss": baseline,
            "normalized_entropy": log_loss / baseline if baseline else math.nan,
            "auc": sum(areas) / len(areas) if areas else math.nan,
            "accuracy": float(self._correct_weight / total_weight),
            "predicted_rate": predicted[selection].tolist(),
            "observed_rate": observed[selection].tolist(),
            "calibration": calibration[selection].tolist(),
        }

    def compute_calibration_curve(self, bin_count: int = 20) -> CalibrationCurve:
        """The bins have about equal weight. More than two classes are pooled, one against rest."""
        self._get_total_weight()
        pooled = _ScoreHistogram(math.inf)
        for histogram in self._histograms:
            pooled.add_scores(histogram.merge_parts())
        scores = pooled.merge_parts()
        predicted = sigmoid(scores.values) if self._n_classes == 2 else np.exp(scores.values)
        weight = scores.positive + scores.negative
        quantiles = (weight.cumsum() - weight / 2) / weight.sum()
        bins = np.minimum(quantiles * bin_count, bin_count - 1).astype(np.intp)
        bins = np.unique(bins, return_inverse=True)[1]
        bin_weight = np.bincount(bins, weight)
        return CalibrationCurve(
            np.bincount(bins, weight * predicted) / bin_weight,
            np.bincount(bins, scores.positive) / bin_weight,
            bin_weight,
        )


def compute_metrics(
    y: ArrayLike, z: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> dict[str, Any]:
    """Evaluate logits against labels: loss, ranking and calibration.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        For binary logits, labels in {0, 1} or {-1, +1}, bools, or soft labels in [0, 1]. For
        multiclass logits, class indices.
    z : array-like of shape (n_samples,) or (n_samples, n_classes)
        The logits, as `decision_function` returns them.
    sample_weight : array-like of shape (n_samples,), default=None
        Non-negative weights.

    Returns
    -------
    dict
        A metric that is undefined, as the AUC is for labels of one class, is NaN. For more than
        two classes, the last three are lists with an element for each class.

        - "log_loss": the mean logistic loss, in nats.
        - "baseline_log_loss": that of the constant model that predicts the observed rate.
        - "normalized_entropy": their ratio. Above 1, the constant model is better.
        - "auc": the area under the ROC curve; the mean of one-against-rest areas if multiclass.
        - "accuracy": the weighted fraction of rows whose likeliest class is their label.
        - "predicted_rate", "observed_rate": the mean probability and the mean label.
        - "calibration": the predicted rate over the observed rate; 1 is unbiased.

    References
    ----------
    He et al., "Practical Lessons from Predicting Clicks on Ads at Facebook", ADKDD 2014.

    Examples
    --------
    >>> import fastlogit as fl
    >>> metrics = fl.compute_metrics([0, 0, 0, 1], [-1.0, 0.0, 2.0, 1.0])
    >>> round(metrics["auc"], 3), round(metrics["calibration"], 3)
    (0.667, 2.381)
    """
    logits = checks.as_float_array(z, "z")
    if logits.ndim not in (1, 2) or logits.shape[1:] in [(0,), (1,)]:
        raise ValueError(
            f"z must have shape (n_samples,) or (n_samples, n_classes), got {logits.shape}"
        )
    labels = checks.as_label_array(y).astype(np.float64)
    checks.check_shape(labels, logits.shape[:1], "y", "the rows of z")
    weight = targets.validate_sample_weight(sample_weight, labels.size)
    if np.isnan(logits).any():
        raise ValueError(
            f"z contains NaN: {checks.format_first_match(logits, np.isnan(logits), 'z')}"
        )
    # The loss functions reject invalid labels.
    if logits.ndim == 1:
        logistic_loss(labels, logits, reduction="sum")
        labels = np.maximum(labels, 0.0)
    else:
        softmax_loss_and_grad(labels, logits, reduction="sum")
        if logits.shape[1] == 2:
            logits = logits[:, 1] - logits[:, 0]
    accumulator = MetricsAccumulator(2 if logits.ndim == 1 else logits.shape[1], math.inf)
    accumulator.add_batch(labels, logits, weight)
    return accumulator.compute_metrics()
