"""Keeps the whitening of the frequent features up to date, from samples of the stream."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fastlogit._sgd.block_loss import BlockLoss, Evaluation
from fastlogit._sgd.whitening import (
    Moments,
    Sample,
    Whitening,
    add_drift,
    add_moments,
    compute_moments,
    compute_whitening,
    merge_moments,
)

MIN_SAMPLE_ROWS = 1024
MIN_EARLY_SAMPLE_ROWS = 32
SAMPLE_ROWS_PER_PIVOT = 6
SAMPLE_TIME_RATIO = 2.0  # between the times of successive samples
SPARSE_SAMPLE_TIME_RATIO = 4.0  # the moments of mostly sparse features change little
MAX_RIDGE_RATIO = 4.0  # a larger change of the ridge needs a new factorization
# An outlier that the model already predicts well would keep its feature's steps tiny.
MIN_RELATIVE_CURVATURE = 0.03
MIN_RELATIVE_IMPORTANCE = 0.01
MIN_BOUNDARY_CURVATURE = 1e-10
OUTLIER_RETENTION = 0.35  # at each new sample


class StepContext(NamedTuple):
    """What stays fixed during a pass over a batch of rows."""

    base_learning_rate: float
    mean_squares: np.ndarray  # of each feature's non-zeros
    is_sparse: np.ndarray
    has_dense_tail: bool  # whether any feature after the pivots is dense
    fit_intercept: bool


@dataclasses.dataclass
class Preconditioner:
    """Fields are replaced and never modified, so a shallow copy is a snapshot."""

    rank: int
    moments: Moments | None = None  # those in use
    whitening: Whitening | None = None  # None when it must be computed again
    sample: Moments | None = None  # incomplete; it replaces `moments` when it is complete
    outliers: Moments | None = None  # what rows too rare to be sampled add to `moments`
    history_mean: np.ndarray | None = None  # of all samples, by the time that each covers
    history_time: float = 0.0
    sampled_rows: int = 0
    is_provisional: bool = True  # until a first sample is complete
    next_sample_time: float = 0.0

    @property
    def sample_size(self) -> int:
        return max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_PIVOT * self.rank)

    def initialize_moments(self, loss: BlockLoss, context: StepContext) -> None:
        """Before a first step no row's curvature is known, so outliers must not set the scale."""
        sample = loss.get_upcoming_sample(
            self.sample_size, self.rank, context.has_dense_tail
        ).winsorize()
        self.moments = compute_moments(sample, np.ones(len(sample.pivots)), context.fit_intercept)

    def get_whitening(self, context: StepContext, ridge: float) -> Whitening:
        assert self.moments is not None
        old = self.whitening
        if old is None or not old.ridge / MAX_RIDGE_RATIO <= ridge <= old.ridge * MAX_RIDGE_RATIO:
            moments = add_moments(self.moments, self.outliers)
            if self.history_mean is not None and context.fit_intercept:
                moments = add_drift(moments, self.history_mean)
            old = self.whitening = compute_whitening(
                moments, context.mean_squares, context.is_sparse, ridge
            )
        return old

    def request_sample(self, time: float, row_count: int) -> None:
        """For `row_count` new rows, which may differ from the earlier ones."""
        if row_count >= self._get_min_interval():
            self.next_sample_time = min(self.next_sample_time, time)

    def _get_min_interval(self) -> int:
        """The rows whose steps cost about as much as one sample and its factorization."""
        return self.sample_size * max(1, self.rank // 12)

    def add_outliers(
        self,
        loss: BlockLoss,
        evaluation: Evaluation,
        importance: np.ndarray,
        total_curvature: float,
    ) -> None:
        """Keep the curvature of the few rows that limited a step, such as those with a sentinel."""
        assert self.moments is not None
        rows = np.flatnonzero(importance >= MIN_RELATIVE_IMPORTANCE * importance.sum())
        # A row that stopped the step at its boundary has little curvature, but its like have 1/4.
        row_weight = loss.weight[rows] if loss.weight.size else 1.0
        curvature = loss.compute_curvature(evaluation.residuals)[rows].sum(axis=1)
        is_at_boundary = curvature > MIN_BOUNDARY_CURVATURE * row_weight
        weight = np.where(
            is_at_boundary, row_weight / 4, _compute_row_weights(loss, evaluation)[rows]
        )
        if not self.is_provisional and weight.any():
            deviations = loss.get_sample(rows, self.rank, True).to_dense() - self.moments.mean
            deviations *= (weight.sum() / total_curvature) ** 0.5
            new = compute_moments(Sample(*np.hsplit(deviations, [self.rank])), weight, center=False)
            self.outliers = add_moments(new, self.outliers)
            self.whitening = None

    def update(
        self,
        loss: BlockLoss,
        evaluation: Evaluation,
        importance: np.ndarray | None,
        mean_curvature: float,
        time: float,
        context: StepContext,
    ) -> None:
        """Sample the block if that is due, or if `importance` shows rows that the moments lack."""
        is_due = time >= self.next_sample_time
        if not is_due and importance is None:
            return
        assert self.moments is not None
        rows, weight = _draw_rows(loss, evaluation, importance, mean_curvature, self.sample_size)
        if not rows.size:
            return
        sample = loss.get_sample(rows, self.rank, context.has_dense_tail)
        new = compute_moments(sample, weight, context.fit_intercept)
        if importance is not None:
            self._set_moments(merge_moments(self.moments, new, self.sample_size))
        if not is_due:
            return
        self.sample = new if self.sample is None else merge_moments(self.sample, new, np.inf)
        self.sampled_rows += min(loss.row_count, self.sample_size)
        effective_rows = max(self.sample.sample_size / 0.75, self.sampled_rows / 4)
        # Early coefficients change fast, and with them the rows that have curvature.
        required_rows = self.sample_size
        if not context.is_sparse.any():
            min_rows = MIN_EARLY_SAMPLE_ROWS + SAMPLE_ROWS_PER_PIVOT * self.rank
            required_rows = int(min(max(time / 4, min_rows), required_rows))
        if effective_rows >= required_rows:
            self._set_moments(self.sample)
            old_mean = self.sample.mean if self.history_mean is None else self.history_mean
            self.history_mean = (
                self.sample.mean + (old_mean - self.sample.mean) * self.history_time / time
            )
            self.history_time = time
            if self.outliers is not None:
                self.outliers = add_moments(self.outliers, self.outliers, OUTLIER_RETENTION - 1)
            self.sample = None
            self.sampled_rows = 0
            is_early = required_rows < self.sample_size
            is_mostly_sparse = 2 * np.count_nonzero(context.is_sparse) > context.is_sparse.size
            ratio = SPARSE_SAMPLE_TIME_RATIO if is_mostly_sparse else SAMPLE_TIME_RATIO
            self.next_sample_time = time if is_early else ratio * time
            if not (self.is_provisional or is_early):
                self.next_sample_time = max(self.next_sample_time, time + self._get_min_interval())
            self.is_provisional = False
        elif self.is_provisional and self.sample.sample_size > 1.25 * self.moments.sample_size:
            self._set_moments(self.sample)

    def _set_moments(self, moments: Moments) -> None:
        self.moments = moments
        self.whitening = None


def _compute_row_weights(loss: BlockLoss, evaluation: Evaluation) -> np.ndarray:
    """A row far on the wrong side has no curvature, so it gets that of its secant to logit 0."""
    secant = np.abs(evaluation.residuals) / (1 + np.abs(evaluation.logits))
    return np.maximum(loss.compute_curvature(evaluation.residuals), secant).sum(axis=1)


def _draw_rows(
    loss: BlockLoss,
    evaluation: Evaluation,
    importance: np.ndarray | None,
    mean_curvature: float,
    size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """A systematic sample by curvature and `importance`, and weights that make it unbiased."""
    weight = _compute_row_weights(loss, evaluation)
    priority = np.zeros(weight.size) if importance is None else importance / (importance.sum() or 1)
    row_weight = loss.weight if loss.weight.size else 1.0
    is_negligible = weight < MIN_RELATIVE_CURVATURE * mean_curvature * row_weight
    weight[is_negligible & (priority < MIN_RELATIVE_IMPORTANCE)] = 0
    probability = np.sign(weight)
    if probability.sum() > size:
        priority = probability * (priority + weight / weight.sum())
        probability = np.minimum(priority * (size / priority.sum()), 1)
    rows = np.flatnonzero(np.diff(np.floor(probability.cumsum() + 0.5), prepend=0))
    return rows, weight[rows] / probability[rows]
